"""Running sums and products."""

from tilewright.dialects import relax
from tilewright.dialects.relax import shape_of
from tilewright.frontend.building.axes import checked_axes
from tilewright.frontend.building.node import Node, Value, operator
from tilewright.frontend.building.rows import as_rows


@operator("CumSum", "CumProd")
def cumulative(n: Node, x: Value, axis: Value) -> Value:
    rows = as_rows(n, x, *checked_axes(n, [n.dim(axis, "the axis")], len(shape_of(x))))
    combiner = "add" if n.proto.op_type == "CumSum" else "mul"
    flags = {name: int(n.attr(name, 0) != 0) for name in ("exclusive", "reverse")}
    return n.reshape(n.emit(relax.ScanOp, rows, combiner=combiner, **flags), shape_of(x))
