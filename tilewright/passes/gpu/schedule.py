"""Picks a GPU rule for each block.

Rules whose threads cooperate bind their own loops. The others leave `parallel` loops for the
patterns in `binding.py`, which also take the blocks that no rule suits.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilewright.dialects.tir import Kernel
from tilewright.passes.gpu.contraction import schedule_contraction
from tilewright.passes.gpu.in_launch import schedule_in_launch
from tilewright.passes.gpu.joining import join_in_last_blocks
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
    original, done, joins = list(s.stages), set[Stage](), list[Stage]()
    for stage in original:
        c = patterns.match_contraction(stage, any_vector=True)
        if c and (c.rows or suits_one_row(stage, c)):
            if patterns.epilogue_of(s, stage) in done:
                s.cache_write(stage)
            before = set(s.stages)
            done |= (schedule_contraction if c.rows else schedule_one_row)(s, stage, c, target)
            for join in (x for x in s.stages if x.reduced and x not in before | done):
                joins += filter(None, (join, patterns.epilogue_of(s, join)))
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
    return _schedule_groups(s, done, [*left, *(x for x in joins if x not in done)])


def _schedule_groups(s: Schedule, done: Collection[Stage], left: list[Stage]) -> list[Stage]:
    for out, producers in list(patterns.groups(s, {*done, *left})):
        left += schedule_tiles(s, out, producers)
    return left


def _schedule_joins(s: Schedule) -> list[Stage]:
    """The joins of split reductions that need a launch of their own after all."""
    return (
        s.stages if s.ranges else _schedule_groups(s, (), [*filter(patterns.is_constant, s.stages)])
    )


def _scheduled(kernel: Kernel, target: Target) -> Kernel:
    kernel = apply_rule(kernel, partial(schedule_for_gpu, target=target))
    return apply_rule(join_in_last_blocks(kernel), _schedule_joins)


@dataclass(frozen=True)
class ScheduleForGpu(ModulePass):
    """Binds contractions, reductions, norms and attention to threads, with shared memory."""

    name = "tir-schedule-gpu"
    target: str = "cuda -arch=sm_80"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        schedule = partial(_scheduled, target=parse_target(self.target))

        def scheduled(kernel: Kernel) -> Kernel:
            return with_choices(kernel, partial(schedule_variants, kernel, schedule))

        rewrite_kernels(op, scheduled, with_blocks=True)
