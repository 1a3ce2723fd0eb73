"""Rounds the operands of float32 products to bfloat16, if the target asks for it.

A tensor is rounded once, for all the products that read it. The cast goes as far up the graph as
changes no result, so that it becomes the epilogue of the kernel that computes the tensor.
A skip connection reads the rounded tensor too, if its own sum is only needed rounded. The tensor is
then never stored in float32.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright import dtypes
from tilewright.dialects import relax
from tilewright.dialects.attributes import within
from tilewright.dialects.relax import dtype_of, shape_of
from tilewright.passes.graph.byte_products import lengthened
from tilewright.passes.graph.fold_constants import FoldingBuilder
from tilewright.passes.graph.rewriting import erase_dead, functions, producer
from tilewright.target import DotProduct, parse_target

# A sum of fewer terms takes no longer than storing its result, so rounding would only lose digits.
# Such a product may also be a table of positions times frequencies, which needs them all.
_LEAST_TERMS = 16

_Product = relax.MatmulOp | relax.ConvOp
_Operands = tuple[SSAValue, SSAValue]


def _is_dequantized(x: SSAValue) -> bool:
    """Whether a weight is unpacked from bytes, which a later pass does inside the product."""
    while view := producer(x, relax.ReshapeOp) or producer(x, relax.TransposeOp):
        x = view.inputs[0]
    call = producer(x, relax.CallTirOp)
    return call is not None and any(
        dtype_of(y) in dtypes.BYTES and relax.array_of(y) is not None for y in call.operands
    )


def _gains(op: Operation) -> bool:
    if not isinstance(op, _Product) or dtype_of(op.result) != "float32" or op.dtype.data:
        return False
    x, w = op.inputs
    if isinstance(op, relax.ConvOp):
        filters, channels, *window = shape_of(w)
        groups, terms = op.options["groups"], relax.Tensor((channels, *window), "").size
        # A group's filters are the lanes of a vector, and its channels come in pairs.
        suits = filters != groups and channels != 1 and (groups == 1 or channels % 2 == 0)
    else:
        terms, suits = shape_of(x)[-1], shape_of(w)[-1] != 1 and not op.optional_bytes.data
    return suits and isinstance(terms, int) and terms >= _LEAST_TERMS and not _is_dequantized(w)


def _only_picks(op: Operation) -> bool:
    """Whether rounding may as well come before `op`, which keeps each row's terms in order."""
    match op:
        case relax.TransposeOp():
            return op.perm.data[-1] == len(op.perm.data) - 1
        case relax.SliceOp():
            return tuple(op.steps.data[-1:]) == (1,)
        case relax.PoolOp():
            return op.combiner.data == "max"
        case _:
            return isinstance(op, relax.ReshapeOp | relax.ConcatOp)


def _builder(place: InsertPoint, op: Operation) -> FoldingBuilder:
    return FoldingBuilder(partial(Rewriter.insert_op, insertion_point=place), op.location)


class _Needs:
    """Which of a function's values are needed only after rounding."""

    def __init__(self, function: relax.FuncOp) -> None:
        self.products: list[_Product] = []
        self.rounding: set[Operation] = set()
        """The products, and the operations that only pick elements for them."""
        self.skips: set[Operation] = set()
        """The additions whose sums, perhaps after a ReLU, are needed only after rounding."""
        for op in reversed(within(function)):
            if isinstance(op, _Product) and _gains(op):
                self.products.insert(0, op)
                self.rounding.add(op)
            elif _only_picks(op) and self._is_only_rounded(op.results[0]):
                self.rounding.add(op)
            elif isinstance(op, relax.ELEMENTWISE["add"]):
                user = op.result.get_user_of_unique_use()
                last = user if isinstance(user, relax.ELEMENTWISE["relu"]) else op
                self.skips.update([op] * self._is_only_rounded(last.result))
        operands = {x for op in self.rounding for x in op.operands}
        self.only_rounded = set(filter(self._is_only_rounded, operands))

    def _is_only_rounded(self, x: SSAValue) -> bool:
        users = {use.operation for use in x.uses}
        return not users.isdisjoint(self.rounding) and users - self.rounding <= self.skips


class _Rounder:
    def __init__(self, needs: _Needs) -> None:
        self.needs, self.rounded = needs, dict[SSAValue, SSAValue]()

    def narrow(self, x: SSAValue, user: Operation) -> SSAValue:
        if x not in self.rounded:
            self.rounded[x] = self._narrowed(x, user)
            if x in self.needs.only_rounded and relax.array_of(x) is None:
                self._redirect_skips(x)
        return self.rounded[x]

    def _narrowed(self, x: SSAValue, user: Operation) -> SSAValue:
        if isinstance(op := x.owner, Block):
            return _builder(InsertPoint.at_start(op), user).cast(x, "bfloat16")
        b, only_rounded = _builder(InsertPoint.after(op), op), self.needs.only_rounded
        if isinstance(op, relax.TensorOp) and _only_picks(op) and {x, *op.inputs} <= only_rounded:
            return b.emit(type(op), *(self.narrow(y, op) for y in op.inputs), **op.options)
        return b.cast(x, "bfloat16")

    def _redirect_skips(self, x: SSAValue) -> None:
        for use in [use for use in x.uses if use.operation in self.needs.skips]:
            b = _builder(InsertPoint.before(use.operation), use.operation)
            use.operation.operands[use.index] = b.cast(self.rounded[x], dtype_of(x))


def _in_groups(b: relax.Builder, op: _Product, x: SSAValue, w: SSAValue, terms: int) -> _Operands:
    """The operands, with zeros up to a whole number of the instruction's terms."""
    if isinstance(op, relax.MatmulOp):
        return lengthened(b, x, -1, terms), lengthened(b, w, -2, terms)
    if op.options["groups"] > 1:
        return x, w
    channels = -1 if op.layout.data == "channels_last" else 1
    return lengthened(b, x, channels, terms), lengthened(b, w, 1, terms)


def _round_products(function: relax.FuncOp, dots: Sequence[DotProduct]) -> None:
    rounder = _Rounder(needs := _Needs(function))
    # Activations come first, while the products that make them are those that `needs` has seen.
    for op in needs.products if dots else ():
        for x in (x for x in op.inputs if relax.array_of(x) is None):
            rounder.narrow(x, op)
    for op in needs.products:
        b, (x, w) = _builder(InsertPoint.before(op), op), op.inputs
        if dots:
            x, w = _in_groups(b, op, rounder.narrow(x, op), rounder.narrow(w, op), dots[0].terms)
        elif relax.array_of(w) is not None and dtype_of(w) == "float32":
            w = rounder.narrow(w, op)
        elif relax.array_of(x) is not None and dtype_of(x) == dtype_of(w) == "float32":
            x = rounder.narrow(x, op)
        else:
            continue
        result = b.emit(type(op), x, w, **op.options | {"dtype": "float32"})
        op.result.replace_all_uses_with(result)
        if op.result in rounder.rounded:
            rounder.rounded[result] = rounder.rounded[op.result]
        erase_dead(op, Rewriter.erase_op)


@dataclass(frozen=True)
class RoundProducts(ModulePass):
    """With `-precision=bfloat16`, rounds the operands of products, or else only their weights."""

    name = "relax-round-products"
    target: str = "llvm -precision=bfloat16"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = parse_target(self.target)
        for function in functions(op) if target.bfloat16 else ():
            _round_products(function, target.dot_products_of("bfloat16"))
