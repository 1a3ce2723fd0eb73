"""The part of an axis that some loops cover, and the part of a producer that its readers need."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim, Ranges
from tilewright.dialects.tir import NUM_THREADS, Expr, Load
from tilewright.errors import Error

# The most iterations that are tried one by one to learn which sizes a span takes.
_ENUMERATED = 256


def _greatest(extent: Dim, ranges: Ranges) -> Dim:
    """A bound for an extent that varies with loops of open length, as a triangle's rows do."""
    for name in reversed(list(ranges)):
        if not isinstance(step := sym.stride(extent, name), int):
            raise Error(f"nothing bounds a block's extent {extent}; use a loop instead")
        extent = sym.substitute(extent, {name: ranges[name] - 1 if step > 0 else 0})
    return sym.maximum(extent, 0)


@dataclass(frozen=True)
class Span:
    start: Dim
    extent: Dim
    bound: Dim
    """At least `extent`, and free of loop variables, so it can size a buffer."""
    sizes: frozenset[int] | None
    """Every value that `extent` takes, if they are known."""

    @staticmethod
    def fixed(start: Dim, extent: int) -> Span:
        return Span(start, extent, extent, frozenset([extent]))

    @staticmethod
    def whole(extent: Dim, ranges: Ranges) -> Span:
        if isinstance(extent, int):
            return Span.fixed(0, extent)
        high = sym.bounds(extent, ranges)[1]
        loops = sorted(extent.variables & {*ranges, *NUM_THREADS.variables})
        if loops and high == math.inf:
            return Span(0, extent, _greatest(extent, ranges), None)
        counts = [n for name in loops if isinstance(n := ranges.get(name), int)]
        sizes = None
        if len(counts) == len(extent.variables) and math.prod(counts) <= _ENUMERATED:
            points = (
                dict(zip(loops, p, strict=True)) for p in itertools.product(*map(range, counts))
            )
            sizes = frozenset(sym.constant_term(sym.substitute(extent, point)) for point in points)
        if sizes and len(sizes) == 1:  # As in a loop of one turn.
            return Span.fixed(0, *sizes)
        return Span(0, extent, int(high) if loops else extent, sizes)

    def remainders(self, step: int) -> set[int] | None:
        """The sizes that a short last step may have."""
        if sym.exact_quotient(self.extent, step) is not None:
            return set()
        return None if self.sizes is None else {size % step for size in self.sizes} - {0}

    def step(self, index: Dim, step: int, ranges: Ranges) -> Span:
        """The span of one iteration of a loop that walks this one."""
        start, short = self.start + index * step, self.remainders(step)
        if short == set():
            return Span.fixed(start, step)
        extent = sym.minimum(step, self.extent - index * step, ranges)
        if isinstance(extent, int):
            return Span.fixed(start, extent)
        bound = min(step, self.bound) if isinstance(self.bound, int) else step
        return Span(start, extent, bound, None if short is None else frozenset({bound, *short}))

    def tiles(self, index: Dim, count: Dim, tile: int, most: int) -> Span:
        """As `step`, for a step of `count` tiles, which is at most `most` elements."""
        bound = min(most, self.bound) if isinstance(self.bound, int) else most
        short, first = self.remainders(tile), index * count * tile
        sizes = None
        if short is not None:
            ends = (n + rest for n in range(0, bound + 1, tile) for rest in {0, *short})
            sizes = frozenset(n for n in ends if 0 < n <= bound)
        extent = sym.minimum(count * tile, self.extent - first)
        return Span(self.start + first, extent, bound, sizes)

    def part(self, index: Dim, step: int) -> Span:
        """As `step`, for a span that may be empty. A factor of the extent stays in sight."""
        unit = math.gcd(step, *sym.terms_of(self.extent).values())
        left = self.extent // unit - index * (step // unit)
        return Span(self.start + index * step, unit * sym.minimum(step // unit, left), step, None)

    def guarded_step(self, index: Dim, step: int, ranges: Ranges) -> Span:
        """As `step`, for a loop that may go on past the end, where the extent is 0 or less."""
        extent = sym.minimum(step, self.extent - index * step, ranges)
        start = self.start + index * step
        return (
            Span.fixed(start, extent)
            if isinstance(extent, int)
            else Span(start, extent, step, None)
        )

    def rounded(self, multiple: int) -> Span:
        if self.sizes and len(sizes := {size + -size % multiple for size in self.sizes}) == 1:
            return Span.fixed(self.start, sizes.pop())
        if isinstance(self.bound, int) and self.bound <= multiple:
            return Span.fixed(self.start, multiple)
        extent, bound = (sym.ceildiv(n, multiple) * multiple for n in (self.extent, self.bound))
        return Span(self.start, extent, bound, None)


def _image(index: Dim, spans: Mapping[str, Span], ranges: Ranges) -> Span | None:
    """The values that an index takes over some spans, or None if they are hard to tell."""
    used = {name: spans[name] for name in sorted(sym.variables(index) & spans.keys())}
    moving = {f"{name}.offset": span for name, span in used.items() if span.extent != 1}
    places = {
        name: span.start + (span.extent != 1) * sym.var(f"{name}.offset")
        for name, span in used.items()
    }
    index = sym.substitute(
        index, places, {**ranges, **{name: x.bound for name, x in moving.items()}}
    )
    parts: list[tuple[Span, int]] = []
    for name, span in moving.items():
        if not isinstance(step := sym.stride(index, name), int) or step < 0:
            return None
        parts += [(span, step)] if step else []
    start = sym.substitute(index, dict.fromkeys(moving, 0), ranges)
    extent = 1 + sym.total((span.extent - 1) * step for span, step in parts)
    if isinstance(extent, int):
        return Span.fixed(start, extent)
    bound = 1 + sym.total((span.bound - 1) * step for span, step in parts)
    return Span(start, extent, bound, parts[0][0].sizes if [s for _, s in parts] == [1] else None)


def _union(a: Span, b: Span) -> Span | None:
    if a == b:
        return a
    gap = b.start - a.start
    if isinstance(gap, int) and isinstance(a.extent, int) and isinstance(b.extent, int):
        return Span.fixed(a.start + min(gap, 0), max(a.extent, gap + b.extent) - min(gap, 0))
    return None


def needed(
    accesses: Sequence[tuple[Load, Mapping[str, Span]]], dimension: int, ranges: Ranges
) -> Span | None:
    """The span of one dimension of a buffer that these loads read, or None for all of it."""
    union: Span | None = None
    for load, spans in accesses:
        index = load.indices[dimension]
        if isinstance(index, Expr) or sym.variables(index) & sym.variables(*load.where):
            return None
        image = _image(index, spans, ranges)
        union = image and (_union(union, image) if union else image)
        if union is None:
            return None
    return union
