"""Rounds the operands of float32 products to bfloat16, if the target asks for it.

A tensor is rounded once, for all the products that read it. The cast goes as far up the graph as
changes no result, so that it becomes the epilogue of the kernel that computes the tensor.
"""

from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright.dialects import relax
from tilewright.dialects.attributes import within
from tilewright.dialects.relax import dtype_of, shape_of
from tilewright.passes.graph.byte_products import lengthened
from tilewright.passes.graph.fold_constants import FoldingBuilder
from tilewright.passes.graph.rewriting import erase_dead, functions, producer
from tilewright.target import DotProduct, Target, parse_target

# A sum of fewer terms takes no longer than storing its result, so rounding would only lose digits.
# Such a product may also be a table of positions times frequencies, which needs them all.
_LEAST_TERMS = 16

_Product = relax.MatmulOp | relax.ConvOp


def _is_dequantized(x: SSAValue) -> bool:
    """Whether a weight is unpacked from bytes, which a later pass does inside the product."""
    while view := producer(x, relax.ReshapeOp) or producer(x, relax.TransposeOp):
        x = view.inputs[0]
    call = producer(x, relax.CallTirOp)
    return call is not None and any(
        dtype_of(y) in ("int8", "uint8") and relax.array_of(y) is not None for y in call.operands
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


class _Rounder:
    def __init__(self, function: relax.FuncOp, dots: list[DotProduct]) -> None:
        self.dots, self.products = dots, list[_Product]()
        self.rounded: dict[SSAValue, SSAValue] = {}
        self.rounding: set[Operation] = set()
        """The operations that need only the rounded values of their operands."""
        for op in reversed(within(function)):
            if isinstance(op, _Product) and _gains(op):
                self.products.insert(0, op)
                self.rounding.add(op)
            elif _only_picks(op) and self.is_only_rounded(op.results[0]):
                self.rounding.add(op)

    def is_only_rounded(self, x: SSAValue) -> bool:
        return all(use.operation in self.rounding for use in x.uses)

    def narrow(self, x: SSAValue, user: Operation) -> SSAValue:
        if x not in self.rounded:
            op = x.owner
            if isinstance(op, Block):
                self.rounded[x] = _builder(InsertPoint.at_start(op), user).cast(x, "bfloat16")
            elif (
                isinstance(op, relax.TensorOp)
                and _only_picks(op)
                and all(map(self.is_only_rounded, op.inputs))
            ):
                inputs = [self.narrow(y, op) for y in op.inputs]
                b = _builder(InsertPoint.after(op), op)
                self.rounded[x] = b.emit(type(op), *inputs, **op.options)
            else:
                self.rounded[x] = _builder(InsertPoint.after(op), op).cast(x, "bfloat16")
        return self.rounded[x]

    def operands(self, b: relax.Builder, op: _Product) -> list[SSAValue] | None:
        x, w = op.inputs
        if not self.dots:
            is_weight = relax.array_of(w) is not None and dtype_of(w) == "float32"
            return [x, self.narrow(w, op)] if is_weight else None
        x, w, terms = self.narrow(x, op), self.narrow(w, op), self.dots[0].terms
        if isinstance(op, relax.MatmulOp):
            return [lengthened(b, x, -1, terms), lengthened(b, w, -2, terms)]
        if op.options["groups"] > 1:
            return [x, w]
        channels = -1 if op.layout.data == "channels_last" else 1
        return [lengthened(b, x, channels, terms), lengthened(b, w, 1, terms)]

    def rewrite(self, op: _Product) -> None:
        b = _builder(InsertPoint.before(op), op)
        if inputs := self.operands(b, op):
            result = b.emit(type(op), *inputs, **op.options | {"dtype": "float32"})
            op.result.replace_all_uses_with(result)
            erase_dead(op, Rewriter.erase_op)


@dataclass(frozen=True)
class RoundProducts(ModulePass):
    """With `-precision=bfloat16`, rounds the operands of products, or else only their weights."""

    name = "relax-round-products"
    target: str = "llvm -precision=bfloat16"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target: Target = parse_target(self.target)
        for function in functions(op) if target.bfloat16 else ():
            rounder = _Rounder(function, target.dot_products_of("bfloat16"))
            for product in rounder.products:
                rounder.rewrite(product)
