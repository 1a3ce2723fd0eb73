"""Types that are stored as bytes: 8-bit floats, and integers of 2 or 4 bits, the lowest first."""

import math
from collections.abc import Sequence

from onnx import TensorProto

from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import shape_of
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, expr
from tilewright.errors import Error
from tilewright.frontend.building.node import Node, Value
from tilewright.frontend.building.non_tensors import NonTensor
from tilewright.frontend.building.small_floats import FLOAT8_TYPES, Float8Tensor, decoded

NARROW_TYPES: dict[int, tuple[int, str]] = {
    TensorProto.INT4: (4, "int8"),
    TensorProto.UINT4: (4, "uint8"),
    26: (2, "int8"),  # INT2 and UINT2, which have no names before onnx 1.20.
    25: (2, "uint8"),
    **dict.fromkeys(FLOAT8_TYPES, (8, "uint8")),
}
"""The bits of each type, and the type of a byte that holds its values."""


def field(packed: Buffer, row: Sequence[Dim], position: Dim, bits: int) -> Expr:
    """One of the unsigned numbers that are packed along the last axis, as an int32."""
    count = 8 // bits
    byte = expr.cast(packed[(*row, position // count)], "int32")
    if count == 1:
        return byte
    shift = expr.cast(expr.index(position % count * bits), "int32")
    return expr.apply("shr", byte, shift) & (1 << bits) - 1


def unpacked(n: Node, packed: Value, length: Dim, bits: int, dtype: str = "uint8") -> Value:
    """The first `length` numbers along the last axis, each in a byte of its own."""

    def element(i: Sequence[Dim], packed: Buffer) -> Expr:
        value, sign = field(packed, i[:-1], i[-1], bits), 1 << bits - 1
        return expr.apply("xor", value, sign) - sign if dtype == "int8" else value

    return n.compute((*shape_of(packed)[:-1], length), dtype, element, packed)


class NarrowTensor(NonTensor):
    """An initializer of one of `NARROW_TYPES`."""

    def __init__(self, tensor: TensorProto, packed: Value) -> None:
        self.packed, self.shape, self.code = packed, tuple(tensor.dims), tensor.data_type
        self.bits, self.dtype = NARROW_TYPES[tensor.data_type]
        kind = f"{self.dtype.removesuffix('8').upper()}{self.bits}"
        kind = TensorProto.DataType.Name(self.code) if self.code in FLOAT8_TYPES else kind
        self.what = f"{tensor.name!r} of type {kind}, which can only be cast or dequantized"


def as_bytes(tensor: TensorProto) -> TensorProto:
    """The vector of bytes in which a tensor of a narrow type is stored."""
    if min(tensor.dims, default=0) < 0:
        raise Error(f"tensor {tensor.name!r} has a negative dimension")
    stored = TensorProto()
    stored.CopyFrom(tensor)
    stored.data_type = TensorProto.UINT8
    bits = math.prod(tensor.dims) * NARROW_TYPES[tensor.data_type][0]
    stored.dims[:] = [sym.constant_term(sym.ceildiv(bits, 8))]
    return stored


def float8_type(x: Value | None) -> int:
    """ONNX's number for the type of a tensor of 8-bit floats, and 0 for anything else."""
    return x.code if isinstance(x, NarrowTensor | Float8Tensor) and x.code in FLOAT8_TYPES else 0


def _aligned_rows(n: Node, x: NarrowTensor, rows: Sequence[int], length: int) -> Value:
    """The bytes, with each row of `length` numbers starting a byte so that it can be read alone."""
    count, last = 8 // x.bits, math.prod(x.shape) - 1
    shape = (*rows, sym.ceildiv(length, count))
    if length % count == 0 or not rows:
        return n.reshape(x.packed, shape)

    def byte(i: Sequence[Dim], packed: Buffer) -> Expr:
        first = sym.flatten(i[:-1], rows) * length + i[-1] * count
        # A row's last byte is filled up with the numbers that follow, which nothing reads.
        numbers = (field(packed, (), sym.minimum(first + k, last), x.bits) for k in range(count))
        return expr.total([expr.apply("shl", y, k * x.bits) for k, y in enumerate(numbers)])

    return n.compute(shape, "uint8", byte, x.packed)


def widened(n: Node, x: Value) -> Value:
    """Narrow integers with a byte for each, 8-bit floats as float32, and anything else as it is."""
    if not isinstance(x, NarrowTensor):
        return x.values if isinstance(x, Float8Tensor) else x
    if x.code in FLOAT8_TYPES:
        return decoded(n, n.reshape(x.packed, x.shape), x.code)
    # Without axes of 1, the weight of a 1 × 1 convolution has rows of channels.
    *rows, length = [dim for dim in x.shape if dim != 1] or [1]
    packed = _aligned_rows(n, x, rows, length)
    return n.reshape(unpacked(n, packed, length, x.bits, x.dtype), x.shape)
