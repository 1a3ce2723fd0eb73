"""Kernels that walk along one axis in order, and the running sums and products that do so."""

from collections.abc import Generator
from contextlib import contextmanager

from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import shape_of, tensor_of
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, expr
from tilewright.frontend.building.axes import around_axes, checked_axes
from tilewright.frontend.building.node import Node, Value, operator

# With fewer elements, handing rows to threads costs more than it saves.
_PARALLEL_ELEMENTS = 1 << 13
# Neighbouring rows advance together, which uses whole cache lines and vectors.
_ROWS_TOGETHER = 64


def as_rows(n: Node, x: Value, axis: Dim) -> Value:
    """`x` with three axes: all those before `axis`, that one, and all those after it."""
    return n.reshape(x, around_axes(n, shape_of(x), [axis]))


@contextmanager
def each_row(k: KernelBuilder, rows: Buffer, width: int = 1) -> Generator[tuple[Dim, Dim]]:
    """A loop over the first axis of what `as_rows` gives, and over the last in steps of `width`."""
    others = rows.shape[0], sym.ceildiv(rows.shape[2], width)
    shared = sym.product(others) != 1 and sym.estimate(rows.size) >= _PARALLEL_ELEMENTS
    with k.loop("row", sym.product(others), "parallel" if shared else "serial") as row:
        outer, inner = sym.unflatten(row, others)
        yield outer, inner * width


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
