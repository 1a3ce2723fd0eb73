"""The memory of a process together with its child processes, which Linux keeps no peak of."""

import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.session import status_megabytes

_INTERVAL_SECONDS = 0.05


@contextmanager
def watching(pid: int) -> Generator[list[float]]:
    """Collects samples of that memory, in megabytes."""
    samples: list[float] = []
    done = threading.Event()

    def watch() -> None:
        while not done.wait(_INTERVAL_SECONDS):
            with suppress(OSError, KeyError):  # One of them ended meanwhile.
                samples.append(family_megabytes(pid))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def family_megabytes(pid: int) -> float:
    """A page that several processes share counts in a child only by that child's share of it."""
    children = (status_megabytes("Pss", child, "smaps_rollup") for child in _descendants(pid))
    return status_megabytes("VmRSS", pid) + sum(children)


def _descendants(pid: int) -> Iterator[int]:
    for thread in Path(f"/proc/{pid}/task").iterdir():
        for child in map(int, (thread / "children").read_text().split()):
            yield child
            yield from _descendants(child)
