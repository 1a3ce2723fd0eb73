"""From graph operations to calls of kernels, and from kernels that only reshape to views."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from tilewright.dialects import relax
from tilewright.dialects.attributes import within
from tilewright.dialects.relax.kernels import SAME_NAMES, Binding, renumbered_definition
from tilewright.dialects.tir import Const, Expr, Kernel, Load, expr, stmt
from tilewright.passes.graph.merging import reshaped_parameter, with_parameters
from tilewright.passes.graph.rewriting import erase_dead, functions, producer


def _scalar(value: SSAValue, named: bool) -> Expr | None:
    """The one element of a tensor, if it is known without running anything."""
    if relax.tensor_of(value).size != 1:
        return None
    if reshape := producer(value, relax.ReshapeOp):
        return _scalar(reshape.inputs[0], named)
    if shape := producer(value, relax.ShapeTensorOp):
        return expr.index(shape.values.data[0])
    constant = producer(value, relax.ConstantOp)
    if (
        constant
        and (named or not constant.value.data.name)
        and (number := relax.scalar_of(value)) is not None
    ):
        return expr.const(number, relax.dtype_of(value))
    return None


@lru_cache(maxsize=1024)
def _with_scalars(kernel: Kernel, scalars: tuple[Expr | None, ...]) -> Kernel:
    known = {param: x for param, x in zip(kernel.params, scalars, strict=False) if x is not None}
    if not known:
        return kernel

    def element(load: Load) -> Expr:
        return (
            expr.select(expr.test(load.where), known[load.buffer], 0)
            if load.buffer in known
            else load
        )

    body = stmt.map_values(kernel.body, lambda value, _: expr.replace_loads(value, element))
    inputs = [param for param in kernel.params[: len(scalars)] if param not in known]
    return with_parameters(kernel.name, inputs, kernel.params[len(scalars) :], body)


def _kernel_for(
    op: relax.TensorOp | relax.CallTirOp, scalars: Sequence[Expr | None], kernels: relax.KernelTable
) -> tuple[Kernel, Binding]:
    # A scalar that is a dimension goes by the caller's name, so the kernel's must too.
    keeps_names = any(x is not None and not isinstance(x, Const) for x in scalars)
    if isinstance(op, relax.TensorOp):
        return (relax.definition_of(op), SAME_NAMES) if keeps_names else renumbered_definition(op)
    if keeps_names:
        return kernels.kernel_of(op), SAME_NAMES
    (kernel,), binding = kernels.renumbered(op)
    return kernel, binding


@dataclass(frozen=True)
class Legalize(ModulePass):
    """Replaces each operation by a call of its loop-level definition, with scalars written in."""

    name = "relax-legalize"
    scalar_weights: bool = True
    """Whether a named weight of one element is written in too, and so stops being a parameter."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            # In reverse, so that an operation's scalar operands are not yet kernels themselves.
            for old in [x for function in functions(op) for x in reversed(within(function))]:
                if old.parent is None or not isinstance(old, relax.TensorOp | relax.CallTirOp):
                    continue
                scalars = tuple(_scalar(x, self.scalar_weights) for x in old.operands)
                if isinstance(old, relax.CallTirOp) and not any(scalars):
                    continue
                kernel, binding = _kernel_for(old, scalars, kernels)
                operands = list(old.operands)
                kept = [x for x, scalar in zip(operands, scalars, strict=True) if scalar is None]
                call = kernels.call(_with_scalars(kernel, scalars), kept, binding)
                call.location = old.location
                if isinstance(old, relax.MatmulOp):
                    call.optional_bytes = old.optional_bytes
                Rewriter.replace_op(old, call)
                for x in set(operands) - set(kept):
                    erase_dead(x.owner, Rewriter.erase_op)  # pyright: ignore[reportArgumentType]


class FindViews(ModulePass):
    """Replaces a call by a view where the index map is the flat identity on a parameter."""

    name = "relax-find-views"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            for call in kernels.calls():
                (kernel,), _ = kernels.renumbered(call)
                position = reshaped_parameter(kernel)
                if position is not None and len(call.outputs) == 1 and position < len(call.inputs):
                    view = relax.ViewOp.make([call.inputs[position]], call.result_types)
                    view.location = call.location
                    Rewriter.replace_op(call, view)
