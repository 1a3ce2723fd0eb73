"""Rearrangements of a tensor that several families share."""

from tilewright.dialects import relax
from tilewright.dialects.relax import shape_of
from tilewright.dialects.relax.tensor import replaced
from tilewright.dialects.symbolic import Dim
from tilewright.frontend.building.node import Node, Value


def with_axis(n: Node, x: Value, axis: int) -> Value:
    return n.reshape(x, (*shape_of(x)[:axis], 1, *shape_of(x)[axis:]))


def item_at(n: Node, x: Value, position: Dim) -> Value:
    """`x[position]`."""
    return n.reshape(n.slice(x, 0, position, 1), shape_of(x)[1:])


def flipped(n: Node, x: Value) -> Value:
    """`x[::-1]`."""
    if (shape := shape_of(x))[0] == 0:
        return x
    starts, steps = replaced([0] * len(shape), 0, shape[0] - 1), replaced([1] * len(shape), 0, -1)
    return n.emit(relax.SliceOp, x, starts=starts, steps=steps, shape=shape)


def axis_moved(n: Node, x: Value, source: int, destination: int) -> Value:
    """As `numpy.moveaxis`, for axes that are counted from the front."""
    perm = list(range(len(shape_of(x))))
    perm.insert(destination, perm.pop(source))
    return n.transpose(x, perm)


def channels_last(n: Node, x: Value) -> Value:
    return axis_moved(n, x, 1, len(shape_of(x)) - 1)


def channels_first(n: Node, x: Value) -> Value:
    return axis_moved(n, x, len(shape_of(x)) - 1, 1)
