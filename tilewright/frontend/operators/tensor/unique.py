"""Unique, by a stable merge sort of the positions of the slices."""

from collections.abc import Sequence
from functools import partial

from tilewright.dialects import relax
from tilewright.dialects.relax import Tensor, shape_of, tensor_of
from tilewright.dialects.relax.ordered import sorts_after
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, expr
from tilewright.frontend.building.arguments import doublings
from tilewright.frontend.building.node import Node, Value, operator
from tilewright.frontend.building.rows import as_rows


def _compare(k: KernelBuilder, x: Buffer, a: Expr, b: Expr) -> Expr:
    """-1, 0 or 1, by the first elements in which two slices differ. NaN is the largest value."""

    def exceeds(p: Expr, q: Expr) -> Expr:
        return expr.cast(sorts_after(p, q), "int32")

    sign = k.alloc("sign", "int32", ())
    k.store(sign, (), expr.index(0))
    with k.loops(x.shape[::2]) as (outer, inner), k.when(expr.apply("eq", sign[()], 0)):
        p, q = x[outer, a, inner], x[outer, b, inner]
        k.store(sign, (), exceeds(p, q) - exceeds(q, p))
    return sign[()]


def _merge_runs(k: KernelBuilder, x: Buffer, orders: Buffer, level: Dim) -> None:
    """From sorted runs of 2^level positions in one row of `orders` to longer ones in the other."""
    length, run = expr.index(x.shape[1]), expr.apply("shl", 1, expr.index(level))
    left, right, middle, end = (k.alloc(v, "int64", ()) for v in ("left", "right", "middle", "end"))
    k.store(end, (), expr.index(0))
    with k.loop("place", x.shape[1]) as place:
        with k.when(end[()] <= (here := expr.index(place))):
            k.store(left, (), here)
            k.store(middle, (), expr.apply("min", here + run, length))
            k.store(right, (), middle[()])
            k.store(end, (), expr.apply("min", here + run * 2, length))
        a, b = orders[level % 2, left[()]], orders[level % 2, right[()]]
        in_order, first = _compare(k, x, a, b) <= 0, k.alloc("first", "int64", ())
        k.store(first, (), (left[()] < middle[()]) & ((right[()] >= end[()]) | in_order))
        k.store(orders, (1 - level % 2, place), expr.select(first[()] > 0, a, b))
        k.store(left, (), left[()] + first[()])
        k.store(right, (), right[()] + 1 - first[()])


def _group(levels: Dim, k: KernelBuilder, order: Buffer, leaders: Buffer, x: Buffer) -> None:
    """The sorted order, and for each slice the position of the first that equals it."""
    orders, leader = k.alloc("orders", "int64", (2, x.shape[1])), k.alloc("leader", "int64", ())
    with k.loop("place", x.shape[1]) as place:
        k.store(orders, (0, place), expr.index(place))
    with k.loop("level", levels) as level:
        _merge_runs(k, x, orders, level)
    with k.loop("place", x.shape[1]) as place:
        current = orders[levels % 2, place]
        with k.when(expr.test([-place])):
            k.store(leader, (), current)
        with k.when(expr.apply("ne", _compare(k, x, leader[()], current), 0)):
            k.store(leader, (), current)
        k.store(order, [place], current)
        k.store(leaders, [current], leader[()])


def _number(
    k: KernelBuilder,
    firsts: Buffer,
    inverse: Buffer,
    counts: Buffer,
    order: Buffer,
    leaders: Buffer,
) -> None:
    """Number the groups of equal slices. `order` must list a group's leader before its others."""
    found = k.alloc("found", "int64", ())
    k.store(found, (), expr.index(0))
    with k.loop("place", order.shape[0]) as place:
        current = order[place]
        with k.when(expr.apply("eq", leaders[current], current)):
            k.store(firsts, [found[()]], current)
            k.store(counts, [found[()]], expr.index(0))
            k.store(inverse, [current], found[()])
            k.store(found, (), found[()] + 1)
        group = inverse[leaders[current]]
        k.store(counts, [group], counts[group] + 1)
        k.store(inverse, [current], group)


def _position(i: Sequence[Dim]) -> Expr:
    return expr.index(i[0])


@operator("Unique")
def unique(n: Node, x: Value) -> Sequence[Value]:
    x = n.reshape(x, [tensor_of(x).size]) if n.attr("axis", None) is None else x
    axis = n.axis(n.attr("axis", 0), len(shape_of(x)))
    each = Tensor((length := shape_of(x)[axis],), "int64")
    order, leaders = n.kernel(
        [each, each], partial(_group, doublings(n, length)), as_rows(n, x, axis)
    )
    positions = n.compute([length], "int64", _position)
    leads = n.cast(n.apply("eq", leaders, positions), "int64")
    (count,) = n.read(n.emit(relax.ReduceOp, leads, axes=[0], combiner="add"), "count")
    group, order = Tensor((count,), "int64"), order if n.attr("sorted", 1) else positions
    firsts, inverse, counts = n.kernel([group, each, group], _number, order, leaders)
    return n.emit(relax.TakeOp, x, firsts, axis=axis), firsts, inverse, counts
