"""Measures how long a function takes."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilewright.errors import Error


@dataclass(frozen=True)
class BenchmarkResult:
    """All figures are seconds for one call."""

    results: tuple[float, ...]
    """One for each repeat."""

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
        names = ("mean", "median", "std", "min", "max")
        return ", ".join(f"{name} {getattr(self, name) * 1e3:.4f} ms" for name in names)


def measure(
    function: Callable[[], object], number: int, repeat: int, min_repeat_ms: float
) -> BenchmarkResult:
    """After one call to warm up, time `repeat` batches of `number` calls.

    A batch that takes less than `min_repeat_ms` does not count, and the next one is longer.
    """
    if number < 1 or repeat < 1:
        raise Error(f"cannot time {repeat} repeats of {number} calls; both must be at least 1")
    function()
    results: list[float] = []
    while len(results) < repeat:
        start = time.perf_counter()
        for _ in range(number):
            function()
        seconds = time.perf_counter() - start
        if seconds * 1e3 >= min_repeat_ms:
            results.append(seconds / number)
        else:
            number = math.ceil(1.2 * number * min_repeat_ms / max(seconds * 1e3, 1e-4))
    return BenchmarkResult(tuple(results))
