"""Rewriting and scheduling all the kernels of a module."""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeAlias, cast

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from tilewright.dialects import relax, tir
from tilewright.dialects.attributes import DimsAttr
from tilewright.dialects.relax.kernels import Binding, arguments
from tilewright.dialects.tir import Kernel
from tilewright.passes.schedule.choices import with_choices
from tilewright.passes.schedule.rules import Rule, apply_rule

Watcher: TypeAlias = Callable[[Kernel], None]
_WATCHER_FOR = ContextVar[Callable[[ModuleOp], Watcher] | None]("watcher_for", default=None)


@contextmanager
def watching_schedules(watcher_for: Callable[[ModuleOp], Watcher]) -> Generator[None]:
    """A pass that schedules a module then shows each result to `watcher_for(module)` at once."""
    token = _WATCHER_FOR.set(watcher_for)
    try:
        yield
    finally:
        _WATCHER_FOR.reset(token)


def rewrite_kernels(
    module: ModuleOp, change: Callable[[Kernel], Kernel], *, with_blocks: bool = False
) -> None:
    """Replace each kernel by `change(kernel)`. `with_blocks` skips those that have no blocks."""
    bindings: dict[relax.CallTirOp, Binding] = {}
    with relax.KernelTable(module) as kernels:
        for call in (call for call in kernels.calls() if call.dims.data):
            # Namesakes stay arguments. Any other `dims` are substituted into the kernel.
            (kernel,), binding = kernels.renumbered(call)
            if kernel != kernels.callee_of(call):
                kernels.redirect(call, kernel, binding)
            bindings[call] = dict(zip(kernels.callee_of(call).symbols, call.dims.data))
    results: dict[str, Kernel] = {}
    for func in [op for op in module.ops if isinstance(op, tir.FuncOp)]:
        results[func.sym_name.data] = kernel = tir.read_kernel(func)
        if (kernel.blocks or not with_blocks) and (changed := change(kernel)) != kernel:
            Rewriter.replace_op(func, tir.write_kernel(changed, as_tree=tir.keeps_trees(module)))
            results[func.sym_name.data] = changed
    # A call's `dims` go by position, and `change` may have added or dropped a dimension.
    for call, binding in bindings.items():
        call.dims = DimsAttr(arguments(results[call.callee.data], binding) if binding else ())


def schedule_kernels(module: ModuleOp, rule: Rule) -> None:
    """Apply a rule to every kernel that has blocks, under the tuning records that are in force."""
    watcher_for = _WATCHER_FOR.get()
    watcher = watcher_for and cache(partial(watcher_for, module))  # Often nothing has blocks.

    def scheduled(kernel: Kernel) -> Kernel:
        result = with_choices(kernel, partial(apply_rule, kernel, rule))
        if watcher:
            watcher()(result)
        return result

    rewrite_kernels(module, scheduled, with_blocks=True)


class LowerBlocks(ModulePass):
    """Turns every block into plain serial loops."""

    name = "tir-lower-blocks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite_kernels(op, partial(apply_rule, rule=lambda _: ()), with_blocks=True)


class HoistInvariants(ModulePass):
    """Runs xDSL's `licm` on `tir.for`, which the stock pass skips: it matches only `scf.for`."""

    name = "tir-licm"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        # This imports xDSL's `scf` and `arith`, which are slow to load.
        from xdsl.transforms.loop_invariant_code_motion import move_loop_invariant_code

        for loop in [x for x in op.walk(region_first=True) if isinstance(x, tir.ops.ForOp)]:
            move_loop_invariant_code(cast(Any, loop))
