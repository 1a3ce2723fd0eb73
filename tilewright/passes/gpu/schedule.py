"""Picks a GPU rule for each block.

Rules whose threads cooperate bind their own loops. The others leave `parallel` loops for the
patterns in `binding.py`, which also take the blocks that no rule suits.
"""

from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilewright.dialects.tir import Kernel
from tilewright.passes.gpu.contraction import schedule_contraction
from tilewright.passes.gpu.in_launch import schedule_in_launch
from tilewright.passes.gpu.one_row import schedule_one_row, suits_one_row
from tilewright.passes.gpu.tiles import (
    THREADS,
    schedule_tiles,
    split_long_rows,
)
from tilewright.passes.gpu.variants import schedule_variants
from tilewright.passes.schedule import patterns
from tilewright.passes.schedule.choices import with_choices
from tilewright.passes.schedule.kernels import rewrite_kernels
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.rules import apply_rule
from tilewright.passes.schedule.stages import Stage
from tilewright.target import Target, parse_target

_LANES = 4


def schedule_for_gpu(s: Schedule, target: Target) -> list[Stage]:
    if s.ranges:
        return schedule_in_launch(s, target)
    patterns.inline_gathers(s, keep_for_contractions=False)
    original, done = list(s.stages), set[Stage]()
    for stage in original:
        c = patterns.match_contraction(stage, any_vector=True)
        if c and (c.rows or suits_one_row(stage, c)):
            if patterns.epilogue_of(s, stage) in done:
                s.cache_write(stage)
            done |= (schedule_contraction if c.rows else schedule_one_row)(s, stage, c, target)
        elif c and c.vector.buffer.scope == "constant":
            # The sum is short, so each thread takes a few whole columns.
            weight = next(x for x in stage.loads if x.buffer == c.vector.buffer)
            s.cache_read(stage, weight, c.column, THREADS * _LANES)
        elif not patterns.is_constant(stage) and split_long_rows(s, stage, target.cores):
            schedule_tiles(s, stage, [])
            done.add(stage)
        else:
            patterns.pack_strided_constants(s, stage, _LANES)
    # What is packed from constants alone is for `tir-hoist-constants` to take out.
    left = [x for x in s.stages if x not in (*original, *done) and patterns.is_constant(x)]
    for out, producers in list(patterns.groups(s, {*done, *left})):
        left += schedule_tiles(s, out, producers)
    return left


@dataclass(frozen=True)
class ScheduleForGpu(ModulePass):
    """Binds contractions, reductions, norms and attention to threads, with shared memory."""

    name = "tir-schedule-gpu"
    target: str = "cuda -arch=sm_80"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rule = partial(schedule_for_gpu, target=parse_target(self.target))

        def scheduled(kernel: Kernel) -> Kernel:
            change = partial(schedule_variants, kernel, partial(apply_rule, rule=rule))
            return with_choices(kernel, change)

        rewrite_kernels(op, scheduled, with_blocks=True)
