"""One engine with one model loaded: what a worker holds."""

import importlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.engines import Engine
from benchmarks.worker import Worker
from benchmarks.zoo import Array, Feeds, Shapes, Workload


class Session:
    def __init__(self, engine: Engine, path: Path, threads: int, shapes: Shapes | None) -> None:
        if engine.checkout:
            sys.path.insert(0, str(engine.checkout))
        for name in engine.imports:
            importlib.import_module(name)
        start = time.perf_counter()
        self._run = engine.load(path, threads, shapes, **engine.options)
        self._load_seconds = time.perf_counter() - start
        self._feeds: Feeds = {}

    def load_seconds(self) -> float:
        return self._load_seconds

    def run(self, feeds: Feeds) -> list[Array]:
        return [np.asarray(output) for output in self._run(feeds)]

    def select(self, workload: Workload) -> None:
        """Choose what `sample` times, and run it once."""
        self._feeds = workload.feeds()
        self._run(self._feeds)

    def outputs(self) -> list[Array]:
        return self.run(self._feeds)

    def sample(self, seconds: float, callers: int = 1) -> list[float]:
        """The times of at least two runs, after a warm-up that wins the caches back."""
        if callers > 1:
            with ThreadPoolExecutor(callers) as pool:
                return [x for times in pool.map(self.sample, [seconds] * callers) for x in times]
        self._repeat(seconds / 5, 1)
        return self._repeat(seconds, 2)

    def _repeat(self, seconds: float, at_least: int) -> list[float]:
        run, feeds, clock = self._run, self._feeds, time.perf_counter
        times: list[float] = []
        deadline = clock() + seconds
        while (start := clock()) < deadline or len(times) < at_least:
            run(feeds)
            times.append(clock() - start)
        return times

    def peak_megabytes(self) -> float:
        # getrusage would also count the parent, whose peak survives exec.
        return status_megabytes("VmHWM")

    def resident_megabytes(self) -> float:
        return status_megabytes("VmRSS")


def status_megabytes(field: str, pid: int | str = "self", file: str = "status") -> float:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    return int(status[field].split()[0]) * 1024 / 1e6


def start(engine: Engine, path: Path, threads: int, shapes: Shapes | None = None) -> Worker:
    return Worker(Session, engine, path, threads, shapes)
