"""Constant folding: evaluates an operation's loop-level definition on known operands."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from xdsl.ir import Operation

from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax.kernels import KernelTable, definition_of
from tilewright.dialects.relax.structure import CallTirOp
from tilewright.dialects.relax.tensor import TensorOp, tensor_of
from tilewright.dialects.tir import Kernel
from tilewright.dialects.tir.evaluate import NotConstant, as_view, evaluate, is_float_product
from tilewright.dtypes import Array
from tilewright.runtime.host.mapped_files import release_file_pages

# A folded result may take this many times its operands' bytes, plus the slack. A larger one, such
# as a big broadcast, is left for run time. Winograd's transform of bfloat16 takes just over 8.
_GROWTH, _SLACK_BYTES = 9, 4 << 20
# Above 1 GiB it may exceed its largest operand only by 1/16, which is enough for padding.
_LARGE_BYTES, _PADDING_SHARE = 1 << 30, 16
# A reduction over more points than this is left for run time, since NumPy would be slow.
_REDUCTION_POINTS = 1 << 25
_PRODUCTS = 128  # How many times faster NumPy is at matrix products than at other reductions.
SYMBOLIC_LIMIT = 64
"""The most elements of a tensor that is tracked as symbolic integers."""


def kernel_behind(op: Operation, kernels: KernelTable | None) -> Kernel | None:
    if isinstance(op, TensorOp):
        return definition_of(op)
    return kernels.kernel_of(op) if kernels and isinstance(op, CallTirOp) else None


def _largest_result(inputs: Sequence[Array]) -> int:
    grown = min(_GROWTH * sum(x.nbytes for x in inputs) + _SLACK_BYTES, _LARGE_BYTES)
    largest = max((x.nbytes for x in inputs), default=0)
    return max(grown, largest + largest // _PADDING_SHARE)


@lru_cache(maxsize=512)
def _effort(kernel: Kernel) -> tuple[float, float]:
    """The most points in any block, and the most in any reduction, weighted by NumPy's speed."""
    points = [(sym.bounds(sym.product(b.ranges.values()))[1], b) for b in kernel.blocks]
    sums = (n / (_PRODUCTS if is_float_product(b) else 1) for n, b in points if b.store.combiner)
    return max((n for n, _ in points), default=0), max(sums, default=0)


def fold(
    op: Operation,
    inputs: Sequence[Array],
    kernels: KernelTable | None,
    allocate: Callable[[tuple[int, ...], np.dtype[Any]], Array] = np.zeros,
) -> list[Array] | None:
    """An operation's results, or None. An array of objects holds symbolic integers."""
    size = sym.total(tensor_of(result).nbytes for result in op.results)
    if isinstance(size, sym.Sym) or size > _largest_result(inputs):
        return None
    if (kernel := kernel_behind(op, kernels)) is None:
        return None
    points, summed = _effort(kernel)
    if summed > max([_REDUCTION_POINTS, *(x.size for x in inputs)]):
        return None
    symbolic = kernel.symbols or any(x.dtype == object for x in inputs)
    if symbolic and points > SYMBOLIC_LIMIT:
        return None
    try:
        view = None if symbolic else as_view(kernel, inputs)
        return evaluate(kernel, inputs, allocate) if view is None else [view]
    except NotConstant:
        return None
    finally:
        release_file_pages(*inputs)
