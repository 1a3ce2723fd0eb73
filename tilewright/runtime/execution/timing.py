"""Measures how long a function takes."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.arguments import finite, whole
from tilewright.runtime.host.threads import num_threads
from tilewright.runtime.tensors.cuda.driver import open_gpu
from tilewright.runtime.tensors.device import CPU, Device


@dataclass(frozen=True)
class BenchmarkResult:
    """All figures are seconds for one call."""

    results: tuple[float, ...]
    """One time for each repeat."""
    simulated: bool = False
    """The times come from a simulated GPU, and so say nothing about a real one."""

    @property
    def mean(self) -> float:
        return float(np.mean(self.results))

    @property
    def median(self) -> float:
        return float(np.median(self.results))

    @property
    def std(self) -> float:
        return float(np.std(self.results))

    @property
    def min(self) -> float:
        return min(self.results)

    @property
    def max(self) -> float:
        return max(self.results)

    def __str__(self) -> str:
        if self.simulated:
            return f"{len(self.results)} repeats on a simulated GPU, whose times mean nothing"
        names = ("mean", "median", "std", "min", "max")
        return ", ".join(f"{name} {getattr(self, name) * 1e3:.4f} ms" for name in names)


@dataclass(frozen=True)
class Latencies:
    seconds: tuple[float, ...]
    """The time of each run, from arrays on the host to arrays on the host."""
    threads: int
    """0 on a GPU."""
    gpu: str = ""
    simulated: bool = False
    """The GPU is simulated, so the times mean nothing."""


def conditions(device: Device) -> tuple[int, str, bool]:
    """The `threads`, `gpu` and `simulated` of a measurement on the device."""
    if device.kind == "cpu":
        return num_threads(), "", False
    gpu = open_gpu(device.index)
    return 0, gpu.name, gpu.simulated


def time_runs(run: Callable[[], object], device: Device, seconds: float) -> Latencies:
    """Run for about `seconds`, and at least once, with no warm-up."""
    times, deadline = list[float](), time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        times.append(_host_seconds(run))
    return Latencies(tuple(times), *conditions(device))


def _host_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(
    function: Callable[[], object],
    number: int,
    repeat: int,
    min_repeat_ms: float,
    device: Device = CPU,
) -> BenchmarkResult:
    """After one call to warm up, time `repeat` batches of `number` calls, on a GPU with events.

    A batch that takes less than `min_repeat_ms` does not count, and the next one is longer.
    """
    number, repeat = whole(number, "number"), whole(repeat, "repeat")
    min_repeat_ms = finite(min_repeat_ms, "min_repeat_ms")
    if number < 1 or repeat < 1:
        raise Error(f"cannot time {repeat} repeats of {number} calls; both must be at least 1")
    gpu = open_gpu(device.index) if device.kind == "cuda" else None
    clock = gpu.seconds if gpu else _host_seconds

    def batch() -> None:
        for _ in range(number):
            function()

    function()
    results: list[float] = []
    while len(results) < repeat:
        seconds = clock(batch)
        if seconds * 1e3 >= min_repeat_ms:
            results.append(seconds / number)
        else:
            number = math.ceil(1.2 * number * min_repeat_ms / max(seconds * 1e3, 1e-4))
    return BenchmarkResult(tuple(results), simulated=gpu is not None and gpu.simulated)
