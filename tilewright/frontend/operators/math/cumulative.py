"""Running sums and products."""

from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import shape_of, tensor_of
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, expr
from tilewright.frontend.building.axes import checked_axes
from tilewright.frontend.building.node import Node, Value, operator
from tilewright.frontend.building.rows import as_rows, each_row

# Neighbouring rows advance together, which uses whole cache lines and vectors.
_ROWS_TOGETHER = 64


@operator("CumSum", "CumProd")
def cumulative(n: Node, x: Value, axis: Value) -> Value:
    rows = as_rows(n, x, *checked_axes(n, [n.dim(axis, "the axis")], len(shape_of(x))))
    how, exclusive = "add" if n.proto.op_type == "CumSum" else "mul", n.attr("exclusive", 0)

    def define(k: KernelBuilder, out: Buffer, x: Buffer) -> None:
        width = int(min(max(sym.bounds(x.shape[2])[1], 1), _ROWS_TOGETHER))
        with each_row(k, x, width) as (outer, first):
            total = k.alloc("total", expr.total_dtype(x.dtype, x.shape[1]), [width])
            lanes = [sym.minimum(width, x.shape[2] - first, k.ranges) if width > 1 else 1]
            k.block(total, lambda *_: expr.identity(how, total.dtype), shape=lanes)
            with k.loop("step", x.shape[1]) as step:
                place = x.shape[1] - 1 - step if n.attr("reverse", 0) else step

                def at(lane: Dim) -> tuple[Dim, ...]:
                    return outer, place, first + lane

                def advanced(lane: Dim) -> Expr:
                    return expr.apply(how, total[lane], expr.cast(x[at(lane)], total.dtype))

                if exclusive:
                    k.block(out, lambda *i: total[i], shape=lanes, at=at)
                k.block(total, advanced, shape=lanes)
                if not exclusive:
                    k.block(out, lambda *i: total[i], shape=lanes, at=at)

    return n.reshape(n.kernel([tensor_of(rows)], define, rows)[0], shape_of(x))
