"""How far a correct result may lie from ONNX Runtime's.

Each value has an estimate of its absolute error. It is 0 where no rounding can have happened, and
there the results must be equal.
"""

from collections.abc import Sequence

import numpy as np

from tests.differential.graph import Value
from tilewright.dtypes import Array

# What one operator may add, as a share of the largest element that it reads or writes.
_ROUNDING = {"float64": 1e-6, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}

_SELECTING = {
    *("Abs", "Clip", "Compress", "Concat", "DepthToSpace", "Expand", "Flatten", "Gather"),
    *("GatherElements", "GatherND", "GlobalMaxPool", "Identity", "If", "Max", "MaxPool", "Min"),
    *("Neg", "OneHot", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "ScatterND", "Slice"),
    *("SpaceToDepth", "Split", "Squeeze", "Tile", "TopK", "Transpose", "Trilu", "Unsqueeze"),
    "Where",
}
_EXACT_ON_A_GRID = {"Add", "Sub", "Mul", "Sum", "ReduceSum", "CumSum", "DequantizeLinear"}
_PRODUCTS = {"Mul", "MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "PRelu"}


def largest(array: Array) -> float:
    """The greatest finite magnitude."""
    wide = np.abs(array.astype("float64"))
    return float(wide.max(initial=0, where=np.isfinite(wide)))


def _on_a_grid(array: Array) -> bool:
    """Whether it holds small multiples of 1/16, whose sums and products float32 does not round."""
    scaled = np.nan_to_num(array.astype("float64"), posinf=0, neginf=0) * 16
    return bool((scaled == np.round(scaled)).all()) and largest(array) < 128


def error_of(op: str, operands: Sequence[Value], feed: int, result: Array) -> float:
    if "float" not in result.dtype.name:
        return 0.0
    floats = [x for x in operands if x.is_float]
    arrays, inherited = [x.arrays[feed] for x in floats], [x.errors[feed] for x in floats]
    if op in _SELECTING:
        return max(inherited, default=0.0)
    if not any(inherited):
        is_wide = result.dtype.itemsize >= 4
        if op in _EXACT_ON_A_GRID and is_wide and all(map(_on_a_grid, [*arrays, result])):
            return 0.0
        if op == "Cast" and (operands[0].arrays[feed].astype("float64") == result).all():
            return 0.0
    read, written = max(map(largest, arrays), default=0.0), largest(result)
    gain = max(1.0, written / read if read else 1.0, read if op in _PRODUCTS else 1.0)
    return gain * max(inherited, default=0.0) + _ROUNDING[result.dtype.name] * max(read, written, 1)
