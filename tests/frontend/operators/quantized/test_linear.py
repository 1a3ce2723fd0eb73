import numpy as np
import pytest
from onnx import TensorProto

from tests.frontend.graphs import Graph, f32, on_both_targets, scalar
from tests.models import normal


def integers(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    random = np.random.default_rng([seed, *shape])
    return np.asarray(random.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def scales(*shape, size=0.05):
    return np.asarray((np.abs(normal(*shape)) + np.float32(0.2)) * np.float32(size))


def test_quantizing_and_dequantizing(check):
    g = Graph(21, x=("n", 6, 10))
    granularities = [
        ((), {}),
        ((6,), {}),
        ((10,), {"axis": -1}),
    ]
    for dtype in ("uint8", "int8", "uint16", "int16"):
        for shape, options in granularities:
            pair = scales(*shape, size=0.01), integers(dtype, *shape)
            g.outputs += [q := g("QuantizeLinear", "x", *pair, **options)]
            g.outputs += [g("DequantizeLinear", q, *pair, **options)]
    g.outputs += [
        g("QuantizeLinear", "x", 0.01),
        g("QuantizeLinear", "x", 0.01, output_dtype=TensorProto.INT8),
        g("DequantizeLinear", np.arange(-3, 3, dtype=np.int32) * 100_000, scales(6), axis=0),
    ]
    check(g, g.feed(n=3), g.feed(n=1), tolerance=0)


def test_blocks_may_leave_a_shorter_last_one(check):
    g = Graph(21, x=(6, 10))
    for axis, block, shape in ((1, 5, (6, 2)), (1, 4, (6, 3)), (0, 4, (2, 10))):
        pair = scales(*shape), integers("int8", *shape)
        g.outputs += [q := g("QuantizeLinear", "x", *pair, axis=axis, block_size=block)]
        g.outputs += [g("DequantizeLinear", q, *pair, axis=axis, block_size=block)]
    check(g, tolerance=0)


def test_ties_round_to_even_and_extremes_saturate():
    g = Graph(x=f32(-np.inf, -1e30, -129, -2.5, -0.5, 0.5, 1.5, 2.5, 126.5, 300, np.inf))
    g("QuantizeLinear", "x", 1.0, scalar(1, "int8"))
    (got,) = g.compile().run(g.feed())
    assert got.tolist() == [-128, -128, -128, -1, 1, 1, 3, 3, 127, 127, 127]


@on_both_targets
def test_dynamic_quantization(check):
    g = Graph(x=("n", 37))
    g("DynamicQuantizeLinear", "x", results=3)
    x = normal(5, 37)
    check(g, *({"x": v} for v in (x, np.abs(x), -np.abs(x), 0 * x, x[:1])), tolerance=0)


@on_both_targets
def test_integer_products(check):
    g = Graph(21, a=("uint8", (2, "n", 40)), s=("int8", (5, 40)), b=("int8", (2, 40, 19)))
    w, u = integers("int8", 40, 19), integers("uint8", 40, 19)
    g("MatMulInteger", "a", w)
    g("MatMulInteger", "a", w, scalar(131, "uint8"), integers("int8", 19))
    g("MatMulInteger", "a", u, scalar(7, "uint8"), scalar(200, "uint8"))
    g("MatMulInteger", "s", "b", scalar(-3, "int8"), integers("int8", 2, 1, 19))
    left, result = (0.02, scalar(120, "uint8")), (0.9, scalar(125, "uint8"))
    g("QLinearMatMul", "a", *left, w, scales(19), np.zeros(19, np.int8), *result)
    g("QLinearMatMul", "a", *left, u, 0.03, scalar(130, "uint8"), *result)
    # Without VNNI, ONNX Runtime's sums of two products saturate at 16 bits.
    feed = {"a": integers("uint8", 2, 5, 40) // 2, "s": integers("int8", 5, 40)}
    check(g, feed | {"b": integers("int8", 2, 40, 19) // 2})


def test_zero_points_and_scales_for_each_row():
    a, b = integers("uint8", 3, 5, 64), integers("int8", 64, 7)
    zeros, row_scales = integers("uint8", 3, 5, 1), scales(5)
    g = Graph(21, a=a, m=a[0])
    g("MatMulInteger", "a", b, zeros)
    g("MatMulInteger", "m", b, zeros[0, :, 0])
    nought = scalar(0, "int8")
    g("QLinearMatMul", "m", row_scales, zeros[0, :, 0], b[:, 0], 1.0, nought, 64.0, nought)
    want = (a.astype(np.int64) - zeros) @ b
    got = g.compile().run(g.feed())
    np.testing.assert_array_equal(got[0], want)
    np.testing.assert_array_equal(got[1], want[0])
    np.testing.assert_array_equal(got[2], np.rint(want[0, :, 0] * row_scales / 64).clip(-128, 127))


@pytest.mark.slow
def test_integer_convolutions(check):
    g = Graph(x=("uint8", ("n", 4, "h", 9)))
    zero, bias = scalar(101, "uint8"), np.arange(-3, 3, dtype=np.int32) * 900
    g("ConvInteger", "x", integers("uint8", 6, 4, 3, 3), zero, scalar(9, "uint8"), pads=[1] * 4)
    g("ConvInteger", "x", integers("uint8", 6, 2, 1, 2), group=2, strides=[2, 1])
    for w, options in (
        (integers("int8", 6, 4, 3, 3) // 2, {"pads": [1, 0, 2, 1], "dilations": [1, 2]}),
        (integers("int8", 6, 2, 3, 3) // 2, {"auto_pad": "SAME_UPPER", "group": 2}),
    ):
        weight = w, scales(6), np.zeros(6, np.int8)
        g("QLinearConv", "x", 0.02, zero, *weight, 0.4, scalar(128, "uint8"), bias, **options)
    check(g, {"x": integers("uint8", 2, 4, 7, 9)}, {"x": integers("uint8", 1, 4, 3, 9)})


def test_a_zero_point_for_each_filter():
    x, w = integers("int8", 1, 3, 4, 4), integers("int8", 5, 3, 1, 1)
    g = Graph(x=x)
    g("ConvInteger", "x", w, None, zeros := integers("int8", 5))
    want = np.einsum("nchw,fc->nfhw", x, w[..., 0, 0].astype(np.int32) - zeros[:, None])
    np.testing.assert_array_equal(g.compile().run(g.feed())[0], want)


def test_integer_weights_are_not_stored_as_int32():
    g = Graph(a=("uint8", ("n", 256)))
    g("MatMulInteger", "a", w := integers("int8", 256, 128), None, integers("int8", 128))
    assert sum(x.nbytes for x in g.compile().artifact.weights) < 3 * w.nbytes


@pytest.mark.parametrize(
    ("op", "operands", "options", "message"),
    [
        ("QuantizeLinear", ["x", scales(3)], {}, r"the scale has the shape \[3\], but needs \[4\]"),
        ("QuantizeLinear", ["x", scales(2, 3)], {"block_size": 2}, r"needs \[2, 2\]"),
        ("QuantizeLinear", ["x", 1.0], {"block_size": -2}, "must not be negative"),
        ("QuantizeLinear", ["x", 1.0], {"output_dtype": TensorProto.FLOAT8E5M2}, "FLOAT8E5M2"),
        ("QuantizeLinear", ["x", 1.0, scalar(0, "int8")], {"output_dtype": 17}, "their own type"),
        ("DequantizeLinear", ["x", 1.0], {}, "must be integers of one type, not float32"),
        ("DequantizeLinear", ["q", 1.0, scalar(1, "int8")], {}, "not uint8 and int8"),
        ("MatMulInteger", ["q", "q", integers("uint8", 3)], {}, "the left zero point has"),
    ],
)
def test_refusals(op, operands, options, message):
    g = Graph(21, x=(2, 4), q=("uint8", (4, 4)))
    g(op, *operands, **options)
    g.refused(message)
