"""Cuts long float32 sums into blocks, so that their error does not grow with their length.

Each addition rounds in proportion to the running total. When the terms are alike, as in the mean
of a flat image, or one is far larger than the others, the errors do not cancel: a chain of n
additions is off by up to n × 6e-8. So each block starts again from 0, and its result is then added
to the total.
"""

import math
from collections.abc import Iterator

from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Axis, expr
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.stages import Loop, Stage

# The most additions in a block.
LONGEST_CHAIN = 256
# The most additions that a term meets while a vector's lanes, or a GPU block's threads, are added.
_SIDEWAYS = 15
# The most blocks that are added up in float32 and not float64.
MOST_BLOCKS = expr.MOST_ADDITIONS - LONGEST_CHAIN - _SIDEWAYS
# The same for the parts of a sum that `Schedule.rfactor` cut. Each leaves room for one block less.
MOST_PARTS = MOST_BLOCKS // 2


def _threads(stage: Stage) -> int:
    """How many threads the GPU block has that runs a stage."""
    own = max(loop.threads for loop in stage.loops)
    return own or (_threads(stage.inside.stage) if stage.inside else 1)


def _turns(s: Schedule, loop: Loop) -> float:
    """The most turns that a loop takes, which is infinity if nothing bounds its axis."""
    stage = loop.stage
    around = [x.step for x in stage.loops[: stage.loops.index(loop)] if x.axis == loop.axis]
    length = min([sym.bounds(stage.axis(loop.axis).extent, s.ranges)[1], *around])
    return length if length == math.inf else math.ceil(length / loop.step)


def _chained(stage: Stage) -> Iterator[Loop]:
    """The loops whose turns add to one running sum, from the innermost."""
    for loop in reversed(stage.loops):
        if loop is stage.accumulates_in:
            return
        if loop.reduces and loop.kind != "vectorized":
            yield loop


def _cut(s: Schedule, stage: Stage) -> None:
    room = LONGEST_CHAIN * stage.terms_per_addition
    for loop in _chained(stage):
        room *= _threads(stage) if loop.kind == "threads" else 1
        if (turns := _turns(s, loop)) <= room:
            room //= max(int(turns), 1)
            continue
        if room > 1 and loop.kind != "unrolled":
            even = room if turns == math.inf else math.ceil(turns / math.ceil(turns / room))
            stage.loops.insert(stage.loops.index(loop), Loop(stage, loop.axis, loop.step * even))
            loop = stage.loops[stage.loops.index(loop) - 1]
        s.accumulate_in(loop)
        return


def _blocks(s: Schedule, stage: Stage, within: Loop | None = None) -> float:
    """The most running sums that make up one result, or one turn of the loop `within`."""
    loops = stage.loops[stage.loops.index(within) + 1 :] if within else stage.loops
    inner = set(_chained(stage))
    outer = (x for x in loops if x.reduces and x.kind != "vectorized" and x not in inner)
    return math.prod(_turns(s, loop) for loop in outer)


def _is_float32_sum(stage: Stage) -> bool:
    return (stage.store.combiner, stage.buffer.dtype) == ("add", "float32")


def split_into_parts(s: Schedule, stage: Stage, axis: Axis, parts: int) -> None:
    """`Schedule.rfactor`, for any number of parts. Many are added up in float64."""
    join = s.rfactor(stage, axis, parts)
    if parts > MOST_PARTS and _is_float32_sum(join):
        s.cache_write(join, "float64")


def _joining(s: Schedule, stage: Stage) -> float:
    """The most additions that a stage's result meets afterwards, as one part of a sum."""
    if (join := stage.join) is None:
        return 0
    if not _is_float32_sum(join):
        return 1  # Its total is rounded once.
    loops = [x for x in join.loops if x.reduces]
    by_threads = all(x.kind == "threads" for x in loops)
    return (_SIDEWAYS if by_threads else math.prod(_turns(s, x) for x in loops)) + _joining(s, join)


def cut_long_sums(s: Schedule) -> None:
    for stage in filter(_is_float32_sum, s.stages):
        scheduled, passes = stage.accumulates_in, _blocks(s, stage)
        most = MOST_BLOCKS - _joining(s, stage)
        _cut(s, stage)
        # A product that is already cut for the cache visits its results only once in each pass.
        if passes > 1 and 1 < (each := _blocks(s, stage, scheduled)) <= most:
            stage.subtotals_in, stage.wide_total = scheduled, each + passes > most
        else:
            stage.wide_total = _blocks(s, stage) > most


def has_waiting_totals(s: Schedule, stage: Stage) -> bool:
    """Whether a tile of totals waits while each block of a reduction fills the registers.

    LLVM would shuffle such a tile between registers and unaligned spill slots.
    """
    if stage.accumulates_in is None:
        return False
    is_along_terms = any(x.reduces and x.kind == "vectorized" for x in stage.loops)
    return bool(stage.spatial) and not is_along_terms and _blocks(s, stage) > 1
