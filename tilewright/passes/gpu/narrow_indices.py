"""Gives launches of open sizes a twin with 32-bit indices, for when the sizes allow them."""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import For, If, Stmt, Test, expr, stmt
from tilewright.dialects.tir.index_width import fits_32_bits
from tilewright.passes.schedule.kernels import rewrite_kernels


def _with_twins(body: Sequence[Stmt], facts: tuple[Dim, ...] = ()) -> tuple[Stmt, ...]:
    def one(x: Stmt) -> Stmt:
        if isinstance(x, If) and isinstance(x.condition, Test) and stmt.is_host_branch(x):
            then = _with_twins(x.then, (*facts, *x.condition.conditions))
            return If(x.condition, then, _with_twins(x.otherwise, facts))
        # Index arithmetic is not what makes a launch of one thread slow.
        if isinstance(x, For) and x.kind == "blocks" and x.lanes > 1:
            fits = expr.test([fits_32_bits(x, facts)])
            return If(fits, (x,), (replace(x),)) if isinstance(fits, Test) else x
        return x

    return tuple(map(one, body))


class NarrowIndices(ModulePass):
    """Has the host choose between two copies of a launch, of which one can use 32-bit indices."""

    name = "tir-narrow-indices"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite_kernels(op, lambda kernel: replace(kernel, body=_with_twins(kernel.body)))
