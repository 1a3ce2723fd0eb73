"""Weights of 2, 4 or 8 bits, with a scale for each block of them."""

from collections.abc import Sequence

import numpy as np

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import dtype_of, shape_of, tensor_of
from tilewright.dialects.relax.tensor import replaced
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, Subscript, expr
from tilewright.frontend.building.arguments import biased
from tilewright.frontend.building.bit_fields import NarrowTensor, field, unpacked, widened
from tilewright.frontend.building.node import Node, Value, operator
from tilewright.frontend.operators.math.linear import matmul, matmul_with
from tilewright.frontend.operators.quantized.linear import by_blocks, dequantized

# What each of bitsandbytes' 16 codes stands for, in units of its block's greatest magnitude.
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)  # The other eight are their negatives.
_NF4 = (
    -1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
)  # fmt: skip


def _bits(n: Node) -> int:
    if (bits := n.attr("bits", 4)) not in (2, 4, 8):
        n.fail(f"bits must be 2, 4 or 8, not {bits}")
    return bits


def _table(n: Node, x: Value, rows: int, columns: Dim, what: str) -> Value:
    """Scales or zero points as a matrix. Older files store them as a vector."""
    fits = sym.equal(tensor_of(x).size, rows * columns)
    n.check(fits, f"{what} has the shape ", shape_of(x), f", but needs [{rows}, {columns}]")
    return n.reshape(x, (rows, columns))


def _weight(
    n: Node, packed: Value, scales: Value, zeros: Value | None, groups: Value | None
) -> Value:
    """The dequantized weight, as one kernel that is fused into the product and never stored."""
    depth, width, block, bits = n.attr("K"), n.attr("N"), n.attr("block_size"), _bits(n)
    if block < 16 or block & block - 1 or min(depth, width) < 1:
        n.fail("K and N must be positive, and block_size a power of two from 16 on")
    if dtype_of(packed) != "uint8" or n.attr("weight_prepacked", 0):
        n.fail("the weight must be uint8, and not prepacked for a GPU")
    blocks = sym.ceildiv(depth, block)
    packed = _table(n, packed, width, blocks * block * bits // 8, "the weight")
    scales = _table(n, scales, width, blocks, "the tensor of scales")
    if zeros and dtype_of(zeros) == "uint8":
        zeros = _table(n, zeros, width, sym.ceildiv(blocks * bits, 8), "the tensor of zero points")
        zeros = unpacked(n, zeros, blocks, bits)
    elif zeros:
        zeros = _table(n, zeros, width, blocks, "the tensor of zero points")
    if groups:
        fits = sym.at_least(tensor_of(groups).size, depth)
        n.check(fits * int(len(shape_of(groups)) == 1), f"g_idx must be a vector of {depth} blocks")

    def element(i: Sequence[Dim], packed: Buffer, scales: Buffer, *others: Buffer) -> Expr:
        k, column = i
        group: Subscript = expr.cast(others[-1][k], "int64") if groups else k // block
        scale = scales[column, group]
        zero = expr.cast(others[0][column, group], scale.dtype) if zeros else 1 << bits - 1
        return (expr.cast(field(packed, [column], k, bits), scale.dtype) - zero) * scale

    given = filter(None, (zeros, groups))
    return n.compute((depth, width), dtype_of(scales), element, packed, scales, *given)


@operator("com.microsoft.MatMulNBits")
def matmul_n_bits(
    n: Node,
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
) -> Value:
    if tensor_of(packed).size == 0:  # It stands for a projection that is left out.
        shape = (*shape_of(a)[:-1], n.attr("N"))
        y = n.filled(shape, 0, dtype_of(a))
    else:
        in_bytes = int(n.attr("accuracy_level", 0) == 4)
        y = matmul_with(n, a, _weight(n, packed, scales, zeros, groups), optional_bytes=in_bytes)
    return biased(n, y, bias)


@operator("com.microsoft.MatMulBnb4")
def matmul_bnb4(n: Node, a: Value, packed: Value, scales: Value) -> Value:
    """The weight is [N, K]. Its blocks run on across rows, and a byte's high half comes first."""
    depth, width, block, kind = (n.attr(x) for x in ("K", "N", "block_size", "quant_type"))
    if block < 16 or block & block - 1 or min(depth, width) < 1:
        n.fail("K and N must be positive, and block_size a power of two from 16 on")
    if dtype_of(packed) != "uint8" or kind not in (0, 1):
        n.fail("the weight must be uint8, and quant_type 0 (FP4) or 1 (NF4)")
    packed = _table(n, packed, 1, sym.ceildiv(width * depth, 2), "the weight")
    scales = _table(n, scales, 1, sym.ceildiv(width * depth, block), "absmax")
    levels = n.constant(np.array(_NF4 if kind else [*_FP4, *(-x for x in _FP4)], np.float32))

    def element(i: Sequence[Dim], packed: Buffer, scales: Buffer, levels: Buffer) -> Expr:
        at = i[0] * depth + i[1]
        code = field(packed, [0], at // 2 * 2 + 1 - at % 2, 4)
        scale = scales[0, at // block]
        return expr.cast(levels[expr.cast(code, "int64")], scale.dtype) * scale

    weight = n.compute((width, depth), dtype_of(scales), element, packed, scales, levels)
    return matmul(n, a, n.transpose(weight, (1, 0) if n.attr("transB", 1) else (0, 1)))


@operator("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    n: Node, data: Value, indices: Value, scales: Value, zeros: Value | None = None
) -> Value:
    """Only the rows that are gathered are dequantized. An index out of range gives zeros."""
    bits, middle = (8, 0) if isinstance(data, NarrowTensor) else (_bits(n), 1 << _bits(n) - 1)
    data, zeros, block = widened(n, data), zeros and widened(n, zeros), n.attr("block_size", 128)
    *leading, last = shape_of(data)
    shape = (*leading, last * (8 // bits))
    along = n.axis(n.attr("gather_axis", 0), len(shape))
    axis = n.axis(n.attr("quantize_axis", 1), len(shape))
    if block < 1 or along == axis or (middle and (along or dtype_of(data) != "uint8")):
        n.fail(
            "it needs a positive block_size, blocks along an axis that is not gathered, and "
            "4-bit integers or bytes whose rows are gathered"
        )
    n.check(sym.at_least(shape[along], 1), "it cannot gather from an empty axis")
    blocked = replaced(shape, axis, sym.ceildiv(shape[axis], block))
    scales = n.conform(scales, blocked, "the tensor of scales")

    def rows(x: Value, length: Dim | None = None) -> Value:
        x = n.emit(relax.TakeOp, x, indices, axis=along)
        return unpacked(n, x, length, bits) if length and bits < 8 else x

    values = rows(data, shape[-1])
    place = axis + (len(shape_of(indices)) - 1) * (axis > along)
    if zeros:
        stored = (*blocked[:-1], sym.ceildiv(blocked[-1] * bits, 8))
        zeros = rows(n.conform(zeros, stored, "the tensor of zero points"), blocked[-1])
        zeros = by_blocks(n, zeros, shape_of(values), place, block)
    factors = by_blocks(n, rows(scales), shape_of(values), place, block)
    y = dequantized(n, values, factors, zeros or n.scalar(middle, dtype_of(values)))
    index = n.reshape(indices, (*shape_of(indices), *[1] * (len(shape) - along - 1)))
    count, index = n.number(shape[along], "int64"), n.cast(index, "int64")
    inside = n.apply(
        "and", n.apply("le", n.apply("neg", count), index), n.apply("lt", index, count)
    )
    return n.cast(n.apply("where", inside, y, 0), dtype_of(scales))
