"""The local tile that holds a reduction's running sums, and how they reach the stage's buffer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Alloc, Buffer, Expr, For, If, Load, Names, Stmt, expr
from tilewright.passes.schedule.nests import Scope, lanes_for, nest, store_to
from tilewright.passes.schedule.spans import Span
from tilewright.passes.schedule.stages import Loop, Stage


@dataclass(frozen=True)
class Tile:
    """A local buffer with an element for each point that some spatial loops cover."""

    buffer: Buffer
    starts: dict[str, Dim]

    @staticmethod
    def under(loops: Sequence[Loop], scope: Scope, name: str, dtype: str, *last: Dim) -> Tile:
        inside_out = dict.fromkeys(loop.axis for loop in reversed(loops) if not loop.reduces)
        spans = {axis: scope.spans[axis] for axis in reversed(inside_out)}
        shape = (*(span.bound for span in spans.values()), *last)
        starts = {axis: span.start for axis, span in spans.items()}
        return Tile(Buffer(name, dtype, shape, "local"), starts)

    def element(self, scope: Scope, *last: Dim, where: tuple[Dim, ...] = ()) -> Load:
        indices = (scope.spans[axis].start - start for axis, start in self.starts.items())
        return Load(self.buffer, (*indices, *last), where)


class Sums:
    """The sums of one pass through `loops`, which are a reduction's innermost ones.

    If reduction loops lie outside those, this pass is one block of the whole reduction. Its result
    is then combined with those of the blocks before, by way of `totals` if that is given.
    """

    def __init__(
        self, stage: Stage, loops: Sequence[Loop], scope: Scope, names: Names, totals: Tile | None
    ) -> None:
        assert stage.store.combiner is not None
        self.stage, self.scope, self.names, self.totals = stage, scope, names, totals
        self.combiner, dtype = stage.store.combiner, stage.buffer.dtype
        self.spatial = [loop for loop in loops if not loop.reduces]
        self.identity = expr.identity(self.combiner, dtype)
        # A vectorized reduction loop keeps a sum in each lane, and they are combined at the end.
        self.across = next((x for x in loops if x.reduces and x.kind == "vectorized"), None)
        lanes = [self._lanes(self.across)] if self.across else []
        self.tile = Tile.under(loops, scope, names.fresh("sums"), dtype, *lanes)
        self.terms_before = sym.total(scope.spans[axis.name].start for axis in stage.reduced)

    def _lanes(self, loop: Loop) -> int:
        steps = [x.step for x in self.stage.loops[:-1] if x.axis == loop.axis]
        return lanes_for(loop, Span.fixed(0, steps[-1]) if steps else self.scope.spans[loop.axis])

    def _each_lane(self, s: Scope, target: Load | None, combiner: str | None) -> For:
        """Clear every lane of a sum, or combine them all into `target`."""
        lanes = sym.constant_term(self.tile.buffer.shape[-1])
        name = s.open("%lane", lanes)[0]
        lane = self.tile.element(s, sym.var(name))
        body = store_to(target, lane, combiner) if target else store_to(lane, self.identity)
        return For(name, lanes, "vectorized", tuple(body), lanes)

    def _clear(self, s: Scope) -> list[Stmt]:
        if self.across:
            return [self._each_lane(s, None, None)]
        return store_to(self.tile.element(s), self.identity)

    def start(self, in_memory: bool = False) -> list[Stmt]:
        return [Alloc(self.tile.buffer, in_memory), *nest(self.spatial, self.scope, self._clear)]

    def update(self, s: Scope) -> list[Stmt]:
        """Take in one term, in the innermost loop."""
        lane: list[Dim] = []
        if self.across:
            opened = [name for name in s.ranges if name not in self.scope.ranges]
            position = s.spans[self.across.axis].start
            is_vector = opened and sym.stride(position, opened[-1]) == 1
            lane = [sym.var(opened[-1]) if is_vector else 0]
        value = s.value(self.stage.store.value)
        return store_to(self.tile.element(s, *lane), value, self.combiner)

    def _total(self, s: Scope) -> tuple[list[Stmt], Load]:
        """One sum, after the statements that combine its lanes."""
        if not self.across:
            return [], self.tile.element(s)
        total = Load(Buffer(self.names.fresh("lanes"), self.identity.dtype, (), "local"), (), ())
        cleared = [Alloc(total.buffer), *store_to(total, self.identity)]
        return [*cleared, self._each_lane(s, total, self.combiner)], total

    def add_to(self, outer: Sums) -> list[Stmt]:
        def add(s: Scope) -> list[Stmt]:
            statements, total = self._total(s)
            return statements + store_to(outer.tile.element(s), total, self.combiner)

        return nest(self.spatial, self.scope, add)

    def _deliver(self, s: Scope, is_later: bool) -> list[Stmt]:
        """Store one sum, or else combine it with those of earlier blocks."""
        target, (statements, total) = s.value(self.stage.store.target), self._total(s)
        if is_later and self.totals:
            return statements + self._add_wide(s, self.totals, total, target)
        return statements + store_to(target, total, self.combiner if is_later else None)

    def _add_wide(self, s: Scope, totals: Tile, value: Expr, target: Expr) -> list[Stmt]:
        wide, before = totals.element(s), totals.element(s, where=(self.terms_before - 1,))
        added = store_to(wide, before + expr.cast(value, wide.dtype))
        return added + store_to(target, expr.cast(wide, target.dtype))

    def finish(self) -> list[Stmt]:
        def deliver(is_later: bool) -> tuple[Stmt, ...]:
            return tuple(nest(self.spatial, self.scope, partial(self._deliver, is_later=is_later)))

        # A sum of open length is often a single block, and then has no need of the wide totals.
        spans = self.scope.spans
        elsewhere = sym.total(x.extent - spans[x.name].extent for x in self.stage.reduced)
        stores = expr.test([-(elsewhere if self.totals else self.terms_before)], self.scope.ranges)
        if isinstance(stores, expr.Const):
            return list(deliver(is_later=not stores.value))
        return [If(stores, deliver(is_later=False), deliver(is_later=True))]
