"""A tensor as rows, for operations that walk along one axis in order."""

from tilewright.dialects.relax import shape_of
from tilewright.dialects.symbolic import Dim
from tilewright.frontend.building.axes import around_axes
from tilewright.frontend.building.node import Node, Value


def as_rows(n: Node, x: Value, axis: Dim) -> Value:
    """`x` with three axes: all those before `axis`, that one, and all those after it."""
    return n.reshape(x, around_axes(n, shape_of(x), [axis]))
