"""How many threads a run uses, and sharing other work, such as hashing, among as many."""

import contextlib
import contextvars
import operator
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from functools import cache
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TypeVar

from tilewright.errors import Error
from tilewright.runtime.native.abi import MAX_THREADS

T = TypeVar("T")
R = TypeVar("R")

_CPUS = Path("/sys/devices/system/cpu")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_LIMIT = contextvars.ContextVar("limit", default=0)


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
    """Has `in_parallel` use at most so many threads inside the block, unless that is 0."""
    token = _LIMIT.set(threads)
    try:
        yield
    finally:
        _LIMIT.reset(token)


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """As `map`, on up to `num_threads()` threads. It gains if `function` releases the GIL.

    Only this thread iterates over `items`. Others begin on them meanwhile, and then it joins in.
    Unlike a `ThreadPoolExecutor`, it also works at exit and where no thread can be started.
    """
    if isinstance(items, Sized) and len(items) < 2:
        return list(map(function, items))
    pending, results = SimpleQueue[tuple[int, T]](), dict[int, R]()
    helpers, errors = list[threading.Thread](), list[BaseException]()
    most_helpers = min(num_threads(), _LIMIT.get() or MAX_THREADS) - 1

    def work() -> None:
        """It never waits for an item, so no interrupt can leave a helper waiting for ever."""
        try:
            while not errors and (job := _next_of(pending)):
                results[job[0]] = function(job[1])
        except BaseException as error:
            errors.append(error)

    try:
        for job in enumerate(items):
            pending.put(job)
            helpers = [helper for helper in helpers if helper.is_alive()]
            if len(helpers) < most_helpers:
                with contextlib.suppress(RuntimeError):
                    helper = threading.Thread(target=contextvars.copy_context().run, args=(work,))
                    helper.start()
                    helpers.append(helper)
            if not helpers:
                work()
    except BaseException as error:
        errors.append(error)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(results))]


def meanwhile(background: Callable[[], object], foreground: Callable[[], R]) -> R:
    """Calls `foreground` on this thread, and `background` on another if the limit allows."""
    results: list[R] = []

    def jobs() -> Iterator[Callable[[], object]]:
        yield background
        results.append(foreground())

    in_parallel(operator.call, jobs())
    return results[0]


def _next_of(queue: SimpleQueue[T]) -> T | None:
    with contextlib.suppress(Empty):
        return queue.get_nowait()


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
