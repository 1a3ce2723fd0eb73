"""How a block's threads copy a tile of an operand to shared memory."""

from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Axis, Load
from tilewright.passes.gpu.tiles import VECTOR_BYTES
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.stages import Stage

_SECTOR_BYTES = 32


def _is_vector(load: Load, axis: Axis, width: int, ranges: sym.Ranges) -> bool:
    """Whether each `width` steps along an axis read one aligned vector, or all the same element."""
    ranges = {**ranges, axis.name: sym.ceildiv(axis.extent, width), "%element": width}
    point = {axis.name: axis.var * width + sym.var("%element")}
    offset = sym.substitute(load.offset, point, ranges)
    tested = (sym.floordiv(sym.substitute(c, point, ranges), width, ranges) for c in load.where)
    if load.children or "%element" in sym.variables(*tested):
        return False
    aligned = sym.exact_quotient(offset - sym.var("%element"), width) is not None
    return aligned or "%element" not in sym.variables(offset)


def runs_along(load: Load, axis: Axis) -> bool:
    """Whether a step along an axis usually goes to the next element.

    An axis that was fused from several also has steps that start a new run, which this ignores.
    """
    origin = {name: 0 for name in sym.variables(load.offset) if name.startswith("%")}
    first, second = (sym.substitute(load.offset, origin | {axis.name: n}) for n in (0, 1))
    return sym.estimate(second - first) == 1


def fuse_terms(s: Schedule, stage: Stage, rows: Load) -> Axis:
    """Make a reduction one axis, in an order in which the operand `rows` has runs if it can.

    In the patches of a channels-first image, for example, only a patch's width is such a run.
    """

    def fills_sectors(axis: Axis) -> bool:
        is_whole = sym.exact_quotient(axis.extent * rows.buffer.itemsize, _SECTOR_BYTES) is not None
        return is_whole and sym.stride(rows.offset, axis.name) == 1

    is_packed = any(x.buffer.scope == "constant" for x in stage.loads if x.buffer != rows.buffer)
    axes = sorted(stage.reduced, key=fills_sectors) if is_packed else stage.reduced
    return stage.axis(s.fuse(*map(stage.loop, axes)).axis)


def copy_together(s: Schedule, copy: Stage) -> None:
    """Neighbouring threads copy neighbouring vectors, along the source's dense axis."""
    loops = list(copy.loops)
    if [any(runs_along(x, axis) for x in copy.loads) for axis in copy.axes[-2:]] == [True, False]:
        loops[-2:] = loops[-1], loops[-2]
    s.reorder(*loops)
    axis, ranges = copy.axis(loops[-1].axis), s.ranges_of(copy)
    width = VECTOR_BYTES // max(x.buffer.itemsize for x in (*copy.loads, copy.store))
    while width > 1 and not all(_is_vector(x, axis, width, ranges) for x in copy.loads):
        width //= 2
    if width > 1:
        loops[-1], element = s.split(loops[-1], width)
        s.vectorize(element)
    s.bind("threads", *loops[-2:])
