"""Rewriting and scheduling all the kernels of a module."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from tilewright.dialects import relax, tir
from tilewright.dialects.tir import Kernel
from tilewright.passes.schedule.choices import with_choices
from tilewright.passes.schedule.rules import Rule, apply_rule


def rewrite_kernels(
    module: ModuleOp, change: Callable[[Kernel], Kernel], *, with_blocks: bool = False
) -> None:
    """Replace the body of each kernel, or of each that still has blocks."""
    # A rewrite may add or drop a dimension, so calls must not list them by position.
    with relax.KernelTable(module) as kernels:
        for call in (call for call in kernels.calls() if call.dims.data):
            kernels.redirect(call, kernels.kernel_of(call))
    for func in [op for op in module.ops if isinstance(op, tir.FuncOp)]:
        kernel = tir.read_kernel(func)
        if (kernel.blocks or not with_blocks) and (changed := change(kernel)) != kernel:
            Rewriter.replace_op(func, tir.write_kernel(changed, as_tree=tir.keeps_trees(module)))


def schedule_kernels(module: ModuleOp, rule: Rule) -> None:
    """Apply a rule to every kernel that has blocks, under the tuning records that are in force."""

    def scheduled(kernel: Kernel) -> Kernel:
        return with_choices(kernel, partial(apply_rule, kernel, rule))

    rewrite_kernels(module, scheduled, with_blocks=True)


@dataclass(frozen=True)
class LowerBlocks(ModulePass):
    """Turns every block into plain serial loops."""

    name = "tir-lower-blocks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite_kernels(op, partial(apply_rule, rule=lambda _: ()), with_blocks=True)
