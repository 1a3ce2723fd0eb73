"""Sets to zero the weights that training has decayed to subnormal floats.

Intel's CPUs take over a hundred cycles for each multiplication with such a number.
"""

import numpy as np
from xdsl.ir import SSAValue

from tilewright.dialects import relax
from tilewright.dialects.relax import ELEMENTWISE, Builder
from tilewright.dtypes import Array
from tilewright.passes.graph.fold_constants import FoldingBuilder
from tilewright.passes.graph.rewriting import TablePass, TablePattern, commuted

_LEAST_NORMAL = np.finfo(np.float32).smallest_normal
# Beside a weight of this size, a subnormal one is under 2⁻¹⁰⁰ of it. A tensor that has none may
# really be meant for huge inputs, or for tiny results.
_ORDINARY = 2.0**-26
_CHUNK = 1 << 16  # Elements that are examined at once, in the cache.


def _has_subnormals(chunk: Array) -> bool:
    # Read as integers, the least positive and the least negative float are two quick minima.
    least = (np.array(chunk.view(kind).min()).view(np.float32) for kind in (np.uint32, np.int32))
    if all(abs(x) >= _LEAST_NORMAL for x in least):
        return False
    return bool(((chunk != 0) & (abs(chunk) < _LEAST_NORMAL)).any())


def _flushed(b: Builder, x: SSAValue) -> SSAValue | None:
    if relax.dtype_of(x) != "float32" or (array := relax.array_of(x)) is None:
        return None
    flat = array.ravel("K")
    if not any(_has_subnormals(flat[n : n + _CHUNK]) for n in range(0, flat.size, _CHUNK)):
        return None
    if not _ORDINARY <= abs(flat).max() < np.inf:
        return None
    return b.apply("where", b.apply("lt", b.apply("abs", x), float(_LEAST_NORMAL)), 0, x)


def _weight(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    weight = _flushed(b, op.inputs[1])
    return weight and b.emit(type(op), op.inputs[0], weight, **op.options)


def _bias(b: Builder, op: relax.TensorOp) -> SSAValue | None:
    for x, bias in commuted(op.result, "add"):
        if isinstance(x.owner, relax.ConvOp | relax.MatmulOp) and (flushed := _flushed(b, bias)):
            return b.apply("add", x, flushed)
    return None


class FlushSubnormals(TablePass):
    """Zeroes the subnormal weights and biases of a product whose others are of ordinary size."""

    name = "relax-flush-subnormals"
    pattern = TablePattern(
        [(relax.ConvOp, _weight), (relax.MatmulOp, _weight), (ELEMENTWISE["add"], _bias)],
        FoldingBuilder,
    )
