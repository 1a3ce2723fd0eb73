"""The GPU schedule of one row times a matrix, as in each step of a language model.

Every weight is used once, so the time goes to reading them. They are laid out with each column's
terms next to one another. A block of threads takes a few columns, its threads read neighbouring
vectors of each, and shuffles add up the threads' sums.
"""

import math

from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Load
from tilewright.dialects.tir.stmt import WARP
from tilewright.passes.gpu.staging import fuse_terms
from tilewright.passes.gpu.tiles import VECTOR_BYTES
from tilewright.passes.schedule import patterns
from tilewright.passes.schedule.long_sums import split_into_parts
from tilewright.passes.schedule.patterns import Contraction
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.stages import Stage
from tilewright.target import Target

# A block's columns share their loads of the row. Packed weights have up to 8 columns in a word.
_COLUMNS, _PACKED_COLUMNS = 4, 8
# A thread's loads from one column can all be in flight at once if they are this few.
_STEPS = 4
_MOST_THREADS = 8 * WARP
# A column is shared among blocks only if each of them has this many steps to take.
_STEPS_IN_A_PART = 8


def pack_by_column(s: Schedule, stage: Stage, c: Contraction) -> Stage:
    """Copy a contraction's constant, so that each column's terms make a run of whole vectors."""
    term = fuse_terms(s, stage, c.scalar)
    s.pad(stage, term, VECTOR_BYTES // c.vector.buffer.itemsize)
    padded = patterns.match_contraction(stage, any_vector=True)
    assert padded
    return s.cache_read(
        stage, padded.vector, c.column, 1, element=padded.element, innermost=stage.reduced[0]
    )


def suits_one_row(stage: Stage, c: Contraction) -> bool:
    along_terms = sym.stride(c.vector.offset, stage.reduced[-1].name) == 1
    is_long = sym.estimate(sym.product(axis.extent for axis in stage.reduced)) >= WARP
    return not c.rows and is_long and (along_terms or c.vector.buffer.scope == "constant")


def _unpacking(s: Schedule, stage: Stage, weight: Load) -> Stage | None:
    """The stage that computes the matrix from constants, if it is only for this product."""
    source = next((x for x in s.stages if x.buffer == weight.buffer), None)
    if source and patterns.is_constant(source) and not source.reduced and s.movable(source):
        return source if s.readers(source) == [stage] else None
    return None


def _dividing(most: int, *extents: sym.Dim) -> int:
    """The largest factor of `most` that divides some extents."""
    return math.gcd(most, *(c for extent in extents for c in sym.terms_of(extent).values()))


def schedule_one_row(s: Schedule, stage: Stage, c: Contraction, target: Target) -> set[Stage]:
    """Schedule a contraction with no rows, and its epilogue. Returns the stages that are done."""
    unpacking = _unpacking(s, stage, c.vector)
    if c.vector.buffer.scope == "constant":
        pack_by_column(s, stage, c)
    term = stage.axis(s.fuse(*map(stage.loop, stage.reduced)).axis)
    lanes = VECTOR_BYTES // max(2, *(x.buffer.itemsize for x in (unpacking or stage).loads))
    lanes = _dividing(lanes, *(x.buffer.shape[-1] for x in stage.loads))
    width = _dividing(_PACKED_COLUMNS if unpacking else _COLUMNS, c.column.extent)
    vectors = sym.ceildiv(sym.estimate(term.extent), lanes)
    threads = WARP
    while threads < _MOST_THREADS and vectors > threads * _STEPS:
        threads *= 2
    blocks = max(1, sym.estimate(sym.product(axis.extent for axis in stage.spatial)) // width)
    parts = max(1, min(2 * target.cores // blocks, vectors // (threads * _STEPS_IN_A_PART)))

    s.pad(stage, term, parts * threads * lanes)
    if unpacking:
        s.compute_inline(unpacking)
    if parts > 1:
        split_into_parts(s, stage, stage.reduced[0], parts)
    out = (None if parts > 1 else patterns.epilogue_of(s, stage)) or s.cache_write(stage)
    lane = s.factor(stage, stage.reduced[0], lanes)
    total = s.rfactor(stage, s.factor(stage, stage.reduced[0], threads), threads)

    twin = patterns.twin_axes(total, out)
    grid = [out.loop(twin[axis.name]) for axis in total.spatial]
    grid[-1], column = s.split(grid[-1], width)
    s.reorder(*grid, column)
    s.bind("blocks", *grid, threads=threads)
    s.bind("threads", column)
    s.compute_at(total, grid[-1], shared=True)
    s.reorder(thread := total.loop(total.reduced[0]), total.loop(c.column))
    s.bind("threads", thread)
    s.unroll(total.loop(c.column))
    s.compute_at(stage, thread)
    step, *_ = loops = [stage.loop(axis) for axis in stage.reduced if axis != lane]
    s.reorder(*loops, stage.loop(c.column), stage.loop(lane))
    if stage.axis(step.axis).extent in range(_STEPS + 1):
        s.unroll(step)
    s.unroll(stage.loop(c.column))
    s.vectorize(stage.loop(lane))
    return {stage, total, out}
