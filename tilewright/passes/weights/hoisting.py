"""Lets a schedule ask for any layout of a constant, and has the packing done at compile time."""

from dataclasses import replace
from functools import cache, lru_cache

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright.dialects import relax
from tilewright.dialects.tir import Alloc, Block, Kernel, stmt
from tilewright.passes.graph.lift_params import unchanging_values
from tilewright.passes.graph.merging import with_parameters
from tilewright.passes.graph.rewriting import functions


def _with_constants(kernel: Kernel, constant: tuple[bool, ...]) -> Kernel:
    marked = {
        p: replace(p, scope="constant")
        for p, flag in zip(kernel.params, constant, strict=False)
        if flag
    }
    return Kernel(
        kernel.name,
        tuple(marked.get(p, p) for p in kernel.params),
        stmt.rename(kernel.body, marked),
    )


class MarkConstants(ModulePass):
    """Tells each kernel which of its parameters are constant, so that it may ask for any layout."""

    name = "tir-mark-constants"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            unchanging = {x for f in functions(op) for x in unchanging_values(f, kernels)}
            marked = cache(_with_constants)
            for call in kernels.calls():
                if any(flags := tuple(x in unchanging for x in call.inputs)):
                    (kernel,), binding = kernels.renumbered(call)
                    kernels.redirect(call, marked(kernel, flags), binding)


@lru_cache(maxsize=1024)
def _split_packing(
    kernel: Kernel, inputs: int
) -> tuple[Kernel, list[int], Kernel, list[int]] | None:
    """A kernel for the first block that reads only constants and one for the rest, each with the
    positions of the inputs that it needs. The rest takes the block's result after those."""
    temporaries = {x.buffer for x in kernel.body if isinstance(x, Alloc)}
    for block in (x for x in kernel.body if isinstance(x, Block) and x.store.buffer in temporaries):
        packed, sources = block.store.buffer, {load.buffer for load in stmt.reads([block])}
        rest = [x for x in kernel.body if x is not block and x != Alloc(packed)]
        if (
            sources
            and all(x.scope == "constant" for x in sources)
            and packed not in stmt.writes(rest)
        ):
            read = {load.buffer for load in stmt.reads(rest)}
            mine, its = (
                [n for n in range(inputs) if kernel.params[n] in used] for used in (sources, read)
            )
            pack = with_parameters("pack", [kernel.params[n] for n in mine], [packed], [block])
            constant = replace(packed, scope="constant")
            params = (*(kernel.params[n] for n in its), constant, *kernel.params[inputs:])
            return (
                pack,
                mine,
                Kernel(kernel.name, params, stmt.rename(rest, {packed: constant})),
                its,
            )
    return None


def without_packing(kernel: Kernel, inputs: int) -> Kernel:
    """What `HoistConstants` leaves of a kernel."""
    while parts := _split_packing(kernel, inputs):
        kernel, inputs = parts[2], len(parts[3]) + 1
    return kernel


class HoistConstants(ModulePass):
    """Moves each block that reads only constants to a kernel of its own, for folding to run."""

    name = "tir-hoist-constants"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            for call in kernels.calls():
                (original,), binding = kernels.renumbered(call)
                kernel, operands = original, list(call.inputs)
                while parts := _split_packing(kernel, len(operands)):
                    pack, mine, kernel, its = parts
                    packing = kernels.call(pack, [operands[n] for n in mine], binding)
                    packing.location = call.location
                    Rewriter.insert_op(packing, InsertPoint.before(call))
                    operands = [*(operands[n] for n in its), *packing.outputs]
                if kernel is not original:
                    new = kernels.call(kernel, operands, binding)
                    new.location = call.location
                    Rewriter.replace_op(call, new)
