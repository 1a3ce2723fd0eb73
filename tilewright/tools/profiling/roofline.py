"""A machine's limits, measured by compiling the probes for it and running them."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilewright.compiler import driver
from tilewright.runtime.execution.functions import FunctionSet
from tilewright.runtime.execution.timeline import TimedCall
from tilewright.runtime.module import Module
from tilewright.runtime.program.work import Arithmetic
from tilewright.target import parse_target
from tilewright.tools.profiling import probes

Place: TypeAlias = Callable[[Module], FunctionSet]
"""Puts a module on the machine that is to be measured."""

_WORKING_SETS = tuple(64 << 10 << 2 * n for n in range(7))
"""From 64 KiB, which any cache holds, to 256 MiB, which few do."""
# These sizes make a probe run for about half a millisecond. That hides the cost of starting, yet on
# a busy machine at least one of many runs is likely to be undisturbed. The best run counts.
_MULTIPLY_ADD_ROWS, _READ_BYTES_PER_CORE = 1 << 18, 16 << 20
_PEAK_SECONDS, _READ_SECONDS = 0.3, 0.1
_INTEGER_SIZE, _INTEGER_ROWS_PER_CORE = 384, 192


@dataclass(frozen=True)
class Roofline:
    peaks: dict[Arithmetic, float]
    """Operations a second."""
    bandwidths: tuple[tuple[int, float], ...]
    """Pairs of a buffer's size in bytes and the bytes a second it is read at, smallest first."""

    def bandwidth(self, working_set: int) -> float:
        """The best rate at the nearest measured size below `working_set`, or at any larger size."""
        sizes = [size for size, _ in self.bandwidths]
        nearest = max((size for size in sizes if size <= working_set), default=0)
        return max(rate for size, rate in self.bandwidths if size >= nearest)


def _timed(probe: FunctionSet, turns: int, rows: int, seconds: float) -> TimedCall:
    sizes = np.empty((turns, rows, 0), np.float32)
    return probe["time_kernels"]({"sizes": sizes}, seconds).calls[-1]


def _peak(target: str, kind: Arithmetic, place: Place) -> float:
    machine = parse_target(target)
    if kind == "integer":
        # No one instruction is the limit on every CPU, so this is the compiler's own best case.
        x = np.ones((_INTEGER_ROWS_PER_CORE * machine.cores, _INTEGER_SIZE), np.uint8)
        probe = place(
            driver.compile(probes.integer_product(_INTEGER_SIZE), target, {"x": x.shape}, 3, "")
        )
        calls = probe["time_kernels"]({"x": x}, _PEAK_SECONDS).calls
        call = max(calls, key=lambda call: call.operations[kind])
    else:
        probe = place(
            driver.compile(probes.multiply_adds(machine, kind), target, opt_level=0, tuning_log="")
        )
        call = _timed(probe, 1, _MULTIPLY_ADD_ROWS, _PEAK_SECONDS)
    return (call.operations or {})[kind] / call.least_seconds


def measure_roofline(
    target: str, kinds: Collection[Arithmetic], footprint: int, place: Place = lambda lib: lib
) -> Roofline:
    """Peaks for some kinds of arithmetic, and bandwidths, one of them for `footprint` bytes."""
    machine = parse_target(target)
    module, row_bytes = probes.reads(machine)
    probe = place(driver.compile(module, target, opt_level=0, tuning_log=""))
    sizes = (*_WORKING_SETS, min(max(footprint, _WORKING_SETS[0]), _WORKING_SETS[-1]))
    bandwidths: list[tuple[int, float]] = []
    for rows in sorted({max(1, size // row_bytes) for size in sizes}):
        turns = math.ceil(_READ_BYTES_PER_CORE * machine.cores / (rows * row_bytes))
        call = _timed(probe, turns, rows, _READ_SECONDS)
        bandwidths.append((rows * row_bytes, turns * rows * row_bytes / call.least_seconds))
    return Roofline({kind: _peak(target, kind, place) for kind in kinds}, tuple(bandwidths))
