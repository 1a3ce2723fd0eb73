"""Picks a CPU rule for each block, from how the block reads and writes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilewright.passes.cpu.contraction import schedule_contraction
from tilewright.passes.cpu.narrow_products import match_narrow_product, schedule_narrow_product
from tilewright.passes.cpu.tiles import schedule_tiles
from tilewright.passes.schedule import patterns
from tilewright.passes.schedule.kernels import schedule_kernels
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.stages import Stage
from tilewright.target import Target, parse_target


def _product_rule(
    stage: Stage, target: Target
) -> Callable[[Schedule, Stage, Stage, Target], Stage | None] | None:
    if match_narrow_product(stage, target):
        return schedule_narrow_product
    return schedule_contraction if patterns.match_contraction(stage) else None


def schedule_for_cpu(s: Schedule, target: Target) -> list[Stage]:
    patterns.inline_gathers(s, keep_for_contractions=True)
    for stage in s.stages:
        patterns.keep_planes(s, stage)
    done: set[Stage] = set()
    packing: list[Stage | None] = []
    for stage, rule in [(x, rule) for x in s.stages if (rule := _product_rule(x, target))]:
        out = patterns.epilogue_of(s, stage)
        out = s.cache_write(stage) if out is None or out in done else out
        packing.append(rule(s, stage, out, target))
        done |= {stage, out}
    for stage in [stage for stage in s.stages if stage not in done]:
        packing += patterns.pack_strided_constants(s, stage, target.lanes(stage.buffer.dtype))
    # What is packed from constants alone is for `tir-hoist-constants` to take out.
    deferred = [x for x in packing if x and patterns.is_constant(x) and not s.ranges]
    # A tile under a sliding window would be a whole column of the image, so it is made beforehand.
    padded = [x for x in s.stages if x not in done and not x.reduced and s.movable(x)]
    whole = [x for x in padded if any(patterns.slides_down(y, x) for y in s.readers(x))]
    for stage in whole:
        schedule_tiles(s, stage, [], target)
    for out, producers in patterns.groups(s, {*done, *deferred, *whole}):
        schedule_tiles(s, out, producers, target)
    return deferred


@dataclass(frozen=True)
class ScheduleForCpu(ModulePass):
    """Tiles, vectorizes and parallelizes every block, but for those that pack a constant."""

    name = "tir-schedule-cpu"
    target: str = "llvm"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        schedule_kernels(op, partial(schedule_for_cpu, target=parse_target(self.target)))
