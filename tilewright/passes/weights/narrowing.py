"""Stores float32 weights in 16 bits, where that loses nothing and reading them takes the time."""

from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import within
from tilewright.dialects.tir import Block, Kernel, expr
from tilewright.dtypes import Array
from tilewright.passes.cpu.costs import MEMORY_BYTES_PER_CYCLE, peak_cycles
from tilewright.passes.cpu.teams import SMALL_TEAM
from tilewright.passes.graph.rewriting import functions
from tilewright.passes.graph.row_counts import fewest_rows, takes_whole_sequences
from tilewright.passes.schedule.patterns import match_contraction
from tilewright.passes.schedule.stages import Stage
from tilewright.runtime.host.mapped_files import release_file_pages
from tilewright.target import Target, parse_target

# Smaller weights stay in cache, and gain nothing.
LEAST_BYTES = 64 << 10
_CHUNK = 1 << 16


def is_exact(array: Array, dtype: str) -> bool:
    """Whether no bit is lost. Most weights fail in their first chunk."""
    flags = ["external_loop", "buffered"]
    with np.errstate(all="ignore"):
        for chunk in np.nditer(array, flags, buffersize=_CHUNK, order="K"):  # pyright: ignore[reportArgumentType, reportCallIssue]
            values = np.asarray(chunk)
            bits = values.view(np.uint32)
            if dtype == "bfloat16":  # It is the upper half of a float32.
                lost = np.bitwise_or.reduce(bits) & 0xFFFF
            else:
                lost = (values.astype(dtype).astype(np.float32).view(np.uint32) != bits).any()
            if lost:
                return False
    return True


def narrowest(weight: SSAValue, target: Target) -> str | None:
    """A 16-bit type that holds a constant of floats exactly, and that the target widens quickly."""
    choices = ["bfloat16", "float16"] if target.converts_float16 else ["bfloat16"]
    if (array := relax.array_of(weight)) is None or relax.dtype_of(weight) != "float32":
        return next((x for x in choices if x == relax.dtype_of(weight)), None)
    dtype = next((x for x in choices if is_exact(array, x)), None)
    release_file_pages(array)
    return dtype


def _streamed_weight(kernel: Kernel, is_long: bool, target: Target) -> tuple[Block, int] | None:
    """A product that may have too few rows to hide reading its weights, and their position."""
    for block in (x for x in kernel.body if isinstance(x, Block)):
        c = match_contraction(Stage(block))
        if not c or c.element is not c.vector or c.vector.buffer not in kernel.params:
            continue
        weights = c.vector.buffer
        # A convolution's batch may be 1, but its image is no one pixel.
        rows = fewest_rows([axis.extent for axis in c.rows], is_long or len(weights.shape) > 2)
        if weights.dtype != "float32" or sym.estimate(weights.size) * 4 < LEAST_BYTES:
            continue
        # For one weight. Reading is hidden well only by arithmetic that takes twice as long.
        arithmetic = peak_cycles(rows, target) / SMALL_TEAM
        if arithmetic < 2 * weights.itemsize / MEMORY_BYTES_PER_CYCLE:
            return block, kernel.params.index(weights)
    return None


def _narrowed(kernel: Kernel, block: Block, position: int, dtype: str) -> Kernel:
    """Round the weights inside the product. The schedule then packs the rounded values."""
    value = expr.replace_loads(
        block.store.value,
        lambda x: expr.widen(expr.cast(x, dtype)) if x.buffer == kernel.params[position] else x,
    )
    new = replace(block, store=replace(block.store, value=value))
    return replace(kernel, body=tuple(new if x is block else x for x in kernel.body))


@dataclass(frozen=True)
class NarrowWeights(ModulePass):
    """Has weights that are exact in bfloat16 or float16 packed so, and widened in registers."""

    name = "tir-narrow-weights"
    target: str = "llvm"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = parse_target(self.target)
        streamed, narrowed = cache(partial(_streamed_weight, target=target)), cache(_narrowed)
        with relax.KernelTable(op) as kernels:
            for function in functions(op):
                is_long = not target.is_zen and takes_whole_sequences(function)
                for call in [x for x in within(function) if isinstance(x, relax.CallTirOp)]:
                    (kernel,), binding = kernels.renumbered(call)
                    if not (found := streamed(kernel, is_long)) or found[1] >= len(call.inputs):
                        continue
                    if dtype := narrowest(call.inputs[found[1]], target):
                        kernels.redirect(call, narrowed(kernel, *found, dtype), binding)
