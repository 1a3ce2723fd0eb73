from itertools import product

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tests.frontend.graphs import Graph, f32, i64
from tests.models import assert_close, normal
from tilewright import dtypes

NAN, INF = float("nan"), float("inf")


def test_functions_of_one_float():
    x = normal(3, 11, scale=2)
    g = Graph(24, x=x, unit=np.tanh(x) * np.float32(0.9), large=np.abs(x) + 1)
    for op in ["Neg", "Abs", "Sign", "Floor", "Ceil", "Round", "Identity", "Relu", "Sigmoid"]:
        g(op, "x")
    for op in ["Exp", "Erf", "Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh", "Tanh", "Asinh"]:
        g(op, "x")
    for op in ["Softplus", "Softsign", "Mish", "HardSwish", "Selu", "Gelu"]:
        g(op, "x")
    for op in ["LeakyRelu", "Elu", "Celu", "ThresholdedRelu", "HardSigmoid", "Swish"]:
        g(op, "x", alpha=0.7)
    for op in ["Asin", "Acos", "Atanh"]:
        g(op, "unit")
    for op in ["Log", "Sqrt", "Acosh", "Reciprocal"]:
        g(op, "large")
    g("Gelu", "x", approximate="tanh")
    g("Dropout", "x", results=2)
    g.check()


def test_broadcasting():
    g = Graph(a=(2, 1, 9), b=(3, 1), c=())
    for op in ["Add", "Sub", "Mul", "Div", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]:
        g(op, "a", "b")
    for op in ["Max", "Min", "Sum", "Mean"]:
        g(op, "a", "b", "c")
    g("Pow", g("Abs", "a"), "b")
    g("Pow", "a", i64(3))
    g("PRelu", "a", normal(9))
    g("Where", g("Less", "a", "c"), "b", "a")
    g("Clip", "a", None, "c")
    g("Clip", "a", -0.5, 0.25)
    g.check()


def test_integers_and_bits():
    a = np.array([7, -7, 7, -7, 0, 100, -128, 6, 3], np.int32)
    b = np.array([2, 2, -2, -2, 5, 7, 3, 3, 3], np.int32)
    g = Graph(a=a, b=b, u=a.astype(np.uint8), by=np.arange(9, dtype=np.uint8) % 8)
    for op in ["Div", "Mod", "Equal", "Max", "BitwiseAnd", "BitwiseOr", "BitwiseXor"]:
        g(op, "a", "b")
    for op in ["Abs", "Neg", "Sign", "BitwiseNot"]:
        g(op, "a")
    for op in ["And", "Or", "Xor"]:
        g(op, g("Not", g("Less", "a", "b")), g("Cast", "a", to=TensorProto.BOOL))
    g("Mod", "a", "b", fmod=1)
    g("Pow", "a", np.array(2, np.int32))
    g("BitShift", "u", "by", direction="LEFT")
    g("BitShift", "u", "by", direction="RIGHT")
    g.check()


def test_float_remainder_is_exact():
    a, b = f32(5.5, -5.5, 1e30, 3, INF, 2, 1e-3), f32(2, 2, 7, 0, 1, INF, -3e-4)
    g = Graph(a=a, b=b)
    g("Mod", "a", "b", fmod=1)
    g("Mod", a, b, fmod=1)
    g.check(tolerance=0)


def test_casts_and_other_float_widths():
    g = Graph(x=normal(19, scale=40), odd=f32(NAN, INF, -INF, 0, 1))
    for code in ("FLOAT16", "DOUBLE", "INT32", "INT64", "BOOL"):
        g("CastLike", g("Cast", "x", to=getattr(TensorProto, code)), "x")
    g("Cast", g("Cast", "x", to=TensorProto.BFLOAT16), to=TensorProto.FLOAT)
    g("Exp", g("Cast", "x", to=TensorProto.DOUBLE))
    g("Relu", g("Cast", "x", to=TensorProto.FLOAT16))
    g("IsNaN", "odd")
    g("IsInf", "odd")
    g("IsInf", "odd", detect_negative=0)
    g.check()


def test_clip_with_attributes():
    g = Graph(9, x=(13,))
    g("Clip", "x", min=0.0, max=0.5)
    g.check()


def test_operators_newer_than_the_reference():
    x, b = f32(1e-9, 5.5, -0.5), f32(2, -2, 2)
    g = Graph(29, x=x)
    g("Expm1", "x")
    g("Log1p", "x")
    g("Mod", "x", b)
    assert_close(g.compile().run(g.feed()), [np.expm1(x), np.log1p(x), np.mod(x, b)])


@pytest.mark.parametrize(
    ("op", "operands", "message"),
    [
        ("Add", ("x", normal(4)), r"cannot broadcast \[2, 3\] with \[4\]"),
        ("Add", ("x", i64(1)), "element types differ"),
        ("Add", ("x", None, "x"), "is required"),
        ("Not", ("x",), "not defined for float32"),
        ("PRelu", ("x", normal(5, 2, 3)), "cannot broadcast the slope"),
        ("Dropout", ("x", 1.5, True), "less than 1"),
    ],
)
def test_errors_name_the_node(op, operands, message):
    g = Graph(x=(2, 3))
    g(op, *operands, name="culprit")
    g.refused(f"{op} node 'culprit': .*{message}")


@pytest.mark.parametrize("width", [2, 4, 8])
def test_bit_cast_keeps_every_bit(width):
    bits = np.frombuffer(np.random.default_rng(0).bytes(800) + b"\xff" * 8, f"u{width}")
    bits = np.append(bits, bits.dtype.type(0x7FF0 << 8 * width - 16 | 1))  # A signalling NaN.
    kinds = [dtypes.to_numpy(name) for name in dtypes.ALL if dtypes.itemsize(name) == width]
    g = Graph(26, **{kind.name: bits.view(kind) for kind in kinds})
    pairs = list(product(kinds, kinds))
    for source, target in pairs:
        for x in (source.name, bits.view(source)):
            g("BitCast", x, to=onnx.helper.np_dtype_to_tensor_dtype(target))
    results = g.compile().run(g.feed())
    assert [x.dtype for x in results[::2]] == [target for _, target in pairs]
    for x in results:
        np.testing.assert_array_equal(x.view(bits.dtype), bits)


def test_a_floored_remainder_of_0_has_the_sign_of_the_divisor():
    a, b = np.array([[-4, 4, -0.0, 0, 1, -1], [2, -2, 3, -np.inf, -np.inf, 0]], np.float32)
    g = Graph(28, a=a, b=b)
    g("Mod", "a", "b")
    (got,) = g.compile().run(g.feed())
    assert list(map(str, got)) == ["0.0", "-0.0", "0.0", "-0.0", "-inf", "nan"]


def test_powers_of_integers_are_exact():
    pairs = [(3037000499, 2), (3, 39), (-7, 21), (0, 0), (2, -1), (-1, -3), (-1, 65), (2, 62)]
    x, y = (i64(*side) for side in zip(*pairs))
    g = Graph(x=x, y=y, open=("n",))
    g("Pow", "x", "y")
    g("Pow", x, y.astype(np.int8))
    g("Pow", g("Shape", "open"), i64(2, 3))
    want = i64(*(int(a**b) for a, b in pairs))
    assert_close(g.compile().run(g.feed(n=5)), [want, want, i64(25, 125)])


def test_float16_rounds_neither_an_exponent_nor_the_sum_of_a_mean():
    x, large = np.array([100, 50], np.float16), np.array([60000, 1], np.float16)
    g = Graph(x=x, large=large)
    g("Pow", "x", 2.3)
    g("Mean", "large", "large")
    want = (x.astype(np.float64) ** 2.3).astype(np.float16)
    assert_close(g.compile().run(g.feed()), [want, large], tolerance=0)
