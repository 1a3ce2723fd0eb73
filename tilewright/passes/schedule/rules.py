"""Applying a scheduling rule to each run of blocks in a kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

from tilewright.dialects.symbolic import NO_RANGES, Ranges
from tilewright.dialects.tir import Alloc, Block, For, If, Kernel, LoopKind, Names, Stmt, expr, stmt
from tilewright.passes.schedule.loops import lower
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.stages import PackedCopy, Stage

Rule = Callable[[Schedule], Sequence[Stage]]
"""Schedules the stages, and returns those that it leaves as blocks for a later pass."""


def _without_empty_axes(block: Block) -> list[Block]:
    """A block with an empty axis does nothing, or stores an identity. Rules never see one."""
    store = block.store
    if any(axis.extent == 0 for axis in block.spatial):
        return []
    if store.combiner and any(axis.extent == 0 for axis in block.axes):
        start = expr.identity(store.combiner, store.buffer.dtype)
        return [Block(block.name, block.spatial, replace(store, value=start, combiner=None))]
    return [block]


def apply_rule(kernel: Kernel, rule: Rule, ranges: Ranges = NO_RANGES) -> Kernel:
    """Replace each run of consecutive blocks by the loops that `rule` makes of it."""
    names = Names(buffer.name for buffer in (*kernel.params, *stmt.allocations(kernel.body)))
    lifted: list[Stmt] = []
    copies: list[PackedCopy] = []
    within: list[LoopKind] = []

    def run(statements: Sequence[Stmt], others: Sequence[Stmt], ranges: Ranges) -> list[Stmt]:
        blocks = [y for x in statements if isinstance(x, Block) for y in _without_empty_axes(x)]
        read = {load.buffer for load in stmt.reads(others)}
        touched = stmt.writes(others) | read
        declared = [x.buffer for x in statements if isinstance(x, Alloc)]
        private = [
            buffer for buffer in declared if buffer not in touched and buffer in stmt.writes(blocks)
        ]
        schedule = Schedule(blocks, private, ranges, names, tuple(within), read)
        deferred = rule(schedule)
        copies.extend(schedule.copies)
        for stage in schedule.lifted:
            lifted.extend([Alloc(stage.buffer), Block(stage.name, tuple(stage.axes), stage.store)])
        return [
            *(Alloc(buffer) for buffer in declared if buffer not in private),
            *lower(schedule, deferred),
        ]

    def visit(body: Sequence[Stmt], ranges: Ranges) -> tuple[Stmt, ...]:
        groups = [list(group) for _, group in groupby(body, lambda x: isinstance(x, Alloc | Block))]
        result: list[Stmt] = []
        for group in groups:
            if isinstance(group[0], Alloc | Block):
                result += run(
                    group, [x for other in groups if other is not group for x in other], ranges
                )
                continue
            for x in group:
                if isinstance(x, For):
                    if x.extent == 0:  # Its indices would simplify to anything at all.
                        continue
                    within.append(x.kind)
                    x = replace(x, body=visit(x.body, {**ranges, x.name: x.extent}))
                    within.pop()
                elif isinstance(x, If):
                    x = If(x.condition, visit(x.then, ranges), visit(x.otherwise, ranges))
                result.append(x)
        return tuple(result)

    if not kernel.blocks:
        return kernel
    body = visit(kernel.body, ranges)
    for copy in copies:  # Otherwise the model would have to keep such a constant twice.
        body = stmt.map_values(body, copy.redirect_all)
    return replace(kernel, body=(*lifted, *body))
