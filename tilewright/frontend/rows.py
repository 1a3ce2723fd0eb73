"""Kernels that walk along one axis in order, and the running sums and products that do so."""

from collections.abc import Generator
from contextlib import contextmanager

from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import shape_of, tensor_of
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, KernelBuilder, expr
from tilewright.frontend.node import Node, Value, operator

# With fewer elements, handing rows to threads costs more than it saves.
_PARALLEL_ELEMENTS = 1 << 13


def as_rows(n: Node, x: Value, axis: int) -> Value:
    """`x` with three axes: all those before `axis`, that one, and all those after it."""
    shape = shape_of(x)
    return n.reshape(x, (sym.product(shape[:axis]), shape[axis], sym.product(shape[axis + 1 :])))


@contextmanager
def each_row(k: KernelBuilder, rows: Buffer) -> Generator[list[Dim]]:
    """A loop over the first and last axes of what `as_rows` gives."""
    others = rows.shape[::2]
    shared = sym.product(others) != 1 and sym.estimate(rows.size) >= _PARALLEL_ELEMENTS
    with k.loop("row", sym.product(others), "parallel" if shared else "serial") as row:
        yield sym.unflatten(row, others)


@operator("CumSum", "CumProd")
def cumulative(n: Node, x: Value, axis: Value) -> Value:
    (listed,) = n.static(axis, "the axis")
    rows = as_rows(n, x, n.axis(listed, len(shape_of(x))))
    how, exclusive = "add" if n.proto.op_type == "CumSum" else "mul", n.attr("exclusive", 0)

    def define(k: KernelBuilder, out: Buffer, x: Buffer) -> None:
        with each_row(k, x) as (outer, inner):
            total = k.alloc("total", expr.compute_dtype(x.dtype), ())
            k.store(total, (), expr.identity(how, total.dtype))
            with k.loop("step", x.shape[1]) as step:
                at = outer, x.shape[1] - 1 - step if n.attr("reverse", 0) else step, inner
                following = expr.apply(how, total[()], x[at])
                k.store(out, at, total[()] if exclusive else following)
                k.store(total, (), following)

    return n.reshape(n.kernel([tensor_of(rows)], define, rows)[0], shape_of(x))
