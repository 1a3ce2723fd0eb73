"""Runs jobs on other threads, within a limit that counts the calling thread too."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, Self, TypeVar

_T = TypeVar("_T")


class Job(Generic[_T]):
    def __init__(self, work: Callable[[], _T], pool: ThreadPoolExecutor | None) -> None:
        self._work = work
        self._future: Future[_T] = pool.submit(work) if pool else Future()
        if not pool:
            self.take()

    def take(self) -> None:
        """Does the work on this thread, unless another has begun it."""
        if self._future.cancel():
            self._future = Future()
            self._future.set_result(self._work())

    def done(self) -> bool:
        return self._future.done()

    def result(self) -> _T:
        return self._future.result()


class Jobs:
    """On leaving the `with`, it waits for the jobs that have begun, and drops any others."""

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads - 1, "tilewright-compile") if threads > 1 else None
        self._jobs: list[Callable[[], None]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def add(self, work: Callable[[], _T]) -> Job[_T]:
        job = Job(work, self._pool)
        self._jobs.append(job.take)
        return job

    def finish(self) -> None:
        """Joins in, until every job has begun."""
        for take in self._jobs:
            take()
