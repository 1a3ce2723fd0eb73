"""Floats of 8 bits. Kernels have no such type, so they are computed as float32 and rounded."""

import math
from collections.abc import Sequence
from typing import Any, cast

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from tilewright.dialects import relax
from tilewright.dialects.relax import shape_of
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, expr
from tilewright.frontend.building.node import Node, Value
from tilewright.frontend.building.non_tensors import NonTensor

_UNSIGNED_ZERO = (TensorProto.FLOAT8E4M3FNUZ, TensorProto.FLOAT8E5M2FNUZ)
FLOAT8_TYPES: tuple[int, ...] = (TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2, *_UNSIGNED_ZERO)


class Float8Tensor(NonTensor):
    """A node's result of one of `FLOAT8_TYPES`. Its `values` are float32, already rounded."""

    def __init__(self, values: Value, code: int) -> None:
        self.values, self.code = values, code
        kind = helper.tensor_dtype_to_string(code).rpartition(".")[2]
        self.what = f"a tensor of type {kind}, which can only be cast or dequantized"


def decoded(n: Node, bits: Value, code: int) -> Value:
    """The float32 value of each byte."""
    table = np.arange(256, dtype=np.uint8).view(helper.tensor_dtype_to_np_dtype(code))
    return n.emit(relax.TakeOp, n.constant(table.astype(np.float32)), n.cast(bits, "int32"), axis=0)


def to_float8(n: Node, x: Value, code: int) -> Float8Tensor:
    """Round to the nearest value, and a tie to even. The node's `saturate` decides on overflow."""
    limits = cast(Any, ml_dtypes.finfo(helper.tensor_dtype_to_np_dtype(code)))
    greatest, saturates = float(limits.max), n.attr("saturate", 1)
    overflow = greatest if saturates else math.inf if code == TensorProto.FLOAT8E5M2 else math.nan

    def element(i: Sequence[Dim], x: Buffer) -> Expr:
        power = expr.bitcast(expr.bitcast(x[i], "int32") & 0x7F800000, "float32")
        step = expr.clamp(power, float(limits.smallest_normal), greatest * 2) * float(limits.eps)
        y = expr.apply("roundeven", x[i] / step) * step
        y = expr.select(y > greatest, overflow, expr.select(y < -greatest, -overflow, y))
        if code not in _UNSIGNED_ZERO:
            return y
        if n.opset < 24:  # Until then, these types did not saturate infinity.
            y = expr.select(expr.apply("abs", x[i]) < math.inf, y, math.nan)
        return expr.select(expr.apply("eq", y, 0), 0, y)

    return Float8Tensor(n.compute(shape_of(x), "float32", element, n.cast(x, "float32")), code)
