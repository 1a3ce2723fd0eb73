"""A transposed convolution, as convolutions of stride 1 whose results are interleaved.

An output's phase is its position modulo the stride, and decides which taps reach it. No zeros are
put into the input or the filters: they would cost time, and would spread a NaN beyond its window.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import dtype_of, shape_of
from tilewright.dialects.relax.movement import padded_load
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr
from tilewright.frontend.building.node import Node, Value


@dataclass(frozen=True)
class _Run:
    """Neighbouring phases of one axis that one convolution computes, as channels."""

    phases: int
    taps: Dim = 0
    first: int = 0
    """The first tap of the first phase. Each further phase starts one tap later."""
    period: int = 1
    """From one tap of a phase to its next, in the filter."""
    dilation: int = 1
    """The same, in the input."""
    delay: int = 0
    """How many whole strides the first tap moves an input."""

    @property
    def reach(self) -> Dim:
        return self.delay + (self.taps - 1) * self.dilation


def _runs(size: Dim, stride: int, dilation: int) -> list[_Run]:
    common = math.gcd(stride, dilation)
    period = stride // common
    firsts = range(min(period, size) if isinstance(size, int) else period)
    runs: list[_Run] = []
    done = 0
    for phase, first in sorted((tap * dilation % stride, tap) for tap in firsts):
        taps = sym.maximum(sym.ceildiv(size - first, period), 1)
        run = _Run(1, taps, first, period, dilation // common, first * dilation // stride)
        if phase > done:
            runs += [_Run(phase - done), run]
        elif runs and replace(last := runs[-1], phases=1, first=last.first + last.phases) == run:
            runs[-1] = replace(last, phases=last.phases + 1)
        else:
            runs.append(run)
        done = phase + 1
    return runs + [_Run(stride - done)] * (done < stride)


def _filters(n: Node, w: Value, groups: int, runs: Sequence[_Run]) -> Value:
    """The reversed taps of each phase, as a convolution's weight."""
    (channels, filters, *_), rank = shape_of(w), len(runs)
    depth, phases, taps = channels // groups, [x.phases for x in runs], [x.taps for x in runs]

    def element(i: Sequence[Dim], w: Buffer) -> Expr:
        group, *phase, f, c = i[:-rank]
        axes = zip(runs, phase, i[-rank:], strict=True)
        places = (run.first + p + (run.taps - 1 - t) * run.period for run, p, t in axes)
        return padded_load(w, (group * depth + c, f, *places))

    split = n.compute((groups, *phases, filters, depth, *taps), dtype_of(w), element, w)
    return n.reshape(split, (groups * math.prod(phases) * filters, depth, *taps))


def _joined(
    n: Node,
    axes: Sequence[Sequence[_Run]],
    part: Callable[[Sequence[_Run]], Value],
    runs: Sequence[_Run] = (),
) -> Value:
    """Concatenates the parts for every way to go on from `runs` with a run of each further axis."""
    if len(runs) == len(axes) or (runs and runs[-1].taps == 0):
        return part(runs)
    first, *rest = (_joined(n, axes, part, (*runs, run)) for run in axes[len(runs)])
    return n.emit(relax.ConcatOp, first, *rest, axis=2 + len(runs)) if rest else first


def transposed_convolution(
    n: Node, x: Value, w: Value, groups: int, strides: Sequence[int], dilations: Sequence[int]
) -> Value:
    """The result before cropping, with each axis padded by zeros to a multiple of its stride."""
    (batch, _, *spatial), (_, filters, *size), rank = shape_of(x), shape_of(w), len(strides)
    axes = list(map(_runs, size, strides, dilations))
    reaches = [reduce(sym.maximum, (x.reach for x in runs if x.taps != 0), 0) for runs in axes]
    coarse = [extent + reach for extent, reach in zip(spatial, reaches, strict=True)]

    def shape_for(runs: Sequence[_Run]) -> tuple[Dim, ...]:
        phases = (*(run.phases for run in runs), *strides[len(runs) :])
        return batch, groups, *phases, filters, *coarse

    def part(runs: Sequence[_Run]) -> Value:
        if runs and runs[-1].taps == 0:
            return n.filled(shape_for(runs), 0, dtype_of(x))
        y = n.emit(
            relax.ConvOp,
            x,
            _filters(n, w, groups, runs),
            groups=groups,
            strides=[1] * rank,
            dilations=[run.dilation for run in runs],
            pads=[run.reach for run in runs] + [r - run.delay for r, run in zip(reaches, runs)],
        )
        return n.reshape(y, shape_for(runs))

    pairs = [axis for k in range(rank) for axis in (rank + 3 + k, 2 + k)]
    fine = [extent * stride for extent, stride in zip(coarse, strides, strict=True)]
    # Whole pixels are interleaved, so that channels-last layout can go on through the result.
    pixels = n.transpose(_joined(n, axes, part), (0, *pairs, 1, rank + 2))
    pixels = n.reshape(pixels, (batch, *fine, groups * filters))
    return n.transpose(pixels, (0, rank + 1, *range(1, rank + 1)))
