"""Loops over the rows of a tensor, for kernels that walk along one axis in order."""

from collections.abc import Generator
from contextlib import contextmanager

from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import shape_of
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, KernelBuilder
from tilewright.frontend.building.axes import around_axes
from tilewright.frontend.building.node import Node, Value

# With fewer elements, handing rows to threads costs more than it saves.
_PARALLEL_ELEMENTS = 1 << 13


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
