"""Operations that go along each row in order: running sums, and the best elements.

Their tensors have three axes, and the rows lie along the middle one.
"""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass

from xdsl.dialects.builtin import StringAttr
from xdsl.irdl import irdl_op_definition, prop_def

from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import DimAttr
from tilewright.dialects.relax.tensor import Tensor, TensorOp, replaced, require
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, expr

# With fewer elements, handing rows to threads costs more than it saves.
_PARALLEL_ELEMENTS = 1 << 13
# Neighbouring rows advance together, which uses whole cache lines and vectors.
_ROWS_TOGETHER = 64


def sorts_after(a: Expr, b: Expr) -> Expr:
    """As `a > b`, but NaN counts as larger than any number."""
    return ~(a <= b) & expr.apply("eq", b, b)


@contextmanager
def _each_row(k: KernelBuilder, rows: Buffer, width: int = 1) -> Generator[tuple[Dim, Dim]]:
    """A loop over the first axis, and over the last in steps of `width`."""
    others = rows.shape[0], sym.ceildiv(rows.shape[2], width)
    shared = sym.product(others) != 1 and sym.estimate(rows.size) >= _PARALLEL_ELEMENTS
    with k.loop("row", sym.product(others), "parallel" if shared else "serial") as row:
        outer, inner = sym.unflatten(row, others)
        yield outer, inner * width


@irdl_op_definition
class ScanOp(TensorOp):
    """Running sums or products. An `exclusive` one leaves out each element itself."""

    name = "relax.scan"
    combiner = prop_def(StringAttr)
    exclusive = prop_def(DimAttr, default_value=DimAttr(0))
    reverse = prop_def(DimAttr, default_value=DimAttr(0))

    @staticmethod
    def infer(x: Tensor, *, combiner: str, exclusive: int, reverse: int) -> Tensor:
        require(x.rank == 3, "the operand must have rank 3")
        require(combiner in ("add", "mul"), f"cannot scan with {combiner}")
        return x

    @staticmethod
    def define(
        k: KernelBuilder, out: Buffer, x: Buffer, *, combiner: str, exclusive: int, reverse: int
    ) -> None:
        width = int(min(max(sym.bounds(x.shape[2])[1], 1), _ROWS_TOGETHER))
        with _each_row(k, x, width) as (outer, first):
            total = k.alloc("total", expr.total_dtype(x.dtype, x.shape[1]), [width])
            lanes = [sym.minimum(width, x.shape[2] - first, k.ranges) if width > 1 else 1]
            k.block(total, lambda *_: expr.identity(combiner, total.dtype), shape=lanes)
            with k.loop("step", x.shape[1]) as step:
                place = x.shape[1] - 1 - step if reverse else step

                def at(lane: Dim) -> tuple[Dim, ...]:
                    return outer, place, first + lane

                def advanced(lane: Dim) -> Expr:
                    return expr.apply(combiner, total[lane], expr.cast(x[at(lane)], total.dtype))

                if exclusive:
                    k.block(out, lambda *i: total[i], shape=lanes, at=at)
                k.block(total, advanced, shape=lanes)
                if not exclusive:
                    k.block(out, lambda *i: total[i], shape=lanes, at=at)


@dataclass
class Ranking:
    """The order of a row's positions: by their elements, and of equal ones the earlier first."""

    element: Callable[[Expr], Expr]
    largest: bool

    def exceeds(self, a: Expr, b: Expr) -> Expr:
        """Whether the element at `a` is strictly better."""
        x, y = self.element(a), self.element(b)
        return sorts_after(x, y) if self.largest else sorts_after(y, x)

    def precedes(self, a: Expr, b: Expr) -> Expr:
        return expr.select(a < b, ~self.exceeds(b, a), self.exceeds(a, b))


@dataclass
class _Heap(Ranking):
    """The positions of a row's best elements so far, with the worst of them at the root."""

    k: KernelBuilder
    count: Dim
    levels: Dim

    def __post_init__(self) -> None:
        self.slots = self.k.alloc("heap", "int64", [self.count])
        self.item, self.hole, self.child = (
            self.k.alloc(name, "int64", ()) for name in ("item", "hole", "child")
        )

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


@irdl_op_definition
class TopKOp(TensorOp):
    """The positions of each row's `count` largest or smallest elements, the best first.

    `levels` is the logarithm of `count` to the base 2, rounded down.
    """

    name = "relax.top_k"
    count = prop_def(DimAttr)
    levels = prop_def(DimAttr)
    largest = prop_def(DimAttr, default_value=DimAttr(1))

    @staticmethod
    def infer(x: Tensor, *, count: Dim, levels: Dim, largest: int) -> Tensor:
        require(x.rank == 3, "the operand must have rank 3")
        return Tensor(replaced(x.shape, 1, count), "int64")

    @staticmethod
    def define(
        k: KernelBuilder, out: Buffer, x: Buffer, *, count: Dim, levels: Dim, largest: int
    ) -> None:
        with _each_row(k, x) as (outer, inner):
            heap = _Heap(lambda at: x[outer, at, inner], bool(largest), k, count, levels)
            heap.keep_best_of(x.shape[1])
            with k.loop("taken", count) as taken:
                last = count - 1 - taken
                k.store(out, (outer, last, inner), heap.slots[0])
                heap.sift(heap.slots[last], 0, last)
