"""Integers of 2 or 4 bits, which are packed in bytes from the lowest bits up."""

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

NARROW_TYPES: dict[int, tuple[int, str]] = {
    TensorProto.INT4: (4, "int8"),
    TensorProto.UINT4: (4, "uint8"),
    26: (2, "int8"),  # INT2 and UINT2, which have no names before onnx 1.20.
    25: (2, "uint8"),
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
        value = field(packed, i[:-1], i[-1], bits)
        return value - (value & 1 << bits - 1) * 2 if dtype == "int8" else value

    return n.compute((*shape_of(packed)[:-1], length), dtype, element, packed)


class NarrowTensor(NonTensor):
    """An initializer of one of `NARROW_TYPES`."""

    def __init__(self, tensor: TensorProto, packed: Value) -> None:
        self.packed, self.shape = packed, tuple(tensor.dims)
        self.bits, self.dtype = NARROW_TYPES[tensor.data_type]
        kind = f"{self.dtype.removesuffix('8').upper()}{self.bits}"
        self.what = f"{tensor.name!r} of type {kind}, which can only be dequantized"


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


def widened(n: Node, x: Value) -> Value:
    """A narrow tensor with a byte for each element, and any other tensor as it is."""
    if not isinstance(x, NarrowTensor):
        return x
    return n.reshape(unpacked(n, x.packed, math.prod(x.shape), x.bits, x.dtype), x.shape)
