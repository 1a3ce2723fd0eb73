"""Operators that pick elements by their values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Tensor, dtype_of, shape_of, tensor_of
from tilewright.dialects.relax.tensor import replaced
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, expr
from tilewright.frontend.building.formulas import is_extreme, sorts_after
from tilewright.frontend.building.node import HUGE, Node, Value, operator
from tilewright.frontend.building.rows import as_rows, each_row


def _list_true(k: KernelBuilder, out: Buffer, flags: Buffer) -> None:
    found = k.alloc("found", "int64", ())
    k.store(found, (), expr.index(0))
    with k.loops(flags.shape) as i, k.when(flags[i]):
        for axis, index in enumerate(i):
            k.store(out, (axis, found[()]), expr.index(index))
        k.store(found, (), found[()] + 1)


@operator("NonZero")
def nonzero(n: Node, x: Value) -> Value:
    flags, axes = n.cast(x, "bool"), range(len(shape_of(x)))
    if (known := n.session.value_of(flags)) is not None and known.dtype == bool and known.ndim:
        return n.constant(np.array(np.nonzero(known), np.int64))
    total = n.emit(relax.ReduceOp, n.cast(flags, "int64"), axes=list(axes), combiner="add")
    (count,) = n.read(total, "count")
    return n.kernel([Tensor((len(axes), count), "int64")], _list_true, flags)[0]


@operator("Compress")
def compress(n: Node, x: Value, condition: Value) -> Value:
    if len(shape_of(condition)) != 1:
        n.fail("the condition must be a vector")
    x = n.reshape(x, [tensor_of(x).size]) if n.attr("axis", None) is None else x
    axis = n.axis(n.attr("axis", 0), len(shape_of(x)))
    length = sym.minimum(shape_of(condition)[0], shape_of(x)[axis])
    kept = nonzero(n, n.slice(condition, 0, 0, length))
    return n.emit(relax.TakeOp, x, n.reshape(kept, shape_of(kept)[1:]), axis=axis)


def _position_of(n: Node, x: Value, axis: int, combiner: str, last: bool) -> Value:
    """ArgMax or ArgMin as two reductions, for the value and its index, since those vectorize."""
    shape = shape_of(x)
    extreme = n.emit(relax.ReduceOp, x, axes=[axis], combiner=combiner)

    def define(k: KernelBuilder, out: Buffer, x: Buffer, extreme: Buffer) -> None:
        def place(*i: Dim) -> Expr:
            found = is_extreme(x[replaced(i[:-1], axis, i[-1])], extreme[i[:-1]])
            return expr.select(found, expr.index(i[-1]), -1 if last else HUGE)

        k.block(out, place, over=[shape[axis]], combiner="max" if last else "min")

    return n.kernel([Tensor(shape_of(extreme), "int64")], define, x, extreme)[0]


@operator("ArgMax", "ArgMin")
def arg_extreme(n: Node, x: Value) -> Value:
    shape = shape_of(x)
    axis, combiner = n.axis(n.attr("axis", 0), len(shape)), n.proto.op_type[3:].lower()
    others = (*shape[:axis], *shape[axis + 1 :])
    needed = sym.minimum(sym.product(others), 1)
    n.check(sym.at_least(shape[axis], needed), f"axis {axis} of ", shape, " is empty")
    y = _position_of(n, x, axis, combiner, n.attr("select_last_index", 0))
    return y if n.attr("keepdims", 1) else n.reshape(y, others)


def hardmax_along(n: Node, x: Value, axis: int) -> Value:
    def element(i: Sequence[Dim], first: Buffer) -> Expr:
        return expr.apply("eq", first[replaced(i, axis, 0)], expr.index(i[axis]))

    return n.compute(shape_of(x), dtype_of(x), element, _position_of(n, x, axis, "max", False))


@dataclass
class _Heap:
    """The positions of a row's best elements so far, with the worst of them at the root."""

    k: KernelBuilder
    element: Callable[[Expr], Expr]
    largest: bool
    count: Dim
    levels: Dim

    def __post_init__(self) -> None:
        self.slots = self.k.alloc("heap", "int64", [self.count])
        self.item, self.hole, self.child = (
            self.k.alloc(name, "int64", ()) for name in ("item", "hole", "child")
        )

    def exceeds(self, a: Expr, b: Expr) -> Expr:
        """Whether the element at `a` is strictly better."""
        x, y = self.element(a), self.element(b)
        return sorts_after(x, y) if self.largest else sorts_after(y, x)

    def precedes(self, a: Expr, b: Expr) -> Expr:
        return expr.select(a < b, ~self.exceeds(b, a), self.exceeds(a, b))

    def sift(self, position: Expr, root: Dim, size: Dim) -> None:
        """Put a position in place of the one at `root`, and let it sink among `size` slots."""
        k, slots = self.k, self.slots
        item, hole, child = self.item[()], self.hole[()], self.child[()]
        k.store(self.item, (), position)
        k.store(self.hole, (), expr.index(root))
        # A loop cannot end early, so the turns after the position has settled change nothing.
        left, end = hole * 2 + 1, expr.index(size)
        with k.loop("level", self.levels), k.when(left < end):
            right_is_worse = (left + 1 < end) & self.precedes(slots[left], slots[left + 1])
            k.store(self.child, (), left + expr.cast(right_is_worse, "int64"))
            with k.when(self.precedes(item, slots[child])):
                k.store(slots, [hole], slots[child])
                k.store(self.hole, (), child)
        k.store(slots, [hole], item)

    def keep_best_of(self, length: Dim) -> None:
        k, count, slots = self.k, self.count, self.slots
        with k.loop("slot", count) as slot:
            k.store(slots, [slot], expr.index(slot))
        with k.loop("parent", count // 2) as step:
            self.sift(slots[count // 2 - 1 - step], count // 2 - 1 - step, count)
        with k.loop("later", (length - count) * sym.minimum(count, 1)) as step:
            position = expr.index(count + step)
            with k.when(self.exceeds(position, slots[0])):
                self.sift(position, 0, count)


@operator("TopK")
def top_k(n: Node, x: Value, given: Value | None = None) -> list[Value]:
    shape = shape_of(x)
    axis = n.axis(n.attr("axis", -1), len(shape))
    count = n.dim(given, "k") if given else n.attr("k")
    fits = sym.at_least(count, 0) * sym.at_least(shape[axis], count)
    n.check(fits, "k is ", count, ", but must be from 0 to the axis' length, ", shape[axis])
    count, largest = n.size(count), bool(n.attr("largest", 1))
    levels = n.named(sym.total(sym.at_least(count, 2 << bit) for bit in range(40)), "levels")

    def define(k: KernelBuilder, values: Buffer, places: Buffer, x: Buffer) -> None:
        with each_row(k, x) as (outer, inner):
            heap = _Heap(k, lambda at: x[outer, at, inner], largest, count, levels)
            heap.keep_best_of(shape[axis])
            with k.loop("taken", count) as taken:
                last, worst = count - 1 - taken, heap.slots[0]
                k.store(places, (outer, last, inner), worst)
                k.store(values, (outer, last, inner), heap.element(worst))
                heap.sift(heap.slots[last], 0, last)

    rows = as_rows(n, x, axis)
    outputs = [Tensor(replaced(shape_of(rows), 1, count), t) for t in (dtype_of(x), "int64")]
    return [n.reshape(y, replaced(shape, axis, count)) for y in n.kernel(outputs, define, rows)]
