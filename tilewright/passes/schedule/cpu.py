"""Picks a CPU rule for each block, from how the block reads and writes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Ranges
from tilewright.dialects.tir import Alloc, Block, For, If, Kernel, Load, Names, Stmt, stmt
from tilewright.passes.schedule.cpu_contraction import match_contraction, schedule_contraction
from tilewright.passes.schedule.cpu_tiles import schedule_tiles
from tilewright.passes.schedule.loops import lower
from tilewright.passes.schedule.primitives import Schedule, Stage
from tilewright.target import Target

Rule = Callable[[Schedule], Sequence[Stage]]
"""Schedules the stages, and returns those that it leaves as blocks for a later pass."""


def apply_rule(kernel: Kernel, rule: Rule) -> Kernel:
    """Replace each run of consecutive blocks by the loops that `rule` makes of it."""
    allocs = (x.buffer for x in stmt.walk(kernel.body) if isinstance(x, Alloc))
    names = Names(buffer.name for buffer in (*kernel.params, *allocs))

    def run(statements: Sequence[Stmt], others: Sequence[Stmt], ranges: Ranges) -> list[Stmt]:
        blocks = [x for x in statements if isinstance(x, Block)]
        touched = stmt.writes(others) | {load.buffer for load in stmt.reads(others)}
        declared = [x.buffer for x in statements if isinstance(x, Alloc)]
        private = [
            buffer for buffer in declared if buffer not in touched and buffer in stmt.writes(blocks)
        ]
        schedule = Schedule(blocks, private, ranges, names)
        deferred = rule(schedule)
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
                    x = replace(x, body=visit(x.body, {**ranges, x.name: x.extent}))
                elif isinstance(x, If):
                    x = If(x.condition, visit(x.then, ranges), visit(x.otherwise, ranges))
                result.append(x)
        return tuple(result)

    return replace(kernel, body=visit(kernel.body, {})) if kernel.blocks else kernel


def _epilogue_of(s: Schedule, stage: Stage) -> Stage | None:
    """The one stage that reads each element of `stage` once, and reduces nothing."""
    if not s.movable(stage) or len(readers := s.readers(stage)) != 1 or (out := readers[0]).reduced:
        return None
    accesses = [x for x in out.loads if x.buffer == stage.buffer]
    pairs = zip(stage.store.indices, accesses[0].indices, strict=True)
    covered = {(str(its), stage.axis(str(mine)).extent) for mine, its in pairs if mine != 0}
    once = len(accesses) == 1 and not accesses[0].where and len(out.axes) == len(stage.spatial)
    return out if once and covered == {(axis.name, axis.extent) for axis in out.axes} else None


def _is_constant(stage: Stage) -> bool:
    return bool(stage.loads) and all(load.buffer.scope == "constant" for load in stage.loads)


def _pack_strided_constants(s: Schedule, stage: Stage, target: Target) -> list[Stage]:
    """Lay a reduction's weights out along the axis that its other accesses are dense on."""
    if not stage.reduced or not stage.spatial or s.ranges:
        return []
    axis = stage.spatial[-1]
    strided = [
        x for x in stage.loads if x.children or sym.stride(x.offset, axis.name) not in (0, 1)
    ]
    if any(x.buffer.scope != "constant" or x.children for x in strided) or len(strided) == len(
        stage.loads
    ):
        return []
    return [s.cache_read(stage, load, axis, target.lanes(load.dtype)) for load in strided]


def schedule_for_cpu(s: Schedule, target: Target) -> list[Stage]:
    for stage in list(s.stages):
        gathers = isinstance(stage.store.value, Load) and not stage.reduced and s.movable(stage)
        if gathers and not s.ranges and not any(map(match_contraction, s.readers(stage))):
            if not any(x.children for reader in s.readers(stage) for x in reader.loads):
                s.compute_inline(stage)

    done: set[Stage] = set()
    packing: list[Stage | None] = []
    for stage in [stage for stage in s.stages if match_contraction(stage)]:
        out = _epilogue_of(s, stage)
        out = s.cache_write(stage) if out is None or out in done else out
        packing.append(schedule_contraction(s, stage, out, target))
        done |= {stage, out}
    for stage in [stage for stage in s.stages if stage not in done]:
        packing += _pack_strided_constants(s, stage, target)
    # What is packed from constants alone is for `tir-hoist-constants` to take out.
    deferred = [stage for stage in packing if stage and _is_constant(stage) and not s.ranges]
    done.update(deferred)

    for position, out in reversed(list(enumerate(s.stages))):
        if out in done:
            continue
        group = [out]
        for stage in reversed(s.stages[:position]):
            readers = s.readers(stage)
            if stage not in done and readers and set(readers) <= set(group) and s.movable(stage):
                group.insert(0, stage)
        schedule_tiles(s, out, group[:-1], target)
        done.update(group)
    return deferred
