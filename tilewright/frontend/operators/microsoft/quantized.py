"""Operators on quantized tensors: integer products, and float operators between conversions."""

from collections.abc import Callable

from tilewright.dialects.relax import dtype_of, shape_of
from tilewright.frontend.building.arguments import dims_of_rank, per_column, required, single
from tilewright.frontend.building.delegation import posing_as
from tilewright.frontend.building.node import OPERATORS, Node, Value, operator
from tilewright.frontend.building.views import channels_first, channels_last, item_at
from tilewright.frontend.operators.math.elementwise import leaky_relu
from tilewright.frontend.operators.math.reductions import softmax
from tilewright.frontend.operators.nn.recurrent import layer
from tilewright.frontend.operators.nn.windows import average_pool, global_pool
from tilewright.frontend.operators.quantized import linear as quantized
from tilewright.frontend.operators.quantized.linear import (
    matmul_integer,
    product_scale,
    requantized,
)
from tilewright.frontend.operators.tensor.shapes import concat

OPERATORS["com.microsoft.QuantizeLinear"] = quantized.quantize_linear
OPERATORS["com.microsoft.DequantizeLinear"] = quantized.dequantize_linear


@operator("com.microsoft.MatMulIntegerToFloat")
def scaled_product(
    n: Node,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    scale = product_scale(n, a, a_scale, b, b_scale)
    y = n.apply("mul", n.cast(matmul_integer(n, a, b, a_zero, b_zero), dtype_of(scale)), scale)
    if bias:
        y = n.apply("add", y, n.widen(per_column(n, bias, y, "the bias")))
    return n.cast(y, dtype_of(b_scale))


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_product(
    n: Node,
    x: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    a, a_scale, a_zero = quantized.dynamic_quantize_linear(n, x)
    return scaled_product(n, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(
    n: Node,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    w_scale: Value | None = None,
    w_zero: Value | None = None,
    r_scale: Value | None = None,
    r_zero: Value | None = None,
) -> list[Value]:
    """The input is quantized as a whole, and each sample's hidden state anew in each step."""
    ways = 2 if n.attr("direction", "") == "bidirectional" else 1

    def each_way(value: Value | None, name: str) -> list[Value]:
        value = required(n, value, name)
        value = n.conform(value, (ways, *shape_of(value)[1:2]), name)
        return [item_at(n, value, way) for way in range(ways)]

    def as_in_lstm(weight: Value, name: str) -> Value:
        dims_of_rank(n, weight, 3, name)
        return n.transpose(weight, (0, 2, 1))

    scales = {"W": each_way(w_scale, "W_scale"), "R": each_way(r_scale, "R_scale")}
    zeros = {"W": each_way(w_zero, "W_zero_point"), "R": each_way(r_zero, "R_zero_point")}

    def product(n: Node, rows: Value, weight: Value, name: str, way: int) -> Value:
        a, scale, zero = quantized.fitted_to_bytes(n, rows, each_row=name == "R")
        return scaled_product(n, a, weight, scale, scales[name][way], zero, zeros[name][way])

    w, r = as_in_lstm(w, "W"), as_in_lstm(r, "R")
    return layer(posing_as(n, "LSTM"), x, w, r, bias, lengths, [h, c], peepholes, product)


@operator("com.microsoft.QGemm")
def quantized_gemm(
    n: Node,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
) -> Value:
    a = n.transpose(a, (1, 0) if n.attr("transA", 0) else (0, 1))
    b = n.transpose(b, (1, 0) if n.attr("transB", 0) else (0, 1))
    sums = matmul_integer(n, a, b, a_zero, b_zero)
    sums = n.apply("add", sums, n.broadcastable(c, shape_of(sums), "the bias")) if c else sums
    scale = product_scale(n, a, n.apply("mul", a_scale, n.attr("alpha", 1.0)), b, b_scale)
    if y_scale:
        return requantized(n, sums, scale, y_scale, required(n, y_zero, "y_zero_point"))
    return n.apply("mul", n.cast(sums, dtype_of(scale)), scale)


def as_floats(n: Node, x: Value | None, scale: Value | None, zero: Value | None) -> Value:
    scale = single(n, required(n, scale, "scale"), "a scale")
    zero = zero and single(n, zero, "a zero point")
    return quantized.dequantized(n, required(n, x, "operand"), scale, zero)


def _integers(n: Node, y: Value, scale: Value | None, zero: Value | None, like: Value) -> Value:
    steps = n.apply("div", y, single(n, required(n, scale, "scale"), "the result's scale"))
    zero = zero and single(n, zero, "the result's zero point")
    return quantized.rounded(n, steps, zero, dtype_of(zero or like))


@operator("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def binary(
    n: Node,
    a: Value,
    a_scale: Value,
    a_zero: Value | None = None,
    b: Value | None = None,
    b_scale: Value | None = None,
    b_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
) -> Value:
    name = n.proto.op_type.removeprefix("QLinear").lower()
    y = n.apply(name, as_floats(n, a, a_scale, a_zero), as_floats(n, b, b_scale, b_zero))
    return _integers(n, y, y_scale, y_zero, a)


def _pooled(pool: Callable[[Node, Value], Value], n: Node, x: Value) -> Value:
    if n.attr("channels_last", 0):
        return channels_last(n, pool(n, channels_first(n, x)))
    return pool(n, x)


def _softmax(n: Node, x: Value) -> Value:
    inner = posing_as(n, "Softmax", axis=n.attr("axis", -1))
    inner.opset = n.attr("opset")
    return softmax(inner, x)


_UNARY: dict[str, Callable[[Node, Value], Value]] = {
    "QLinearSigmoid": lambda n, x: n.apply("sigmoid", x),
    "QLinearLeakyRelu": leaky_relu,
    "QLinearSoftmax": _softmax,
    "QLinearAveragePool": lambda n, x: _pooled(average_pool, n, x),
    "QLinearGlobalAveragePool": lambda n, x: _pooled(global_pool, n, x),
}


@operator(*(f"com.microsoft.{name}" for name in _UNARY))
def unary(
    n: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
) -> Value:
    y = _UNARY[n.proto.op_type](n, as_floats(n, x, x_scale, x_zero))
    return _integers(n, y, y_scale, y_zero, x)


@operator("com.microsoft.QLinearConcat")
def quantized_concat(n: Node, y_scale: Value, y_zero: Value, *triples: Value) -> Value:
    if not triples or len(triples) % 3:
        n.fail("each tensor needs a scale and a zero point")
    each = (as_floats(n, *triples[k : k + 3]) for k in range(0, len(triples), 3))
    return concat(n, *(_integers(n, x, y_scale, y_zero, y_zero) for x in each))


@operator("com.microsoft.QLinearWhere")
def quantized_where(
    n: Node,
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    y = n.apply(
        "where", condition, as_floats(n, a, a_scale, a_zero), as_floats(n, b, b_scale, b_zero)
    )
    return _integers(n, y, y_scale, y_zero, a)
