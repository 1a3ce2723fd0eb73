"""Picks a CPU rule for each block, from how the block reads and writes."""

from tilewright.passes.schedule import patterns
from tilewright.passes.schedule.cpu_contraction import schedule_contraction
from tilewright.passes.schedule.cpu_tiles import schedule_tiles
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.stages import Stage
from tilewright.target import Target


def schedule_for_cpu(s: Schedule, target: Target) -> list[Stage]:
    patterns.inline_gathers(s, keep_for_contractions=True)
    done: set[Stage] = set()
    packing: list[Stage | None] = []
    for stage in [stage for stage in s.stages if patterns.match_contraction(stage)]:
        out = patterns.epilogue_of(s, stage)
        out = s.cache_write(stage) if out is None or out in done else out
        packing.append(schedule_contraction(s, stage, out, target))
        done |= {stage, out}
    for stage in [stage for stage in s.stages if stage not in done]:
        packing += patterns.pack_strided_constants(s, stage, target.lanes(stage.buffer.dtype))
    # What is packed from constants alone is for `tir-hoist-constants` to take out.
    deferred = [x for x in packing if x and patterns.is_constant(x) and not s.ranges]
    for out, producers in patterns.groups(s, {*done, *deferred}):
        schedule_tiles(s, out, producers, target)
    return deferred
