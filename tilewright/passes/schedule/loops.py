"""Turns a schedule into loops, with each stage in its place and each reduction's sums in a tile."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Ranges
from tilewright.dialects.tir import (
    Alloc,
    AllReduce,
    Block,
    Buffer,
    For,
    Prefetch,
    Stmt,
    expr,
)
from tilewright.passes.schedule.long_sums import cut_long_sums
from tilewright.passes.schedule.nests import (
    Body,
    Scope,
    grid_loops,
    one_loop,
    store_to,
    when,
)
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.spans import Span, needed
from tilewright.passes.schedule.stages import Loop, ScheduleError, Stage
from tilewright.passes.schedule.sums import Sums, Tile

_CONCURRENT = ("parallel", "blocks", "threads", "warps", "grid")


class _Lowering:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def spans(
        self, stage: Stage, ranges: Ranges, known: Mapping[Stage, Mapping[str, Span]]
    ) -> dict[str, Span]:
        """What a stage has to compute for readers that cover the `known` spans."""
        spans = {axis.name: Span.whole(axis.extent, self.schedule.ranges) for axis in stage.axes}
        accesses = [
            (x, its) for s, its in known.items() for x in s.loads if x.buffer == stage.buffer
        ]
        for dimension, index in enumerate(expr.dims_of(stage.store.target) if accesses else ()):
            if (name := sym.name_of(index)) and (span := needed(accesses, dimension, ranges)):
                spans[name] = span
        for name, multiple in stage.rounded.items():
            if sym.exact_quotient(spans[name].start, multiple) is None:
                raise ScheduleError(
                    f"cannot round up block '{stage.name}': its tiles of {name} are not aligned"
                )
            spans[name] = spans[name].rounded(multiple)
        return spans

    def place(
        self, stage: Stage, spans: Mapping[str, Span], scope: Scope
    ) -> tuple[list[Stmt], Scope]:
        """Compute a stage into a buffer that is just large enough for its spans."""
        parts = [
            spans[name] if (name := sym.name_of(i)) else Span.fixed(0, 1)
            for i in expr.dims_of(stage.store.target)
        ]
        shape = tuple(part.bound for part in parts)
        name = self.schedule.names.fresh(stage.buffer.name, "_")
        where = "shared" if stage.shared else "local" if stage.inside else stage.buffer.scope
        buffer = Buffer(name, stage.buffer.dtype, shape, where)
        scope = replace(
            scope, windows={**scope.windows, stage.buffer: (buffer, [p.start for p in parts])}
        )
        return [Alloc(buffer), *self.stage(stage, replace(scope, spans=spans))], scope

    def for_all_threads(self, stage: Stage, loop: Loop, scope: Scope) -> dict[str, Span]:
        """What a shared stage has to compute in a loop: for a whole block, not one thread."""
        spans = dict(scope.spans)
        if scope.together is not None:
            owner, wide = scope.together
            # Threads that are past the end still read their part, which a panel's padding holds.
            wide = {name: Span(x.start, x.bound, x.bound, None) for name, x in wide.items()}
            if owner is not loop.stage:
                if loop.stage.inside is None or loop.stage.inside.stage is not owner:
                    raise ScheduleError(
                        f"cannot share block '{stage.name}': {loop} is too far from the threads"
                    )
                wide = self.spans(loop.stage, scope.ranges, {owner: wide})
            spans |= {x.name: wide[x.name] for x in loop.stage.spatial}
        return self.spans(stage, scope.ranges, {loop.stage: spans})

    def enter(self, loop: Loop, scope: Scope, body: Body) -> list[Stmt]:
        """The body of one of a stage's loops: what is computed there, and then the rest."""
        known: dict[Stage, Mapping[str, Span]] = {loop.stage: scope.spans}
        here = [stage for stage in self.schedule.stages if stage.inside is loop]
        for stage in reversed(self.schedule.stages if here else []):
            if stage.within(loop):
                known[stage] = self.spans(stage, scope.ranges, known)
        statements: list[Stmt] = [Prefetch(x, scope.index(offset)) for x, offset in loop.prefetches]
        for stage in here:
            spans = self.for_all_threads(stage, loop, scope) if stage.shared else known[stage]
            computed, scope = self.place(stage, spans, scope)
            statements += computed
        return statements + body(scope)

    def loops(
        self, loops: Sequence[Loop], scope: Scope, body: Body, outer_sum: bool = False
    ) -> list[Stmt]:
        if not loops:
            return body(scope)
        if loops[0].kind in _CONCURRENT:
            return self.parallel(
                loops, scope, lambda rest, inner: self.loops(rest, inner, body, outer_sum)
            )

        def inside(inner: Scope) -> list[Stmt]:
            return self.enter(loops[0], inner, lambda s: self.loops(loops[1:], s, body, outer_sum))

        return one_loop(loops[0], scope, inside, at_least_once=outer_sum and loops[0].reduces)

    def parallel(
        self,
        loops: Sequence[Loop],
        scope: Scope,
        body: Callable[[Sequence[Loop], Scope], list[Stmt]],
    ) -> list[Stmt]:
        """Several parallel loops become one, which counts through their iterations in order."""
        kind = loops[0].kind
        shared = list(takewhile(lambda loop: loop.kind == kind, loops))
        if len({loop.axis for loop in shared}) < len(shared):
            raise ScheduleError(f"cannot parallelize {shared[-1]}: its axis is already parallel")
        if kind in ("threads", "warps"):
            scope = replace(scope, together=(loops[0].stage, scope.spans))
        spans = [scope.spans[loop.axis] for loop in shared]
        counts = [
            sym.ceildiv(x.bound if loop.guarded else x.extent, loop.step)
            for loop, x in zip(shared, spans, strict=True)
        ]
        tasks = sym.product(counts)
        name, inner = scope.open(
            "%task" if kind in ("parallel", "grid") else f"%{kind[:-1]}", tasks
        )
        indices = sym.unflatten(sym.var(name), counts, inner.ranges)

        def descend(depth: int, s: Scope) -> list[Stmt]:
            if depth == len(shared):
                return body(loops[depth:], s)
            loop = shared[depth]
            step = spans[depth].guarded_step if loop.guarded else spans[depth].step
            span = step(indices[depth], loop.step, s.ranges)
            # A block has its full number of threads, however little of its tile there is.
            s = s.narrowed(loop.axis, replace(span, bound=loop.step) if kind == "blocks" else span)
            return self.enter(loop, s, lambda entered: descend(depth + 1, entered))

        if kind == "grid":
            return [grid_loops(name, tasks, loops[0].threads, descend(0, inner))]
        return [For(name, tasks, kind, tuple(descend(0, inner)), loops[0].threads)]

    def stage(self, stage: Stage, scope: Scope) -> list[Stmt]:
        store, loops = stage.store, stage.loops
        if any(loop.kind == "vectorized" for loop in loops[:-1]):
            raise ScheduleError(
                f"the vectorized loop of block '{stage.name}' is no longer innermost"
            )
        if store.combiner is None:
            return self.loops(
                loops, scope, lambda s: store_to(s.value(store.target), s.value(store.value))
            )
        first = next((n for n, loop in enumerate(loops) if loop.reduces), len(loops))
        depth = loops.index(stage.accumulates_in) + 1 if stage.accumulates_in else first
        first = min(first, depth)
        return self.loops(loops[:first], scope, partial(self.reduce, stage, first, depth))

    def reduce(self, stage: Stage, first: int, depth: int, scope: Scope) -> list[Stmt]:
        """The loops from `first` on. Those before `depth` go through the blocks of a long sum."""
        totals = None
        if stage.wide_total:
            name = self.schedule.names.fresh("totals")
            totals = Tile.under(stage.loops[first:], scope, name, "float64")
        block = partial(self.accumulate, stage, stage.loops[depth:], totals)
        blocks = self.loops(stage.loops[first:depth], scope, block, outer_sum=True)
        return [Alloc(totals.buffer), *blocks] if totals else blocks

    def accumulate(
        self, stage: Stage, loops: Sequence[Loop], totals: Tile | None, scope: Scope
    ) -> list[Stmt]:
        """Start a tile of sums, run the innermost loops over it, and store it."""
        sums = Sums(stage, loops, scope, self.schedule.names, totals)
        # No loop is left to skip the one empty step that an empty reduction takes outside the tile.
        outside = {axis.name for axis in stage.reduced} - {loop.axis for loop in loops}
        filled = expr.test([scope.spans[axis].extent - 1 for axis in sorted(outside)], scope.ranges)
        among_threads = any(loop.reduces and loop.kind == "threads" for loop in loops)
        return [
            *sums.start(),
            *when(filled, lambda: self.loops(loops, scope, sums.update)),
            *[AllReduce(sums.tile.buffer, sums.combiner)] * among_threads,
            *sums.finish(),
        ]


def lower(schedule: Schedule, deferred: Collection[Stage] = ()) -> list[Stmt]:
    """The loops of every stage, after the private buffers. `deferred` stages stay blocks."""
    schedule.verify()
    cut_long_sums(schedule)
    lowering, scope = _Lowering(schedule), Scope(schedule.ranges, {}, {})
    statements: list[Stmt] = []
    allocated: set[Buffer] = set()
    for stage in (stage for stage in schedule.stages if stage.inside is None):
        spans = lowering.spans(stage, scope.ranges, {})
        if stage.rounded:
            computed, scope = lowering.place(stage, spans, scope)
            statements += computed
            continue
        if stage.buffer in schedule.private - allocated:
            allocated.add(stage.buffer)
            statements.append(Alloc(stage.buffer))
        if stage in deferred:
            statements.append(Block(stage.name, tuple(stage.axes), stage.store))
        else:
            statements += lowering.stage(stage, replace(scope, spans=spans))
    return statements
