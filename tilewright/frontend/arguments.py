"""Checks of an operator's inputs and attributes that several families share."""

from collections.abc import Sequence

from tilewright import dtypes
from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import dtype_of, shape_of, tensor_of
from tilewright.dialects.symbolic import Dim
from tilewright.frontend.node import Node, Value


def dims_of_rank(n: Node, x: Value, rank: int, what: str) -> Sequence[Dim]:
    if len(shape := shape_of(x)) != rank:
        n.fail(f"{what} must have rank {rank}, but has the shape {sym.dims_text(shape)}")
    return shape


def float_dtype(n: Node, x: Value, what: str) -> str:
    if (dtype := dtype_of(x)) not in dtypes.FLOATS:
        n.fail(f"{what} must hold floats, not {dtype}")
    return dtype


def one_number(n: Node, x: Value, dtype: str, what: str) -> Value:
    """A tensor of one element, as a scalar of some type."""
    return n.cast(n.reshape(n.conform(x, [1] * len(shape_of(x)), what), ()), dtype)


def size_from(n: Node, x: Value, least: int, what: str) -> Dim:
    size = n.dim(x, what)
    n.check(sym.at_least(size, least), f"{what} must be at least {least}, not ", size)
    return n.size(size)


def extreme(n: Node, x: Value, combiner: str) -> Value:
    """The least or the greatest of all the elements, as an int64 vector of one."""
    flat = n.reshape(n.cast(x, "int64"), [tensor_of(x).size])
    return n.emit(relax.ReduceOp, flat, axes=[0], combiner=combiner)


def check_within(n: Node, x: Value, greatest: Dim, what: str) -> None:
    """Fail unless each element is from 0 to `greatest`. Kernels clamp, so this reports it."""
    ends = n.emit(relax.ConcatOp, extreme(n, x, "min"), extreme(n, x, "max"), axis=0)
    low, high = n.dims(ends)
    for value, fits in ((low, sym.at_least(low, 0)), (high, sym.at_least(greatest, high))):
        n.check(fits, f"{what} is ", value, ", but must be from 0 to ", greatest)


def doublings(n: Node, size: Dim) -> Dim:
    """How often 1 must be doubled to reach a size."""
    return n.named(sym.total(sym.at_least(size, (1 << bit) + 1) for bit in range(48)), "levels")
