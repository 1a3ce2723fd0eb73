"""Where weights are arguments, moves their packing to a function that is called only once."""

from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright.dialects import relax
from tilewright.dialects.attributes import within
from tilewright.dialects.relax.structure import mentioned_symbols
from tilewright.errors import Error
from tilewright.passes.graph.rewriting import functions
from tilewright.runtime.program.program import PACKED


def _weights(function: relax.FuncOp) -> tuple[SSAValue, ...]:
    arguments = function.body.block.args
    return arguments[len(arguments) - function.options["weights"] :]


def unchanging_values(function: relax.FuncOp, kernels: relax.KernelTable) -> dict[SSAValue, bool]:
    """The values that are the same in every run, and whether each comes from a weight argument."""
    values = dict.fromkeys(_weights(function), True)
    for op in within(function):
        if isinstance(op, relax.ConstantOp | relax.CallTirOp | relax.ViewOp):
            if not all(x in values for x in op.operands) or mentioned_symbols(op):
                continue
            if not (isinstance(op, relax.CallTirOp) and kernels.kernel_of(op).symbols):
                values |= dict.fromkeys(op.results, any(values[x] for x in op.operands))
    return values


def _lift(function: relax.FuncOp, kernels: relax.KernelTable) -> list[relax.FuncOp]:
    packed, name = function.clone(), function.sym_name.data
    body, weights, values = packed.body.block, _weights(packed), unchanging_values(packed, kernels)
    steps = [op for op in packed.walk() if op.results and op.results[0] in values]
    lifted = set(steps)
    results = [
        x for x, own in values.items() if own and any(use.operation not in lifted for use in x.uses)
    ]
    # The runtime tells `main_packed` from `main` by the number of arguments, so those must differ.
    if len(results) == len(weights):
        marker = relax.ConstantOp.of(np.zeros(0, np.uint8))
        Rewriter.insert_op(marker, InsertPoint.at_start(body))
        steps, results = [*steps, marker], [*results, marker.result]
    names = tuple(f"packed.{n}" for n in range(len(results)))

    block = Block(arg_types=[weight.type for weight in weights])
    copies: dict[SSAValue, SSAValue] = dict(zip(weights, block.args, strict=True))
    block.add_ops([op.clone(copies) for op in steps])
    block.add_op(relax.ReturnOp.make([copies[x] for x in results]))
    inputs = len(body.args) - len(weights)
    transform = relax.FuncOp.make(
        regions=[Region(block)],
        sym_name="transform_params" if name == "main" else f"{name}_transform_params",
        input_names=function.input_names.data[inputs:],
        output_names=names,
    )

    for value in results:
        value.replace_all_uses_with(body.insert_arg(value.type, len(body.args)))
    relax.erase_unused(packed)
    relax.erase_unused(transform)
    for weight in body.args[inputs : inputs + len(weights)]:
        body.erase_arg(weight)
    own_names = function.input_names.data
    options: dict[str, Any] = {
        "sym_name": name + PACKED,
        "weights": 0,
        "input_names": own_names and own_names[:inputs] + names,
    }
    return [
        transform,
        relax.FuncOp.make(regions=[packed.detach_region(0)], **packed.options | options),
    ]


class LiftTransformParams(ModulePass):
    """Adds `transform_params`, which packs weight arguments, and `main_packed` for its results."""

    name = "relax-lift-transform-params"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        taken = {function.sym_name.data for function in functions(op)}
        with relax.KernelTable(op) as kernels:
            for function in (x for x in functions(op) if _weights(x)):
                made = _lift(function, kernels)
                for name in (new.sym_name.data for new in made):
                    if name in taken:
                        raise Error(f"the name @{name} is needed for a generated function")
                Rewriter.insert_op(made, InsertPoint.after(function))
