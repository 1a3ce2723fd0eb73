"""The GPU schedule of all but the large contractions.

Where there are many results, a thread computes a vector of them. Where a few long rows are reduced,
as in a softmax or a norm, a block takes a row and its threads combine their sums by shuffles.
"""

from collections.abc import Sequence

from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Axis
from tilewright.dialects.tir.stmt import WARP
from tilewright.passes.schedule import patterns
from tilewright.passes.schedule.long_sums import split_into_parts
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.stages import Loop, Stage

VECTOR_BYTES = 16
THREADS = 128
_UNROLLED_TAPS = 9
# Fewer results than this leave most of a GPU idle if each gets only one thread.
_FEW_RESULTS = 1024
# A row is cut up only if each part keeps a block busy, and if there are enough parts to pay for the
# second launch that joins them.
_SHORTEST_PART, _FEWEST_PARTS = 1 << 14, 8


def _size(axes: Sequence[Axis]) -> int:
    return sym.estimate(sym.product(axis.extent for axis in axes))


def _is_along_rows(stage: Stage) -> bool:
    return any(sym.stride(x.offset, stage.reduced[-1].name) == 1 for x in stage.loads)


def _lanes(stage: Stage, axis: Axis) -> int:
    """How many elements along an axis make one 16-byte access, or 1 if they are not in a row."""
    lanes = VECTOR_BYTES // max(4, stage.buffer.itemsize)
    dense = all(patterns.is_dense(x, axis) for x in patterns.accesses_of(stage))
    return lanes if dense and sym.exact_quotient(axis.extent, lanes) is not None else 1


def spread_over_threads(s: Schedule, loops: Sequence[Loop]) -> None:
    """Share a stage's innermost loops among a block's threads, a vector at a time if possible."""
    if loops:
        *outer, last = loops
        stage = last.stage
        if (
            not last.reduces
            and (lanes := _lanes(stage, stage.axis(last.axis))) > 1
            and last is stage.loops[-1]
        ):
            last, lane = s.split(last, lanes)
            s.vectorize(lane)
        s.bind("threads", *outer, last)


def _unroll_taps(s: Schedule, stage: Stage) -> None:
    if (
        stage.reduced
        and sym.bounds(sym.product(a.extent for a in stage.reduced))[1] <= _UNROLLED_TAPS
    ):
        s.unroll(*(stage.loop(axis) for axis in stage.reduced if isinstance(axis.extent, int)))


def _thread_for_each_result(
    s: Schedule, out: Stage, producers: Sequence[Stage], shared: Sequence[Axis]
) -> None:
    same = patterns.shared_axes(s, out, producers)
    last = shared[-1]
    twins = {
        stage: stage.axis(name)
        for stage, its in same.items()
        for name, x in its.items()
        if x == last
    }
    lanes = (
        min(_lanes(stage, axis) for stage, axis in twins.items()) if last == out.spatial[-1] else 1
    )
    for stage in producers:
        # A producer takes the same vector, as its innermost loop.
        if lanes > 1:
            loop = stage.loop(twins[stage])
            s.reorder(*(x for x in stage.loops if x is not loop), loop)
            s.vectorize(loop)
        _unroll_taps(s, stage)
    flat, *lane = s.split(out.loop(last), *([lanes] if lanes > 1 else []))
    s.reorder(
        *map(out.loop, shared[:-1]),
        flat,
        *(out.loop(x) for x in out.axes if x not in shared),
        *lane,
    )
    s.parallel(*map(out.loop, shared[:-1]), flat)
    _unroll_taps(s, out)
    if lane:
        s.vectorize(lane[0])
    for stage in reversed(producers):
        s.compute_at(stage, flat)


def _block_for_each_row(
    s: Schedule, out: Stage, producers: Sequence[Stage], shared: Sequence[Axis], length: int
) -> None:
    threads = next(n for n in (8 * WARP, 4 * WARP, WARP) if length >= 4 * n or n == WARP)
    columns = [out.loop(axis) for axis in out.spatial if axis not in shared]
    # With no axis to take as the rows, the whole stage is one row.
    rows = [out.loop(axis) for axis in shared] or [s.add_unit_loop(out)]
    s.reorder(*rows, *(loop for loop in out.loops if loop not in rows))
    s.bind("blocks", *rows, threads=threads)
    for stage in (out, *reversed(producers)):
        if stage is not out:
            s.compute_at(stage, rows[-1])
        if stage.reduced:
            s.bind("threads", s.fuse(*map(stage.loop, stage.reduced)))
        elif stage is out:
            spread_over_threads(s, columns)


def split_long_rows(s: Schedule, stage: Stage, cores: int) -> bool:
    """Cut rows that are too few to fill the GPU into parts, which a new stage joins."""
    if not stage.reduced or not _is_along_rows(stage):
        return False
    length = sym.product(axis.extent for axis in stage.reduced)
    most = min(4 * cores // max(1, _size(stage.spatial)), _size(stage.reduced) // _SHORTEST_PART)
    counts = range(most, _FEWEST_PARTS - 1, -1)
    if parts := next((n for n in counts if sym.exact_quotient(length, n) is not None), 0):
        split_into_parts(s, stage, stage.axis(s.fuse(*map(stage.loop, stage.reduced)).axis), parts)
    return parts > 0


def schedule_tiles(s: Schedule, out: Stage, producers: list[Stage]) -> list[Stage]:
    """Schedule `out` with `producers` inside it. Returns the stages that no rule here suits."""
    same = patterns.shared_axes(s, out, producers)
    shared = [axis for axis in out.spatial if all(axis in its.values() for its in same.values())]

    def spans_a_row(stage: Stage) -> bool:
        return any(same[stage].get(axis.name) not in shared for axis in stage.spatial)

    # A thread has no room for a whole row, so a row-sized stage is recomputed wherever it is read.
    for stage in list(producers):
        if not stage.reduced and spans_a_row(stage):
            s.compute_inline(stage)
            producers.remove(stage)
    if any(map(spans_a_row, producers)):
        return [left for stage in (out, *producers) for left in schedule_tiles(s, stage, [])]
    reductions = [stage for stage in (*producers, out) if stage.reduced]
    if reductions:
        first = reductions[0]
        across = shared and all(patterns.is_dense(x, first.spatial[-1]) for x in first.loads)
        if (length := _size(first.reduced)) >= WARP and (
            (_is_along_rows(first) and not across) or _size(shared) < _FEW_RESULTS // 8
        ):
            _block_for_each_row(s, out, producers, shared, length)
            return []
    if not shared:
        return [*producers, out]
    if not producers:
        patterns.merge_axes(s, out)
        shared = out.spatial
    _thread_for_each_result(s, out, producers, shared)
    return []
