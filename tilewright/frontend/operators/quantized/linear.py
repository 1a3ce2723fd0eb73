"""Linear quantization, and products of quantized integers.

An integer product is an ordinary int32 product of operands that are `cast(x) - cast(zero_point)`,
which is the form that the schedules take for 8-bit instructions.
"""

from collections.abc import Sequence

from tilewright import dtypes
from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import dtype_of, shape_of, tensor_of
from tilewright.dialects.relax.tensor import replaced
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr
from tilewright.frontend.building.arguments import per_channel, single
from tilewright.frontend.building.bit_fields import float8_type, widened
from tilewright.frontend.building.node import Node, Value, operator
from tilewright.frontend.building.small_floats import FLOAT8_TYPES, to_float8
from tilewright.frontend.model.loading import dtype_name
from tilewright.frontend.operators.math.linear import matmul
from tilewright.frontend.operators.nn.windows import conv


def _typed_by(n: Node, attribute: str, default: str) -> str:
    code = n.attr(attribute, 0)
    return dtype_name(code, f"the {attribute} of {n.label}") if code else default


def _along(n: Node, values: Value, x: Value, axis: int, what: str) -> Value:
    """One value, or one for each index on an axis of `x`, shaped to broadcast against it."""
    if tensor_of(values).size == 1:
        return n.reshape(values, ())
    shape = shape_of(x)[n.axis(axis, len(shape_of(x))) :]
    if isinstance(tensor_of(values).size, sym.Sym):
        values = n.broadcastable(values, shape[:1], what)
    return n.reshape(n.conform(values, shape[:1], what), (shape[0], *[1] * (len(shape) - 1)))


def by_blocks(n: Node, values: Value, shape: Sequence[Dim], axis: int, block: int) -> Value:
    """Each block's value, at all the places in that block."""

    def element(i: Sequence[Dim], values: Buffer) -> Expr:
        return values[replaced(i, axis, i[axis] // block)]

    return n.compute(shape, dtype_of(values), element, values)


def _spread(n: Node, values: Value, x: Value, what: str) -> Value:
    """A scale or a zero point for the tensor, each slice or each block, to broadcast against it."""
    if (block := n.attr("block_size", 0)) < 0:
        n.fail(f"block_size must not be negative, but is {block}")
    if not block or tensor_of(values).size == 1:
        return _along(n, values, x, n.attr("axis", 1), what)
    shape = shape_of(x)
    axis = n.axis(n.attr("axis", 1), len(shape))
    values = n.conform(values, replaced(shape, axis, sym.ceildiv(shape[axis], block)), what)
    return by_blocks(n, values, shape, axis, block)


def _is_zero(n: Node, zero: Value) -> bool:
    array = n.session.value_of(zero)
    return array is not None and array.dtype != object and not array.any()


def centered(n: Node, x: Value, zero: Value | None, dtype: str = "int32") -> Value:
    """Quantized integers less their zero point, in a type that holds the difference."""
    if dtype_of(x) not in dtypes.INTEGERS or (zero and dtype_of(zero) != dtype_of(x)):
        found = " and ".join(dtype_of(y) for y in (x, zero) if y)
        n.fail(f"quantized values and their zero point must be integers of one type, not {found}")
    wide = n.cast(x, dtype)
    return wide if zero is None or _is_zero(n, zero) else n.apply("sub", wide, n.cast(zero, dtype))


def rounded(n: Node, steps: Value, zero: Value | None, dtype: str) -> Value:
    """The quantized integers that are nearest to so many steps from the zero point."""
    if dtype not in dtypes.INTEGERS or (zero and dtype_of(zero) != dtype):
        n.fail(f"the result and its zero point must be integers of one type, such as {dtype}")
    offset = zero if zero and not _is_zero(n, zero) else n.scalar(0, dtype)
    return n.apply("quantize", n.widen(steps), offset)


def dequantized(n: Node, x: Value, scale: Value, zero: Value | None) -> Value:
    """In float32, or in float64 for a scale of that type."""
    scale = n.widen(scale) if dtype_of(scale) in dtypes.FLOATS else n.cast(scale, "float32")
    return n.apply("mul", centered(n, x, zero, dtype_of(scale)), scale)


def _float8_zero(n: Node, zero: Value | None, code: int, x: Value) -> Value | None:
    """The zero point of 8-bit floats as float32, or None for the usual one of 0."""
    if zero and float8_type(zero) != code:
        n.fail("8-bit floats need a zero point of their own type")
    zero = zero and widened(n, zero)
    return None if zero is None or _is_zero(n, zero) else _spread(n, zero, x, "the zero point")


@operator("QuantizeLinear")
def quantize_linear(n: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    own = dtype_of(scale) if dtype_of(scale) in dtypes.FLOATS else "float64"
    precision = _typed_by(n, "precision", own)
    scale = _spread(n, n.cast(scale, precision), x, "the scale")
    steps = n.apply("div", n.cast(x, precision), scale)
    if (code := n.attr("output_dtype", 0) or float8_type(zero)) in FLOAT8_TYPES:
        offset = _float8_zero(n, zero, code, x)
        return to_float8(
            n, n.apply("add", n.cast(steps, "float32"), offset) if offset else steps, code
        )
    dtype = _typed_by(n, "output_dtype", dtype_of(zero) if zero else "uint8")
    return rounded(n, steps, zero and _spread(n, zero, x, "the zero point"), dtype)


@operator("DequantizeLinear")
def dequantize_linear(n: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    code, x = float8_type(x), widened(n, x)
    factors = _spread(n, scale, x, "the scale")
    if code:
        offset = _float8_zero(n, zero, code, x)
        y = n.apply("mul", n.apply("sub", x, offset) if offset else x, n.cast(factors, "float32"))
    else:
        y = dequantized(n, x, factors, zero and _spread(n, widened(n, zero), x, "the zero point"))
    return n.cast(y, _typed_by(n, "output_dtype", dtype_of(scale)))


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(n: Node, x: Value) -> list[Value]:
    return fitted_to_bytes(n, x, each_row=False)


def fitted_to_bytes(n: Node, x: Value, *, each_row: bool) -> list[Value]:
    """`x` as uint8, and the scale and zero point that span all of it, or each of its rows."""
    kept = shape_of(x)[:-1] if each_row else ()

    def extreme(how: str) -> Value:
        axes = list(range(len(kept), len(shape_of(x))))
        found = n.emit(relax.ReduceOp, x, axes=axes, combiner=how)
        return n.apply(how, n.reshape(found, (*kept, 1) if each_row else ()), 0)

    low, high = extreme("min"), extreme("max")
    scale = n.apply("div", n.apply("sub", high, low), 255)
    scale = n.apply("where", n.apply("eq", high, low), 1, scale)
    zero = rounded(n, n.apply("neg", n.apply("div", low, scale)), None, "uint8")
    return [rounded(n, n.apply("div", x, scale), zero, "uint8"), scale, zero]


def per_line(n: Node, values: Value, x: Value, axis: int, what: str) -> Value:
    """A value for a whole operand of a product, or for each row (axis -2) or column (axis -1)."""
    shape = shape_of(x)
    if len(shape) < 2:
        return single(n, values, what)
    if len(shape_of(values)) < 2 or tensor_of(values).size == 1:
        return _along(n, values, x, axis, what)
    return n.broadcastable(values, replaced(shape, len(shape) - 3 - axis, 1), what)


@operator("MatMulInteger")
def matmul_integer(
    n: Node, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    left = centered(n, a, a_zero and per_line(n, a_zero, a, -2, "the left zero point"))
    right = centered(n, b, b_zero and per_line(n, b_zero, b, -1, "the right zero point"))
    return matmul(n, left, right)


def product_scale(n: Node, a: Value, a_scale: Value, b: Value, b_scale: Value) -> Value:
    """What one unit of the integer product of `a` and `b` stands for."""
    left = per_line(n, n.widen(a_scale), a, -2, "the left scale")
    right = per_line(n, n.widen(b_scale), b, -1, "the right scale")
    scale = n.apply("mul", left, right)
    shape, dropped = shape_of(scale), 1 if len(shape_of(b)) == 1 else 2
    if min(len(shape_of(x)) for x in (a, b)) > 1 or len(shape) < dropped:
        return scale
    # The product has no axis for an operand that is a vector.
    return n.reshape(scale, shape[:-dropped] + shape[len(shape) - dropped + 1 :])


def requantized(n: Node, sums: Value, scale: Value, y_scale: Value, y_zero: Value) -> Value:
    factor = n.apply("div", scale, n.widen(single(n, y_scale, "the result's scale")))
    steps = n.apply("mul", n.cast(sums, dtype_of(factor)), factor)
    return rounded(n, steps, single(n, y_zero, "the result's zero point"), dtype_of(y_zero))


@operator("QLinearMatMul")
def qlinear_matmul(
    n: Node,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    sums = matmul_integer(n, a, b, a_zero, b_zero)
    return requantized(n, sums, product_scale(n, a, a_scale, b, b_scale), y_scale, y_zero)


@operator("ConvInteger")
def conv_integer(
    n: Node, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    x = centered(n, x, x_zero and single(n, x_zero, "the input's zero point"))
    w = centered(n, w, w_zero and _along(n, w_zero, w, 0, "the weight's zero point"))
    return conv(n, x, w)


@operator("QLinearConv")
def qlinear_conv(
    n: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
) -> Value:
    sums = conv_integer(n, x, w, x_zero, w_zero)
    if bias:
        sums = n.apply("add", sums, per_channel(n, bias, sums, "the bias"))
    w_scale = _along(n, w_scale, sums, 1, "the weight's scale")
    scale = n.apply("mul", single(n, x_scale, "the input's scale"), w_scale)
    return requantized(n, sums, n.widen(scale), y_scale, y_zero)
