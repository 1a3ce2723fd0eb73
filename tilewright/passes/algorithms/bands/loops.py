"""The loops over bands. The blocks in them stay blocks, which the usual rules schedule."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Alloc, Block, Buffer, KernelBuilder, Load, Store, expr
from tilewright.passes.algorithms.bands.plan import Plan

Steps: TypeAlias = Sequence[Sequence[Block]]
"""The blocks of each kernel in a chain."""


class _Writer:
    def __init__(self, k: KernelBuilder, plan: Plan, height: int) -> None:
        self.k, self.plan = k, plan
        window = plan.window
        self.halo = window if plan.has_halo else None
        self.ring = window.buffer if window and not self.halo else None
        self.held: dict[Buffer, Buffer] = {}
        for buffer, places in plan.places.items():
            rows = window.rows_under(height) if window and buffer == window.buffer else height
            sizes = dict.fromkeys(places, 1) | {places[-1]: rows}
            shape = tuple(sizes.get(place, n) for place, n in enumerate(buffer.shape))
            self.held[buffer] = replace(buffer, shape=shape, scope="local")

    def _rows(self, buffer: Buffer, first: Dim, count: Dim) -> tuple[Dim, Dim]:
        """The first row of a buffer that a band needs, and how many."""
        if self.halo and buffer == self.halo.buffer:
            return first * self.halo.stride + self.halo.first, self.halo.rows_under(count)
        return first, count

    def _moved(self, load: Load, first: Dim) -> Load:
        if (buffer := self.held.get(load.buffer)) is None:
            return load
        *outer, place = self.plan.places[load.buffer]
        row = expr.dims_of(load)[place]
        top, _ = self._rows(load.buffer, first, 1)
        row = row % buffer.shape[place] if load.buffer == self.ring else row - top
        new = dict.fromkeys(outer, 0) | {place: row}
        return Load(buffer, tuple(new.get(n, i) for n, i in enumerate(load.indices)), load.where)

    def _narrowed(self, block: Block, outer: Sequence[Dim], first: Dim, count: Dim) -> Block:
        *others, row = self.plan.leading[block]
        at = {axis.name: i for axis, i in zip(others, outer, strict=True)}
        top, count = self._rows(block.store.buffer, first, count)
        at[row.name] = top if count == 1 else top + row.var
        kept = (replace(row, extent=count) if a == row else a for a in block.axes)
        axes = tuple(axis for axis in kept if axis not in others and axis.extent != 1)
        ranges = self.k.ranges | {axis.name: axis.extent for axis in axes}
        target, value = (
            expr.replace_loads(expr.substitute(x, at, ranges), lambda y: self._moved(y, first))
            for x in (block.store.target, block.store.value)
        )
        assert isinstance(target, Load)
        return Block(
            block.name, axes, Store(target.buffer, target.indices, value, block.store.combiner)
        )

    def band(self, steps: Steps, outer: Sequence[Dim], first: Dim, count: Dim) -> None:
        """Each kernel of the chain gets a loop of one turn, so that the rules schedule it alone."""
        for blocks in filter(None, steps):
            *own, result = (block.store.buffer for block in blocks)
            if result in self.held and result != self.ring:
                self.k.body.append(Alloc(self.held[result]))
            with self.k.loop("step", 1, "unrolled"):
                self.k.body += [Alloc(self.held[x]) for x in own if x != self.ring]
                self.k.body += [self._narrowed(x, outer, first, count) for x in blocks]


def write_bands(k: KernelBuilder, steps: Steps, plan: Plan, height: Dim) -> None:
    """Each task computes `height` rows of the result.

    If the chain has a window, such as a 3 × 3 convolution, over rows that are costly to make, the
    task goes row by row and keeps the last rows that the window needs in a ring buffer. Only the
    rows at a task's ends are computed twice. Then `height` may depend on the size of the team.
    """
    *outer, rows = (axis.extent for axis in plan.leading[steps[-1][-1]])
    window, tasks = None if plan.has_halo else plan.window, (*outer, sym.ceildiv(rows, height))
    writer = _Writer(k, plan, 1 if window else sym.constant_term(height))
    with k.loop("band", sym.product(tasks), "parallel") as task:
        *point, band = sym.unflatten(task, tasks, k.ranges)
        first = band * height
        count = 1 if height == 1 else sym.minimum(height, rows - first, k.ranges)
        if window is None:
            writer.band(steps, point, first, count)
            return
        k.body.append(Alloc(writer.held[window.buffer]))
        with k.loop("row", window.rows_under(count)) as step:
            row, past = first * window.stride + window.first + step, step + 1 - window.size
            end = window.buffer.shape[plan.places[window.buffer][-1]]
            with k.when(expr.test([row, end - 1 - row], k.ranges)):
                front = [[x for x in blocks if x in plan.front] for blocks in steps]
                writer.band(front, point, row, 1)
            with k.when(expr.test([past, -(past % window.stride)], k.ranges)):
                back = [[x for x in blocks if x not in plan.front] for blocks in steps]
                writer.band(back, point, first + past // window.stride, 1)
