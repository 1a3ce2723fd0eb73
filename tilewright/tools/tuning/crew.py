"""Runs the tuner's jobs in worker processes, so that a crash or a hang does not stop the tuner."""

import os
import signal
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Protocol

from tilewright.errors import Error
from tilewright.runtime.rpc.process import start_python
from tilewright.tools.tuning.bench import Setup

_START_SECONDS = 300


@dataclass(frozen=True)
class Job:
    method: str
    """The name of the method of `Bench` to call."""
    arguments: tuple[object, ...]
    timeout: float


@dataclass(frozen=True)
class Failure:
    reason: str


class Worker(Protocol):
    def run(self, job: Job) -> Any:
        """The job's result, or a `Failure`. Raises `Error` if the worker is gone for good."""

    def close(self) -> None: ...


class LocalWorker:
    """A process, which is started when there is work and replaced after any failure."""

    def __init__(self, setup: Setup, **environment: str) -> None:
        self._setup, self._environment = setup, environment
        self._running: tuple[Connection, subprocess.Popen[bytes]] | None = None

    def run(self, job: Job) -> Any:
        if self._running is None:
            # NumPy's own threads would go on spinning beside a measurement.
            environment = {"OPENBLAS_NUM_THREADS": "1"} | self._environment
            ours, process = start_python(f"{__package__}.worker", str(os.getpid()), **environment)
            self._running = Connection(ours.detach()), process
            if failure := self._exchange(Job("", (self._setup,), _START_SECONDS)):
                raise Error(f"cannot start a tuning worker: {failure.reason}")
        return self._exchange(job)

    def close(self) -> None:
        if self._running:
            (pipe, process), self._running = self._running, None
            process.kill()
            process.wait()
            pipe.close()

    def _exchange(self, job: Job) -> Any:
        assert self._running is not None
        pipe, process = self._running
        try:
            pipe.send((job.method, job.arguments))
            ready = pipe.poll(job.timeout)
            result, reason = pipe.recv() if ready else (None, f"it took over {job.timeout:g} s")
        except (EOFError, OSError):
            self.close()
            status = process.returncode
            ending = signal.strsignal(-status) if status < 0 else f"status {status}"
            result, reason = None, f"its worker died: {ending}"
        if reason:
            self.close()
        return Failure(reason) if reason else result


class Crew:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = list(workers)

    def run(self, jobs: Sequence[Job]) -> list[Any]:
        """Gives each worker one job at a time. If a worker is lost, another takes over its job."""
        results: dict[int, Any] = {}
        while waiting := [n for n in range(len(jobs)) if n not in results]:
            if len(self.workers) == 1:
                results[waiting[0]] = self.workers[0].run(jobs[waiting[0]])
                continue
            threads = ThreadPoolExecutor(len(self.workers))
            running = [
                (n, x, threads.submit(x.run, jobs[n])) for n, x in zip(waiting, self.workers)
            ]
            threads.shutdown(wait=False)  # Ctrl-C must not wait for the jobs.
            for n, worker, future in running:
                try:
                    results[n] = future.result()
                except Error:
                    if len(self.workers) == 1:
                        raise
                    self.workers.remove(worker)
                    worker.close()
        return [results[n] for n in range(len(jobs))]

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
