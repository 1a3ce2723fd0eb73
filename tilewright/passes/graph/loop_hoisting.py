"""Moves work out of loops: what every turn repeats, and products that can be done for all at once.

That work then runs even if the loop does not, and before the checks in the loop's body. So only
operations that are safe without those checks are moved.
"""

from dataclasses import dataclass
from functools import partial, reduce

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright.dialects import relax, tir
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import shape_of, tensor_of
from tilewright.dialects.relax.folding import kernel_behind
from tilewright.dialects.relax.structure import (
    all_symbols,
    bound_symbols,
    mentioned_symbols,
    yielded,
)
from tilewright.dialects.symbolic import Dim
from tilewright.passes.graph.fold_constants import FoldingBuilder
from tilewright.passes.graph.loop_state import loops
from tilewright.passes.graph.rewriting import erase_dead, functions, producer

# A product of so many rows already runs at full speed. Doing all turns at once would only take the
# memory that its loop may be there to save.
_ENOUGH_ROWS = 64
# A cell has up to four gates, in up to two directions. A product that is wider still, compared with
# its row and with the loop's state, may be a search through a large table.
_MOST_GROWTH = 8
# Their shape rules alone prove that they stay within their operands.
_NEED_NO_CHECK = (
    *(relax.ElementwiseOp, relax.TransposeOp, relax.ConcatOp, relax.MatmulOp, relax.ReduceOp),
    *(relax.SoftmaxOp, relax.LogSoftmaxOp, relax.LayerNormOp, relax.RmsNormOp, relax.ConstantOp),
)


def _needs_no_check(op: Operation) -> bool:
    if isinstance(op, relax.ReshapeOp):
        return tensor_of(op.inputs[0]).size == tensor_of(op.result).size
    return isinstance(op, _NEED_NO_CHECK)


def _as_dim(x: SSAValue) -> Dim | None:
    """The symbolic integer that a tensor of one element holds."""
    while isinstance(op := x.owner, relax.ReshapeOp | relax.CastOp):
        if relax.dtype_of(x) not in ("int32", "int64"):
            return None
        x = op.inputs[0]
    source = producer(x, relax.ShapeTensorOp)
    return source.values.data[0] if source and len(source.values.data) == 1 else None


@dataclass(frozen=True)
class _Walk:
    """The rows along an axis that a loop may read, one in each turn."""

    start: Dim
    count: Dim
    backwards: bool


class _Hoisting:
    def __init__(
        self, function: relax.FuncOp, loop: relax.LoopOp, kernels: relax.KernelTable
    ) -> None:
        self.function, self.kernels = function, kernels
        self.loop, self.body = loop, loop.body.block
        self.varying = set(sym.variables(loop.index.data, *loop.rooms.data))
        """The dimensions that the loop binds."""
        for values in zip(self.body.args, loop.inputs, yielded(self.body)):
            for dims in zip(*map(shape_of, values), strict=True):
                self.varying |= sym.variables(dims[0]) if len(set(dims)) > 1 else set()
        self.checked = set[str]()
        """The dimensions in the body's checks so far."""
        self.invariant = set[Operation]()
        self.walks: dict[SSAValue, _Walk] = {}
        """The values that depend on the turn only through one row of some tensors."""
        self.stacks: dict[SSAValue, SSAValue] = {}
        """Such a value for all rows, along a new first axis."""
        self.counts: dict[Dim, Dim] = {}

    def run(self) -> None:
        for op in list(self.body.ops):
            if op.parent is self.body:
                self.visit(op)

    def visit(self, op: Operation) -> None:
        self.varying.update(bound_symbols(op))
        if isinstance(op, relax.CheckOp):
            self.checked |= sym.variables(op.condition.data)
        elif self.is_movable(op) and all(map(self.is_invariant, op.operands)):
            self.invariant.add(op)
            if self.pays_to_move(op):
                self.move(op.results[0])
        elif isinstance(op, relax.TensorOp) and (walk := self.walk_of(op)):
            self.walks[op.result] = walk
            if isinstance(op, relax.MatmulOp):
                self.multiply_all_rows(op)
        elif isinstance(op, relax.MatmulOp):
            self.split_joined_product(op)

    def before(self, op: Operation, origin: Operation) -> relax.Builder:
        insert = partial(Rewriter.insert_op, insertion_point=InsertPoint.before(op))
        return FoldingBuilder(insert, origin.location)

    # What every turn repeats.

    def is_outside(self, x: SSAValue) -> bool:
        return (x.owner.parent if isinstance(x.owner, Operation) else x.owner) is not self.body

    def is_invariant(self, x: SSAValue) -> bool:
        return self.is_outside(x) or x.owner in self.invariant

    def is_movable(self, op: Operation) -> bool:
        """Whether an operation could run before the loop, if its operands were there."""
        if not isinstance(op, relax.TensorOp | relax.CallTirOp | relax.ConstantOp):
            return False
        symbols = mentioned_symbols(op).union(*(sym.variables(*shape_of(x)) for x in op.operands))
        if isinstance(op, relax.CallTirOp):
            symbols = symbols.union(self.kernels.kernel_of(op).symbols)
        is_safe = _needs_no_check(op) or (
            symbols.isdisjoint(self.checked) and all(tensor_of(x).size != 0 for x in op.operands)
        )
        return is_safe and bool(op.results) and symbols.isdisjoint(self.varying)

    def pays_to_move(self, op: Operation) -> bool:
        """A broadcast, or the unpacking of a weight, stays where its reader can fuse with it."""
        if (kernel := kernel_behind(op, self.kernels)) is None:
            return False
        if any(block.store.combiner for block in kernel.blocks):
            return True
        read, written = (
            sum(sym.estimate(tensor_of(x).nbytes) for x in side)
            for side in (op.operands, op.results)
        )
        ready = (self.is_outside(x) or producer(x, relax.ConstantOp) for x in op.operands)
        return written <= read and all(ready)

    def move(self, x: SSAValue) -> SSAValue:
        """Compute an invariant value, and all that it is made from, before the loop."""
        pending = [x]
        while pending:
            if self.is_outside(pending[-1]):
                pending.pop()
                continue
            op = pending[-1].owner
            assert isinstance(op, Operation)
            if inside := [y for y in op.operands if not self.is_outside(y)]:
                pending += inside
            else:
                op.detach()
                Rewriter.insert_op(op, InsertPoint.before(self.loop))
        return x

    # Products with one row of a sequence, such as a recurrent cell's input.

    def position_in(self, op: relax.TensorOp) -> tuple[int, Dim] | None:
        """The axis and the position of the row that an operation takes from its first operand."""
        if isinstance(op, relax.TakeOp):
            position = _as_dim(op.inputs[1])
            return None if position is None else (op.options["axis"], position)
        if not isinstance(op, relax.SliceOp) or set(op.steps.data) != {1}:
            return None
        parts = enumerate(zip(op.starts.data, op.shape.data, shape_of(op.inputs[0]), strict=True))
        cut = [(axis, start, n) for axis, (start, n, whole) in parts if start != 0 or n != whole]
        return cut[0][:2] if len(cut) == 1 and cut[0][2] == 1 else None

    def walk_along(self, length: Dim, position: Dim) -> _Walk | None:
        index, turns = self.loop.index.data, sym.maximum(self.loop.limit.data, 0)
        if sym.variables(first := position - index).isdisjoint(self.varying):
            count = sym.minimum(turns, sym.maximum(length - first, 0))
            return _Walk(first, count, False) if sym.nonnegative(first) else None
        if sym.variables(end := position + index + 1).isdisjoint(self.varying):
            fits = sym.nonnegative(length - end) and sym.nonnegative(end - turns)
            return _Walk(end - turns, turns, True) if fits else None
        return None

    def walk_of(self, op: relax.TensorOp) -> _Walk | None:
        if op.inputs and self.is_invariant(op.inputs[0]) and (found := self.position_in(op)):
            walk = self.walk_along(shape_of(op.inputs[0])[found[0]], found[1])
            return walk if walk and walk.count != 0 else None
        walks = {self.walks.get(x) for x in op.inputs if not self.is_invariant(x)}
        fits = len(walks) == 1 and None not in walks and self.may_stack(op)
        return walks.pop() if fits and self.is_movable(op) else None

    def may_stack(self, op: relax.TensorOp) -> bool:
        """Whether an operation can take all rows at once, in memory of the order of theirs."""
        if isinstance(op, relax.ElementwiseOp):
            sizes = (tensor_of(x).size for x in op.inputs if x in self.walks)
            return tensor_of(op.result).size in sizes
        if not isinstance(op, relax.MatmulOp) or not self.is_matrix(op.inputs[1]):
            return isinstance(op, relax.ReshapeOp)
        *rows, columns = shape_of(op.result)
        widths = (n for x in (op.inputs[0], *self.body.args) for n in shape_of(x)[-1:])
        is_narrow = any(sym.nonnegative(_MOST_GROWTH * n - columns) for n in widths)
        return is_narrow and sym.smallest(sym.product(rows)) < _ENOUGH_ROWS

    def is_matrix(self, x: SSAValue) -> bool:
        return self.is_invariant(x) and len(shape_of(x)) == 2

    def named(self, count: Dim) -> Dim:
        """A count as a plain dimension, since it may be made of numbers read from data."""
        if isinstance(count, int) or sym.name_of(count):
            return count
        if count not in self.counts:
            names = tir.Names(all_symbols(self.function))
            self.counts[count] = name = sym.var(names.fresh("rows"))
            let = relax.LetOp.make(symbols=[name], values=[count])
            self.before(self.loop, self.loop).add_op(let)
        return self.counts[count]

    def stacked(self, x: SSAValue) -> SSAValue:
        if x in self.stacks:
            return self.stacks[x]
        op = x.owner
        assert isinstance(op, relax.TensorOp)
        b, walk, rank = self.before(self.loop, op), self.walks[x], len(shape_of(x))
        count = self.named(walk.count)

        def operand(y: SSAValue) -> SSAValue:
            if y not in self.walks:
                return self.move(y)
            ones = (1,) * (rank - len(shape_of(y)))
            return b.reshape(self.stacked(y), (count, *ones, *shape_of(y)))

        if found := self.position_in(op):
            rows, axis = self.move(op.inputs[0]), found[0]
            if (walk.start, count) != (0, shape_of(rows)[axis]):
                rows = b.slice(rows, axis, walk.start, count)
            others = (n for n in range(len(shape_of(rows))) if n != axis)
            y = b.transpose(rows, (axis, *others))
        elif isinstance(op, relax.ReshapeOp):
            y = self.stacked(op.inputs[0])
        else:
            y = b.emit(type(op), *map(operand, op.inputs), **op.options)
        self.stacks[x] = b.reshape(y, (count, *shape_of(x)))
        return self.stacks[x]

    def multiply_all_rows(self, op: relax.MatmulOp) -> None:
        """One product of many rows reads the weights once, where the turns read them each time."""
        walk, stack, b = self.walks[op.result], self.stacked(op.result), self.before(op, op)
        index = self.loop.index.data
        position = shape_of(stack)[0] - 1 - index if walk.backwards else index
        row = b.reshape(b.slice(stack, 0, position, 1), shape_of(op.result))
        self.walks[row], self.stacks[row] = walk, stack
        op.result.replace_all_uses_with(row)
        erase_dead(op, Rewriter.erase_op)

    def split_joined_product(self, op: relax.MatmulOp) -> None:
        """`concat(x, h) @ w` is `x @ w[:n] + h @ w[n:]`, of which the first can leave the loop."""
        joined, weight = producer(op.inputs[0], relax.ConcatOp), op.inputs[1]
        if not joined or joined.axis.data != len(shape_of(joined.result)) - 1:
            return
        if relax.dtype_of(op.result) not in ("float32", "float64") or op.optional_bytes.data:
            return
        is_constant = self.is_matrix(weight) and relax.array_of(weight) is not None
        if not is_constant or self.walks.keys().isdisjoint(joined.inputs):
            return
        added, start, products = list[Operation](), 0, list[SSAValue]()
        b = FoldingBuilder(added.append, op.location)
        for part in joined.inputs:
            rows = b.slice(weight, 0, start, shape_of(part)[-1])
            products.append(b.emit(relax.MatmulOp, part, rows, **op.options))
            start += shape_of(part)[-1]
        op.result.replace_all_uses_with(reduce(partial(b.apply, "add"), products))
        Rewriter.insert_op(added, InsertPoint.before(op))
        erase_dead(op, Rewriter.erase_op)
        for new in added:
            self.visit(new)


class HoistFromLoops(ModulePass):
    """Does before a loop what each turn repeats, and its products with the rows of a sequence."""

    name = "relax-hoist-from-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if found := [(function, loop) for function in functions(op) for loop in loops(function)]:
            with relax.KernelTable(op) as kernels:
                for function, loop in found:
                    _Hoisting(function, loop, kernels).run()
