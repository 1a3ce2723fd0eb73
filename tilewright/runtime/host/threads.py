"""How many threads a run uses, and sharing other work, such as hashing, among as many."""

import contextlib
import contextvars
import heapq
import itertools
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from functools import cache, partial
from pathlib import Path
from typing import Self, TypeVar

from tilewright.errors import Error
from tilewright.runtime.host.forks import undoing
from tilewright.runtime.native.abi import MAX_THREADS

T = TypeVar("T")
R = TypeVar("R")

_CPUS = Path("/sys/devices/system/cpu")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_LIMIT = contextvars.ContextVar("limit", default=0)
_SWITCH_SECONDS = 0.00005


def num_threads() -> int:
    """The threads that a model will use, the calling one included.

    That is `TILEWRIGHT_NUM_THREADS`, or else `OMP_NUM_THREADS`, or else the number of physical
    cores that the affinity mask and the cgroup's quota allow. A module asks when it first runs.
    """
    if text := os.environ.get("TILEWRIGHT_NUM_THREADS", "").strip():
        if not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
            raise Error(
                f"TILEWRIGHT_NUM_THREADS is '{text}'; set it to a whole number from 1 to "
                f"{MAX_THREADS}, or unset it"
            )
        return int(text)
    # This may be a list, such as "4,2". Other libraries read it too, so a bad value is ignored.
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if text.isdecimal() and int(text) >= 1:
        return min(int(text), MAX_THREADS)
    return min(len(set(map(_core_of, os.sched_getaffinity(0)))), MAX_THREADS, *_quotas())


@contextlib.contextmanager
def limited_to(threads: int) -> Generator[None]:
    """Has a `Crew` use at most so many threads inside the block, unless that is 0."""
    token = _LIMIT.set(threads)
    try:
        yield
    finally:
        _LIMIT.reset(token)


@contextlib.contextmanager
def switching_often() -> Generator[None]:
    """Has Python hand the GIL over sooner, for helpers that work beside a thread that runs Python.

    They would otherwise wait 5 ms for it at each return from native code.
    """
    with contextlib.ExitStack() as stack:
        if (usual := sys.getswitchinterval()) > _SWITCH_SECONDS:  # Not if another compile set it.
            stack.enter_context(undoing(partial(sys.setswitchinterval, usual)))
            sys.setswitchinterval(_SWITCH_SECONDS)
        yield


class _Team:
    """The helpers of a crew and of all crews inside it, which share the limit on threads."""

    def __init__(self) -> None:
        self.helpers = list[threading.Thread]()
        self.changing = threading.RLock()


_TEAM = contextvars.ContextVar[_Team | None]("team", default=None)


class Crew:
    """Does jobs on up to `num_threads()` threads. It gains if they release the GIL.

    Helper threads begin on the jobs while the `with` block goes on, and at its end this thread
    joins in. After an error no job starts, and the next `add` or the end of the block raises it.
    Unlike a `ThreadPoolExecutor`, it also works at exit and where no thread can be started.
    """

    def __init__(self) -> None:
        self._pending = list[tuple[float, int, Callable[[], object]]]()
        self._team, self._numbers = _TEAM.get() or _Team(), itertools.count()
        self._helpers, self._errors = list[threading.Thread](), list[BaseException]()
        self._most_helpers = min(num_threads(), _LIMIT.get() or MAX_THREADS) - 1

    def add(self, job: Callable[[], object], cost: float = 0) -> None:
        """The costliest job that waits starts first, so that the threads finish together."""
        with self._team.changing:
            heapq.heappush(self._pending, (-cost, next(self._numbers), job))
            self._team.helpers = [x for x in self._team.helpers if x.is_alive()]
            self._helpers = [x for x in self._helpers if x.is_alive()]
            if len(self._team.helpers) < self._most_helpers:
                self._start_helper()
        if not self._helpers:
            self._work()
        if self._errors:  # It may be a Ctrl-C that came during a job on this thread.
            raise self._errors[0]

    def _start_helper(self) -> None:
        with contextlib.suppress(RuntimeError):
            helper = threading.Thread(target=contextvars.copy_context().run, args=(self._work,))
            helper.start()
            self._helpers.append(helper)
            self._team.helpers.append(helper)

    def __enter__(self) -> Self:
        self._token = _TEAM.set(self._team)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            self._errors.append(error)
        try:
            self._work()
            for helper in self._helpers:
                helper.join()
        finally:
            _TEAM.reset(self._token)
        if self._errors and self._errors[0] is not error:
            raise self._errors[0]

    def _take(self) -> Callable[[], object] | None:
        with self._team.changing:
            return heapq.heappop(self._pending)[-1] if self._pending else None

    def _work(self) -> None:
        """It never waits for a job, so no interrupt can leave a helper waiting for ever."""
        try:
            while not self._errors and (job := self._take()):
                job()
        except BaseException as error:
            self._errors.append(error)


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """As `map`, on a `Crew`. Only this thread iterates over `items`."""
    if isinstance(items, Sized) and len(items) < 2:
        return list(map(function, items))
    results: dict[int, R] = {}

    def run(index: int, item: T) -> None:
        results[index] = function(item)

    with Crew() as crew:
        for index, item in enumerate(items):
            crew.add(partial(run, index, item))
    return [results[index] for index in range(len(results))]


@cache
def _core_of(cpu: int) -> str:
    """The same for the threads of one core. They share its arithmetic units, so one is enough."""
    return _read(_CPUS / f"cpu{cpu}" / "topology" / "thread_siblings_list") or str(cpu)


def _quotas() -> Iterator[int]:
    """The CPU quotas of this process's cgroup and its ancestors, in cgroup version 1 or 2."""
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, files = _CGROUP_ROOT, ("cpu.max",)
        elif "cpu" in controllers.split(","):
            root, files = _CGROUP_ROOT / "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            numbers = " ".join(_read(root / folder / name) for name in files).split()
            if len(numbers) == 2 and all(number.isdecimal() for number in numbers):
                # Rounded down, since Linux pauses all the threads once they exceed the quota.
                yield max(1, int(numbers[0]) // int(numbers[1]))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
