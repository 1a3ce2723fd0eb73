"""Merges sibling products, such as those for an attention's query, key and value."""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter

from tilewright import dtypes
from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import located_at, nodes_of
from tilewright.dialects.relax import shape_of
from tilewright.dialects.symbolic import Dim
from tilewright.passes.graph.fold_constants import FoldingBuilder
from tilewright.passes.graph.rewriting import KindPattern, apply_pattern, commuted, replace_value


@dataclass(frozen=True)
class _Projection:
    last: relax.TensorOp
    weight: SSAValue
    bias: SSAValue | None

    @property
    def width(self) -> Dim:
        return shape_of(self.weight)[1]


def _projection(op: Operation) -> _Projection | None:
    """A product with a constant matrix and its bias, if the result is then split into heads.

    Any other product is better left alone, to take what follows it as its epilogue.
    """
    # With a `dtype` of their own, siblings may differ in their weights' types and in their bounds.
    if not isinstance(op, relax.MatmulOp) or op.dtype.data or op.bound.data:
        return None
    if relax.array_of(weight := op.inputs[1]) is None or len(shape_of(weight)) != 2:
        return None
    found = _Projection(op, weight, None)
    if isinstance(user := op.result.get_user_of_unique_use(), relax.TensorOp):
        for x, bias in commuted(user.result, "add"):
            if (
                x is op.result
                and shape_of(bias) == shape_of(weight)[1:]
                and relax.array_of(bias) is not None
            ):
                found = _Projection(user, weight, bias)
    users = [use.operation for use in found.last.result.uses]
    split = users and all(isinstance(user, relax.ReshapeOp) for user in users)
    return found if split and found.last.parent is op.parent else None


class _Merge(KindPattern):
    kinds = (relax.MatmulOp,)

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        # The walk is in program order, so this is the first of the siblings.
        if not _projection(op):
            return
        x = op.operands[0]
        users = [
            use.operation for use in x.uses if use.index == 0 and use.operation.parent is op.parent
        ]
        siblings = [found for user in reversed(users) if (found := _projection(user))]
        if len(siblings) < 2 or len({relax.dtype_of(x.weight) for x in siblings}) > 1:
            return
        b = FoldingBuilder(rewriter.insert, located_at(nodes_of(*users)))

        def here(constant: SSAValue | None, width: Dim = 0) -> SSAValue:
            """A later sibling's constant may be defined only after this place."""
            if constant is None:
                zeros = np.zeros(sym.constant_term(width), dtypes.to_numpy(relax.dtype_of(x)))
                return b.add_op(relax.ConstantOp.of(zeros, f"zeros.{width}")).result
            assert isinstance(constant.owner, relax.ConstantOp)
            return b.add_op(constant.owner.clone()).result

        y = b.emit(
            relax.MatmulOp, x, b.emit(relax.ConcatOp, *(here(p.weight) for p in siblings), axis=1)
        )
        if any(p.bias for p in siblings):
            y = b.apply(
                "add", y, b.emit(relax.ConcatOp, *(here(p.bias, p.width) for p in siblings), axis=0)
            )
        starts = [sym.total(p.width for p in siblings[:n]) for n in range(len(siblings))]
        parts = [
            b.slice(y, len(shape_of(y)) - 1, start, p.width)
            for start, p in zip(starts, siblings, strict=True)
        ]
        for sibling, part in zip(siblings, parts, strict=True):
            replace_value(sibling.last, part, rewriter)


class MergeProducts(ModulePass):
    """Makes one product of the query, key and value projections of the same tensor."""

    name = "relax-merge-products"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_pattern(op, _Merge())
