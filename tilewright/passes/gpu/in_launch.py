"""The GPU schedule of blocks that an algorithm has already placed inside a launch."""

from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import expr
from tilewright.passes.gpu.staging import copy_together
from tilewright.passes.gpu.tiles import spread_over_threads
from tilewright.passes.schedule import patterns
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.stages import Stage
from tilewright.target import Target

# A wider product is computed this many columns at a time, which keeps fewer sums in registers.
_COLUMNS = 64
# A warp's products are unrolled. To keep the code short, a loop takes a few terms in each turn,
# unless the product is on tensor cores and has no more than the most terms.
_TERMS_IN_A_TURN, _MOST_TERMS = 16, 128
# The float32 sums that make one vector.
_LANES = 4


def _reads_registers(stage: Stage) -> bool:
    return any(x.buffer.scope == "local" for x in stage.loads)


def _schedule_product(s: Schedule, stage: Stage, target: Target) -> None:
    rows, columns, terms = stage.loops
    width, length = (sym.estimate(axis.extent) for axis in stage.axes[1:])
    if width > _COLUMNS and width % _COLUMNS == 0 and (out := patterns.epilogue_of(s, stage)):
        part, _ = s.split(out.loops[-1], _COLUMNS)
        s.reorder(part, out.loops[0])
        s.unroll(part)
        s.compute_at(stage, part)
    a, *_, b = (x.dtype for x in stage.loads)
    is_short = length <= _MOST_TERMS and target.has_tensor_cores(a, b, stage.buffer.dtype)
    if not is_short and not _reads_registers(stage):  # Only unrolled code can index registers.
        turn, _ = s.split(terms, _TERMS_IN_A_TURN)
        s.reorder(turn, rows, columns)
    s.tensorize(rows, columns, terms)


def _schedule_in_warp(s: Schedule, target: Target) -> None:
    """All the warps together copy from memory to a shared buffer. Other work is each warp's own."""
    for stage in s.stages:
        if stage.buffer.scope in expr.SHARED and not _reads_registers(stage):
            copy_together(s, stage)
        elif len(stage.axes) == 3 and len(stage.loads) == 2:
            _schedule_product(s, stage, target)
        else:
            s.tensorize(*stage.loops[-len(stage.axes) :])


def _share_among_threads(s: Schedule, stage: Stage) -> None:
    """A thread takes a result or a vector of them. If there is only one, all share its terms."""
    loops, terms = (list(map(stage.loop, axes)) for axes in (stage.spatial, stage.reduced))
    streamed = [x for x in stage.loads if x.buffer.scope != "shared"] if terms else []
    if terms and not loops:
        s.bind("threads", s.fuse(*terms))
        return
    if streamed and all(sym.stride(x.offset, terms[-1].axis) == 1 for x in streamed):
        if stage.reduced[-1].extent in (2, 4, 8):
            s.vectorize(terms[-1])
    elif streamed and sym.exact_quotient(stage.spatial[-1].extent, _LANES) is not None:
        loops[-1], lane = s.split(loops[-1], _LANES)
        s.reorder(*terms, lane)
        s.vectorize(lane)
        s.bind("threads", *loops)
        return
    spread_over_threads(s, loops)


def schedule_in_launch(s: Schedule, target: Target) -> list[Stage]:
    """Returns the stages that no rule here suits."""
    if "warps" in s.within and all(1 <= len(stage.spatial) <= 2 for stage in s.stages):
        _schedule_in_warp(s, target)
    elif any(stage.buffer.scope == "shared" for stage in s.stages):
        for stage in s.stages:
            _share_among_threads(s, stage)
    else:
        return s.stages
    return []
