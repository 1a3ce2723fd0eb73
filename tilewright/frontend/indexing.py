"""Operators that read or write at indices which come from data."""

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Tensor, shape_of
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, KernelBuilder, expr
from tilewright.frontend.node import Node, Value, operator


def check_indices(n: Node, indices: Value, extent: Dim) -> None:
    """Fail unless each index is in [-extent, extent). Kernels clamp, so this is what reports it."""
    known = n.known(indices)
    if known is not None and not sym.variables(*known):
        numbers = list(map(sym.constant_term, known))
        if not numbers:
            return
        low, high = min(numbers), max(numbers)
    else:

        def extremes(k: KernelBuilder, out: Buffer, x: Buffer) -> None:
            for place, combiner in enumerate(("min", "max")):
                k.block(
                    out,
                    lambda *i: expr.cast(x[i], "int64"),
                    shape=(),
                    over=x.shape,
                    combiner=combiner,
                    at=lambda p=place: [p],
                )

        low, high = n.read(n.kernel([Tensor((2,), "int64")], extremes, indices)[0])
    n.check(
        sym.at_least(low, -extent), "index ", low, " is out of range for an axis of length ", extent
    )
    n.check(
        sym.at_least(extent - 1, high),
        "index ",
        high,
        " is out of range for an axis of length ",
        extent,
    )


@operator("Gather")
def gather(n: Node, x: Value, indices: Value) -> Value:
    axis = n.axis(n.attr("axis", 0), len(shape_of(x)))
    check_indices(n, indices, shape_of(x)[axis])
    return n.emit(relax.TakeOp, x, indices, axis=axis)
