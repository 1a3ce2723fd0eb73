import numpy as np
import onnxruntime
import pytest

from tests.frontend.graphs import scalar
from tests.frontend.operators.microsoft.graphs import Microsoft
from tests.frontend.operators.quantized.test_linear import integers, scales
from tests.models import assert_close, normal, reference

ZERO = scalar(120, "uint8")


@pytest.mark.slow
def test_products_with_float_results(check):
    g = Microsoft(x=(2, "n", 24), a=("uint8", ("n", 24)))
    # Without VNNI, ONNX Runtime's sums of two larger products would saturate at 16 bits.
    w, zeros, bias = integers("int8", 24, 9) // 2, integers("int8", 9) // 2, normal(9)
    g("DynamicQuantizeMatMul", "x", w, scales(9), zeros, bias)
    g("MatMulIntegerToFloat", "a", w, 0.03, scales(9), ZERO, zeros, bias)
    g("MatMulIntegerToFloat", "a", w, 0.03, 0.1)
    sums = np.arange(9, dtype=np.int32) * 500
    g("QGemm", "a", 0.03, ZERO, w.T.copy(), scales(9), zeros, sums, transB=1, alpha=0.5)
    check(g, g.feed(n=5) | {"a": integers("uint8", 5, 24)})


def test_operators_between_conversions():
    x = integers("uint8", 2, 4, 6, 6)
    g = Microsoft(x=x, y=integers("uint8", 4, 1, 6), pick=x > 99)
    a, b = ("x", 0.031, ZERO), ("y", 0.017, scalar(9, "uint8"))
    result, unit = (0.043, scalar(100, "uint8")), (1 / 256, scalar(0, "uint8"))
    g("QLinearAdd", *a, *b, *result)
    g("QLinearMul", *a, *b, *result)
    g("QLinearWhere", "pick", *a, *b, *result)
    g("QLinearLeakyRelu", *a, *result, alpha=0.2)
    g("QLinearSigmoid", *a, *unit)
    g("QLinearSoftmax", *a, *unit, axis=1, opset=13)
    g("QLinearConcat", *result, *a, "x", *result, axis=2)
    for last in (0, 1):
        g("QLinearGlobalAveragePool", *a, 0.004, ZERO, channels_last=last)
        g("QLinearAveragePool", *a, *result, kernel_shape=[3, 2], pads=[1] * 4, channels_last=last)
    g("QuantizeLinear", g("DequantizeLinear", *a), *result)
    for got, want in zip(g.compile().run(g.feed()), reference(g.model(), g.feed()), strict=True):
        # A value that lies at a tie may round either way.
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert np.abs(got.astype(int) - want).max() <= 1
        assert np.mean(got != want) < 0.02


@pytest.mark.parametrize(
    ("direction", "dtype", "columns"), [("forward", "uint8", ()), ("bidirectional", "int8", (20,))]
)
def test_an_lstm_that_quantizes_as_it_runs(check, direction, dtype, columns):
    ways, rng = 1 + (direction == "bidirectional"), np.random.default_rng(0)
    g = Microsoft(x=("steps", 1, 6), h=(ways, 1, 5), c=(ways, 1, 5))
    middle = 60 * (dtype == "uint8")
    w, r = ((rng.integers(-60, 60, (ways, k, 20)) + middle).astype(dtype) for k in (6, 5))
    scales = [rng.uniform(0.005, 0.01, (ways, *columns)).astype(np.float32) for _ in "wr"]
    zero = np.full((ways, *columns), middle, dtype)
    operands = normal(ways, 40), None, "h", "c", normal(ways, 15), scales[0], zero, scales[1], zero
    g("DynamicQuantizeLSTM", "x", w, r, *operands, hidden_size=5, direction=direction, results=3)
    check(g, g.feed(steps=1), g.feed(steps=4))


def test_each_sample_has_its_own_scale_for_the_hidden_state():
    """As in ONNX Runtime, when that has a thread for each sample."""
    rng, g = np.random.default_rng(0), Microsoft(x=(4, "batch", 6))
    w, r = (rng.integers(-60, 60, (1, k, 20)).astype("int8") for k in (6, 5))
    scale, zero = np.float32([0.01]), np.int8([0])
    g("DynamicQuantizeLSTM", "x", w, r, *[None] * 5, scale, zero, scale, zero, hidden_size=5)
    options, feed = onnxruntime.SessionOptions(), g.feed(batch=3)
    options.intra_op_num_threads = 3
    want = onnxruntime.InferenceSession(g.model().SerializeToString(), options).run(None, feed)
    assert_close(g.compile().run(feed), want)
