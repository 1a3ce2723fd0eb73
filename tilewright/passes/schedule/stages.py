"""What a schedule works on: each block as a stage with a list of loops.

A span is the range of an axis that remains to be covered. A loop walks the span in steps, and hands
one step to the loops inside it as their span. Splitting an axis of 10 by 4 thus adds a loop of step
4, whose turns have the spans 0-3, 4-7 and 8-9. The short last span is the tail.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim, Ranges
from tilewright.dialects.tir import Axis, Block, Buffer, Expr, Load, LoopKind, Prefetch, expr
from tilewright.errors import Error

FETCHED_ROW = "%fetched"
"""In a prefetch's offset, the place within one step of the loop that does the fetching."""


class ScheduleError(Error):
    """A primitive that would change what the blocks compute."""


@dataclass(eq=False)
class Loop:
    stage: Stage
    axis: str
    step: int = 1
    kind: LoopKind = "serial"
    peeled: bool = False
    largest_tail: int = 0
    """If it is peeled and this is not 0, what is left over runs in tiles of at most this size."""
    guarded: bool = False
    tiles: tuple[Dim, int] | None = None
    """For a parallel loop that was shortened: the tiles in each turn, and the size of a tile."""
    group: Dim = 0
    """For the last parallel loop, if it is grouped: the turns in a group."""
    threads: int = 0
    """For a loop that is bound to a GPU's blocks, the threads in each."""
    stages: int = 0
    """For a pipelined loop, how many turns' shared buffers exist at once."""
    provided: tuple[Dim, ...] = ()
    """A turn is skipped unless each of these is at least 0."""
    prefetches: list[Prefetch] = field(default_factory=list[Prefetch])
    """Those whose offsets have `FETCHED_ROW` are repeated for each row of a turn."""

    @property
    def reduces(self) -> bool:
        return self.stage.axis(self.axis).reduce

    def __str__(self) -> str:
        return f"loop {self.axis} (step {self.step}) of block '{self.stage.name}'"


class Stage:
    def __init__(self, block: Block) -> None:
        self.name, self.store = block.name, block.store
        self.axes = sorted(block.axes, key=lambda axis: axis.reduce)
        self.loops = [Loop(self, axis.name) for axis in self.axes]
        self.inside: Loop | None = None
        """The loop of another stage in which this one is computed."""
        self.shared: expr.Scope | None = None
        """If a block's threads compute it together, for all of them, the memory that it goes in."""
        self.terms_per_addition = 1
        """How many terms a tensor core sums before it adds them to the running sum."""
        self.accumulates_in: Loop | None = None
        self.subtotals_in: Loop | None = None
        """A loop further out, each of whose turns adds up its own blocks of a long sum."""
        self.wide_total = False
        """Whether the blocks of its sums are added up in float64."""
        self.join: Stage | None = None
        """If its results are the parts of a reduction, the stage that combines them."""
        self.rounded: dict[str, int] = {}
        """Axes that are computed up to a multiple of some size, past their end if need be."""

    @property
    def buffer(self) -> Buffer:
        return self.store.buffer

    @property
    def spatial(self) -> list[Axis]:
        return [axis for axis in self.axes if not axis.reduce]

    @property
    def reduced(self) -> list[Axis]:
        return [axis for axis in self.axes if axis.reduce]

    @property
    def loads(self) -> list[Load]:
        return expr.loads(self.store.value)

    @property
    def indexed_by_axes(self) -> bool:
        """Whether each index of the store is one axis, or 0."""
        named = [sym.name_of(index) for index in expr.dims_of(self.store.target) if index != 0]
        return sorted(map(str, named)) == sorted(axis.name for axis in self.spatial)

    def axis(self, name: str) -> Axis:
        return next(axis for axis in self.axes if axis.name == name)

    def loop(self, axis: Axis) -> Loop:
        """The innermost loop over an axis."""
        return next(loop for loop in reversed(self.loops) if loop.axis == axis.name)

    def within(self, loop: Loop) -> bool:
        """Whether this stage is computed in `loop`, directly or not."""
        outer = self.inside
        while outer is not None and outer.stage is not loop.stage:
            outer = outer.stage.inside
        return outer is not None and outer in loop.stage.loops[loop.stage.loops.index(loop) :]


@dataclass(frozen=True)
class PackedCopy:
    """At every point of `axes`, `packed` reads what `source` does, from a rearranged copy."""

    source: Load
    packed: Load
    axes: tuple[Axis, ...]

    def redirect_all(self, value: Expr, ranges: Ranges) -> Expr:
        return expr.replace_loads(value, lambda load: self._redirect(load, ranges))

    def _redirect(self, load: Load, ranges: Ranges) -> Expr:
        """Another load of the source as a load of the copy, if the copy holds its element."""
        if load.buffer != self.source.buffer or load.children:
            return load
        pairs = list(zip(expr.dims_of(self.source), expr.dims_of(load), strict=False))
        point = {
            axis.name: its - mine + axis.var
            for mine, its in pairs[: len(load.indices)]
            for axis in self.axes
            if sym.stride(mine, axis.name) == 1
        }
        ends = (axis.extent - 1 - point.get(axis.name, axis.extent) for axis in self.axes)
        inside = all(sym.nonnegative(x, ranges) for x in (*point.values(), *ends))
        same = expr.substitute(self.source, point, ranges) is expr.substitute(load, {}, ranges)
        return expr.substitute(self.packed, point, ranges) if inside and same else load
