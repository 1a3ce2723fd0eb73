"""The CPU schedule of a product with few columns, such as a convolution to one or three channels.

A contraction's vectors lie along its columns, so most of their lanes would be idle. Here they lie
along the terms. A tile keeps a vector of partial sums for each of its rows and columns, and adds up
the lanes of each at the end.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Axis, Load, expr
from tilewright.passes.cpu.costs import worth_threads
from tilewright.passes.schedule.patterns import contiguous_terms, twin_axes
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.stages import Stage
from tilewright.target import Target

# What adding up a vector's lanes costs, in multiply-adds: up to four shuffles and four additions.
_HORIZONTAL_SUM = 8
# Eight independent sums hide the latency of two multiply-add units. More rows only add code.
_MOST_ROWS = 8


@dataclass(frozen=True)
class NarrowProduct:
    """`data[rows, terms] * weight[column, terms]`. With a single column, that axis is missing."""

    data: Load
    weight: Load
    rows: Sequence[Axis]
    column: Axis | None

    @property
    def columns(self) -> int:
        return sym.constant_term(self.column.extent) if self.column else 1


def match_narrow_product(stage: Stage, target: Target) -> NarrowProduct | None:
    """A float32 product with a weight, if vectors along its terms take fewer instructions."""
    loads = [x for x in stage.store.factors if isinstance(x, Load) and x.dtype == "float32"]
    if len(loads) != 2 or any(x.children or x.where for x in loads) or not stage.reduced:
        return None
    data, weight = sorted(loads, key=lambda x: x.buffer.scope == "constant")
    depth = sym.product(axis.extent for axis in stage.reduced)
    if weight.buffer.scope != "constant" or not isinstance(depth, int):
        return None
    in_data, in_weight = (sym.variables(*expr.dims_of(x)) for x in (data, weight))
    rows = [axis for axis in stage.spatial if axis.name not in in_weight]
    others = stage.spatial[len(rows) :]
    if not rows or len(others) > 1 or any(x in rows or x.name in in_data for x in others):
        return None
    if sym.stride(data.offset, stage.reduced[-1].name) != 1:
        return None
    lanes, column = target.lanes("float32"), next(iter(others), None)
    if column is None and sym.stride(data.offset, rows[-1].name) == 1:
        return None  # Vectors along the rows are full, and need no sum of their lanes.
    if column and not (isinstance(column.extent, int) and column.extent <= lanes // 2):
        return None
    run = sym.constant_term(sym.product(x.extent for x in contiguous_terms(stage, data)))
    product = NarrowProduct(data, weight, rows, column)
    each = depth // run * sym.ceildiv(run, lanes) + _HORIZONTAL_SUM
    return product if product.columns * each < depth else None


def schedule_narrow_product(s: Schedule, stage: Stage, out: Stage, target: Target) -> Stage:
    """Schedule the product and its epilogue `out`. Returns the stage that packs the weight."""
    product, lanes = match_narrow_product(stage, target), target.lanes("float32")
    assert product is not None
    # Each row takes a register for its data, besides its sums, and one more holds the weight.
    height = max(1, min(_MOST_ROWS, (target.registers - 1) // (product.columns + 1)))
    work = sym.product(axis.extent for axis in stage.axes)

    # A task is one tile or, if there is one column, the rows of one of the epilogue's vectors.
    twin = twin_axes(stage, out)
    out_rows = s.fuse(*(out.loop(twin[axis.name]) for axis in product.rows))
    if product.column:
        tasks, inner = s.split(out_rows, height)
        lane = out.loop(twin[product.column.name])
    else:
        tasks, inner, lane = s.split(out_rows, 1, lanes)
    s.reorder(tasks, inner, lane)
    s.vectorize(lane)
    if not s.ranges and worth_threads(work, lanes):
        s.parallel(tasks)

    terms = s.fuse(*map(stage.loop, contiguous_terms(stage, product.data)))
    weight = next(x for x in stage.loads if x.buffer == product.weight.buffer)
    lift = bool(s.ranges) or weight.buffer in s.read_elsewhere
    packed = s.cache_read(stage, weight, stage.axis(terms.axis), lanes, lift=lift)
    outer = [stage.loop(axis) for axis in stage.reduced[:-1]]
    steps, lane = s.split(terms, lanes)
    tiles, row = s.split(s.fuse(*map(stage.loop, product.rows)), height)
    inside = [stage.loop(product.column), row] if product.column else [row]
    s.reorder(tiles, *outer, steps, *inside, lane)
    s.unroll(*inside)
    s.vectorize(lane)
    s.peel(steps)
    s.peel(tiles, largest_tail=1)
    s.accumulate_in(tiles)
    s.compute_at(stage, tasks)
    return packed
