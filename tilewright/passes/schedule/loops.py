"""Turns a schedule into loop statements. Start at `lower`; stages.py explains stages and spans.

A stage that `compute_at` moved is written inside its reader's loop, for just the part that is read
there. A reduction adds into a small local buffer, its `sums`. One that is cut into many blocks adds
the blocks' sums into float64 `totals`, perhaps a few at a time as `subtotals`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim, Ranges
from tilewright.dialects.symbolic.polynomial import compound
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
from tilewright.passes.schedule.long_sums import cut_long_sums, has_waiting_totals
from tilewright.passes.schedule.nests import (
    Scope,
    one_loop,
    store_to,
    when,
)
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.spans import Span, needed
from tilewright.passes.schedule.stages import FETCHED_ROW, Loop, ScheduleError, Stage
from tilewright.passes.schedule.sums import Sums, Tile

# The kinds of loop whose turns run on several threads, each with the name for its variable.
_CONCURRENT = {
    "parallel": "%task",
    "blocks": "%block",
    "threads": "%thread",
    "warps": "%warp",
}


@dataclass(frozen=True)
class _Level:
    """A place in a stage's nest: inside its first `depth` loops, with the tiles opened so far."""

    stage: Stage
    depth: int = 0
    totals: Tile | None = None
    subtotals: Sums | None = None
    sums: Sums | None = None

    @property
    def loops(self) -> list[Loop]:
        return self.stage.loops[self.depth :]

    @property
    def starts_sums(self) -> bool:
        """Sums start where the schedule says, or else outside all reduction and matrix loops."""
        if self.sums or not self.stage.store.combiner:
            return False
        if chosen := self.stage.accumulates_in:
            return chosen in self.stage.loops[: self.depth]
        return not self.loops or self.loops[0].reduces or self.loops[0].kind == "matrix"

    def inside(self, count: int) -> _Level:
        return _Level(self.stage, self.depth + count, self.totals, self.subtotals, self.sums)

    def alike(self) -> list[Loop]:
        """The next loops that are of one kind and have nothing between them."""
        first, *others = self.loops
        for count, loop in enumerate(others, 1):
            same = (loop.kind, loop.reduces) == (first.kind, first.reduces)
            if not same or self.inside(count).starts_sums:
                return self.loops[:count]
        return self.loops


def _turns(loop: Loop, span: Span) -> Dim:
    if loop.tiles:
        count, tile = loop.tiles
        return sym.ceildiv(sym.ceildiv(span.extent, tile), count)
    return sym.ceildiv(span.bound if loop.guarded else span.extent, loop.step)


def _step(loop: Loop, span: Span, index: Dim, ranges: Ranges) -> Span:
    if loop.tiles:
        return span.tiles(index, *loop.tiles, loop.step)
    return (span.guarded_step if loop.guarded else span.step)(index, loop.step, ranges)


def _task_indices(task: Dim, counts: list[Dim], group: Dim, ranges: Ranges) -> list[Dim]:
    """Each loop's turn in a task. See `Schedule.group`."""
    if group == 0 or 0 in counts:
        return sym.unflatten(task, counts, ranges)
    *others, across, along = counts
    *outer, task = sym.unflatten(task, [*others, across * along], ranges)
    first = task // (group * across) * group
    size, place = sym.minimum(group, along - first), task - first * across
    # The maximum changes nothing. It shows the sign, and keeps each index a single term.
    return [*outer, *(compound("max", x, 0) for x in (place // size, first + place % size))]


def _prefetches(loop: Loop, scope: Scope) -> list[Stmt]:
    once, for_each_row = list[Stmt](), list[Stmt]()
    # A stage that was moved into a loop around has no buffer of that name, and is in the cache.
    for x in (x for x in loop.prefetches if x.buffer not in scope.windows):
        kind = for_each_row if FETCHED_ROW in sym.variables(x.offset) else once
        shift = sym.constant_term(x.offset)  # Most differ only in this, and share the rest's work.
        kind.append(Prefetch(x.buffer, scope.index(x.offset - shift) + shift, x.level))
    if for_each_row and scope.spans[loop.axis].extent == loop.step:  # A tail is not worth the code.
        once.append(For(FETCHED_ROW, loop.step, "serial", tuple(for_each_row)))
    return once


class _Lowering:
    """Start at `stage`. It calls `nest`, which calls it back for stages inside those loops."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def spans(
        self, stage: Stage, ranges: Ranges, known: Mapping[Stage, Mapping[str, Span]]
    ) -> dict[str, Span]:
        """The span of each axis that a stage must compute, given its readers' spans in `known`."""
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
        where = stage.shared or ("local" if stage.inside else stage.buffer.scope)
        buffer = Buffer(name, stage.buffer.dtype, shape, where)
        scope = replace(
            scope, windows={**scope.windows, stage.buffer: (buffer, [p.start for p in parts])}
        )
        return [self.alloc(stage, buffer), *self.stage(stage, replace(scope, spans=spans))], scope

    def alloc(self, stage: Stage, buffer: Buffer) -> Alloc:
        """Declare the buffer that a stage's results go to."""
        adds_there = buffer.scope == "local" and not stage.wide_total
        return Alloc(buffer, in_memory=adds_there and has_waiting_totals(self.schedule, stage))

    def for_all_threads(self, stage: Stage, loop: Loop, scope: Scope) -> dict[str, Span]:
        """The spans of a stage in a GPU's shared memory: what all of a block's threads read."""
        spans = dict(scope.spans)
        if scope.together is not None:
            owner, wide = scope.together
            # Take each span at its full size: threads past the axis's end read too, and get zeros.
            wide = {name: Span(x.start, x.bound, x.bound, None) for name, x in wide.items()}
            if owner is not loop.stage:
                if loop.stage.inside is None or loop.stage.inside.stage is not owner:
                    raise ScheduleError(
                        f"cannot share block '{stage.name}': {loop} is too far from the threads"
                    )
                wide = self.spans(loop.stage, scope.ranges, {owner: wide})
            spans |= {x.name: wide[x.name] for x in loop.stage.spatial}
        return self.spans(stage, scope.ranges, {loop.stage: spans})

    def producers(self, loop: Loop, scope: Scope) -> tuple[list[Stmt], Scope]:
        """What starts each turn of a loop: its prefetches, and the stages computed there."""
        known: dict[Stage, Mapping[str, Span]] = {loop.stage: scope.spans}
        here = [stage for stage in self.schedule.stages if stage.inside is loop]
        for stage in reversed(self.schedule.stages if here else []):
            if stage.within(loop):
                known[stage] = self.spans(stage, scope.ranges, known)
        statements = _prefetches(loop, scope)
        for stage in here:
            is_wider = stage.shared and scope.together
            spans = self.for_all_threads(stage, loop, scope) if is_wider else known[stage]
            computed, scope = self.place(stage, spans, scope)
            statements += computed
        return statements, scope

    def stage(self, stage: Stage, scope: Scope) -> list[Stmt]:
        if any(loop.kind == "vectorized" for loop in stage.loops[:-1]):
            raise ScheduleError(
                f"the vectorized loop of block '{stage.name}' is no longer innermost"
            )
        return self.nest(_Level(stage), scope)

    def nest(self, level: _Level, scope: Scope) -> list[Stmt]:
        """A stage's loops from one level on, with the store inside them."""
        stage, loops = level.stage, level.loops
        if stage.wide_total and not level.totals and loops[0].reduces:
            totals = Tile.under(loops, scope, self.schedule.names.fresh("totals"), "float64")
            return [Alloc(totals.buffer), *self.nest(replace(level, totals=totals), scope)]
        if not level.subtotals and stage.subtotals_in in stage.loops[: level.depth]:
            spatial = [loop for loop in loops if not loop.reduces]
            outer = Sums(stage, spatial, scope, self.schedule.names, level.totals)
            inside = self.nest(replace(level, subtotals=outer), scope)
            start = outer.start(in_memory=has_waiting_totals(self.schedule, stage))
            return [*start, *inside, *outer.finish()]
        if level.starts_sums:
            return self.accumulate(level, scope)
        if not loops and level.sums:
            return level.sums.update(scope)
        if not loops:
            return store_to(scope.value(stage.store.target), scope.value(stage.store.value))
        if loops[0].kind in _CONCURRENT:
            return self.concurrent(level, scope)
        # A reduction loop outside the sums runs at least once, so an empty sum still stores 0.
        is_over_blocks = loops[0].reduces and not level.sums
        return one_loop(loops[0], scope, partial(self.turn, level), at_least_once=is_over_blocks)

    def turn(self, level: _Level, scope: Scope) -> list[Stmt]:
        """The body of a level's first loop."""
        statements, scope = self.producers(loop := level.loops[0], scope)
        rest = partial(self.nest, level.inside(1), scope)
        if not (loop.provided and level.sums):
            return statements + rest()
        return statements + when(expr.test([*map(scope.index, loop.provided)], scope.ranges), rest)

    def concurrent(self, level: _Level, scope: Scope) -> list[Stmt]:
        """Merge adjacent loops of one concurrent kind into one loop over all their turns."""
        loops, kind = level.alike(), level.loops[0].kind
        if len({loop.axis for loop in loops}) < len(loops):
            raise ScheduleError(f"cannot parallelize {loops[-1]}: its axis is already parallel")
        if kind in ("threads", "warps"):
            scope = replace(scope, together=(level.stage, scope.spans))
        spans = [scope.spans[loop.axis] for loop in loops]
        counts = [_turns(loop, span) for loop, span in zip(loops, spans, strict=True)]
        tasks = sym.product(counts)
        name, scope = scope.open(_CONCURRENT[kind], tasks)
        body: list[Stmt] = []
        indices = _task_indices(sym.var(name), counts, loops[-1].group, scope.ranges)
        for loop, span, index in zip(loops, spans, indices, strict=True):
            part = _step(loop, span, index, scope.ranges)
            # A GPU's block has its full number of threads, however little of its tile there is.
            part = replace(part, bound=loop.step) if kind == "blocks" else part
            statements, scope = self.producers(loop, scope.narrowed(loop.axis, part))
            body += statements
        body += self.nest(level.inside(len(loops)), scope)
        return [For(name, tasks, kind, tuple(body), loops[0].threads)]

    def accumulate(self, level: _Level, scope: Scope) -> list[Stmt]:
        """Start a tile of sums, run the remaining loops over it, and store it."""
        stage, loops = level.stage, level.loops
        sums = Sums(stage, loops, scope, self.schedule.names, level.totals)
        # An empty reduction still gets here once, to store 0. If its empty axis has no loop
        # further in, only a test can keep it from adding a term.
        outside = {axis.name for axis in stage.reduced} - {loop.axis for loop in loops}
        conditions = [scope.spans[axis].extent - 1 for axis in sorted(outside)]
        # A block of padding stores its 0 too, since it may be the first.
        conditions += [scope.index(c) for x in stage.loops if x not in loops for c in x.provided]
        filled = expr.test(conditions, scope.ranges)
        among_threads = any(loop.reduces and loop.kind == "threads" for loop in loops)
        return [
            *sums.start(),
            *when(filled, partial(self.nest, replace(level, sums=sums), scope)),
            *[AllReduce(sums.tile.buffer, sums.combiner)] * among_threads,
            *(sums.add_to(level.subtotals) if level.subtotals else sums.finish()),
        ]


def lower(schedule: Schedule, deferred: Collection[Stage] = ()) -> list[Stmt]:
    """Each stage's loops and private buffer. `deferred` stages stay blocks, for a later pass."""
    schedule.verify()
    cut_long_sums(schedule)
    lowering, scope = _Lowering(schedule), Scope(schedule.ranges, {}, {})
    statements: list[Stmt] = []
    allocated: set[Buffer] = set()
    for stage in (stage for stage in schedule.stages if stage.inside is None):
        spans = lowering.spans(stage, scope.ranges, {})
        if stage.rounded:  # It computes past its buffer's end, so it gets a larger one.
            computed, scope = lowering.place(stage, spans, scope)
            statements += computed
            continue
        if stage.buffer in schedule.private - allocated:
            allocated.add(stage.buffer)
            statements.append(lowering.alloc(stage, stage.buffer))
        if stage in deferred:
            statements.append(Block(stage.name, tuple(stage.axes), stage.store))
        else:
            statements += lowering.stage(stage, replace(scope, spans=spans))
    return statements
