"""Quantized layers against ONNX Runtime. Scales are powers of 2, so the results must be equal."""

import numpy as np
import pytest

import tilewright as tw
from tests import models
from tests.frontend.graphs import Graph, f32, i64, kernels, scalar
from tests.frontend.operators.quantized.test_linear import integers
from tilewright.dialects import relax


def layers(dtype, height=18, width=37):
    """A graph of an image, and the functions that add a rounding and a convolution to it."""
    g, low = Graph(x=(1, 3, height, width)), np.iinfo(dtype).min

    def rounded(x, scale, zero):
        pair = scale, scalar(low + zero, dtype)
        return g("DequantizeLinear", g("QuantizeLinear", x, *pair), *pair)

    def conv(x, *shape, **options):
        filters, size = shape[0], shape[-1]
        scales = (2.0 ** -(7 + np.arange(filters) % 3)).astype(np.float32)
        w = g("DequantizeLinear", integers("int8", *shape) // 2, scales, axis=0)
        bias = (integers("int8", filters) / 64).astype(np.float32)
        return g("Conv", x, w, bias, pads=[size // 2] * 4, **options)

    return g, rounded, conv


def residual_block(dtype, *size):
    """A stem, a pooling, two depthwise layers and a pointwise one, with a shortcut round them."""
    g, rounded, conv = layers(dtype, *size)
    x = rounded(g("Relu", conv(rounded("x", 1 / 32, 121), 20, 3, 3, 3)), 1 / 64, 0)
    x = rounded(g("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), 1 / 64, 0)
    y = rounded(g("Clip", conv(x, 20, 1, 3, 3, group=20), -1.0, 1.5), 1 / 64, 77)
    y = rounded(conv(y, 20, 1, 3, 3, group=20), 1 / 64, 130)
    total = g(
        "Add",
        rounded(conv(y, 24, 20, 1, 1), 1 / 32, 99),
        rounded(conv(x, 24, 20, 1, 1), 1 / 8, 128),
    )
    g("QuantizeLinear", total, 1 / 16, scalar(np.iinfo(dtype).min + 101, dtype))
    return g


def check_only_bytes_are_stored(g, except_shapes=()):
    """Returns how many divisions are left, and how many tensors are stored."""
    seen = {}

    def look(name, module):
        if name == "relax-requantize":
            seen["divisions"] = sum(op.name == "relax.div" for op in module.walk())
        if name == "relax-fuse":
            calls = (op for op in module.walk() if isinstance(op, relax.CallTirOp))
            seen["stored"] = [relax.tensor_of(op.results[0]) for op in calls]

    lib, feed = tw.compile(model := g.model(), after_pass=look), g.feed()
    (got,), (want,) = lib.run(feed), models.reference(model, feed)
    np.testing.assert_array_equal(got, want, strict=True)
    assert len(np.unique(want)) > 50
    assert {x.dtype for x in seen["stored"] if x.shape not in except_shapes} <= {"uint8", "int8"}
    return seen["divisions"], len(seen["stored"])


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_only_bytes_pass_between_layers(dtype):
    divisions, stored = check_only_bytes_are_stored(residual_block(dtype))
    assert divisions == 1  # That of the image.
    assert stored == 9  # Five layers, a pooling, a padding and the layouts at both ends.


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("is_requantized", [True, False])
def test_a_concatenation_joins_bytes(dtype, is_requantized):
    g, rounded, conv = layers(dtype)
    x, own = rounded("x", 1 / 32, 121), (1 / 64, 130)
    first = rounded(conv(x, 20, 3, 3, 3), *own)
    second = rounded(conv(first, 12, 20, 1, 1), *((1 / 16, 99) if is_requantized else own))
    y = g("Concat", first, second, g("Slice", first, i64(4), i64(12), i64(1)), axis=1)
    y = rounded(y, 1 / 32, 110) if is_requantized else y
    g("QuantizeLinear", conv(y, 8, 40, 1, 1), 1 / 16, scalar(100, dtype))
    check_only_bytes_are_stored(g)


def test_each_reader_of_bytes_dequantizes_them_itself():
    g, rounded, conv = layers("uint8", 16, 32)
    x = rounded(conv(rounded("x", 1 / 32, 121), 20, 3, 3, 3), 1 / 64, 130)
    gate = rounded(conv(rounded(g("GlobalAveragePool", x), 1 / 64, 128), 20, 20, 1, 1), 1 / 64, 99)
    g("QuantizeLinear", g("Mul", x, gate), 1 / 64, scalar(128, "uint8"))
    check_only_bytes_are_stored(g, except_shapes=[(1, 1, 1, 20)])  # The gate.


def test_layers_of_bytes_run_by_bands():
    g = residual_block("uint8", 182, 74)
    lib, feed = tw.compile(model := g.model(), "llvm -l2-cache-kb=48"), g.feed()
    assert any(x.startswith("banded") and x.count("conv") > 1 for x in kernels(lib)), kernels(lib)
    np.testing.assert_array_equal(lib.run(feed)[0], models.reference(model, feed)[0], strict=True)


@pytest.mark.cuda
@pytest.mark.slow
def test_the_same_layers_on_a_gpu():
    g = residual_block("int8")
    want = models.reference(g.model(), feed := g.feed())
    models.assert_close(g.compile(target="cuda").run(feed), want)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_nan_gives_zero_and_far_values_saturate(dtype):
    far = f32(np.inf, 1e30, 2**31, 1.5 * 2**23, 2**22, 70_000)
    x = np.concatenate([f32(np.nan, -np.nan), far, -far, np.arange(-9, 9, dtype=np.float32) / 2])
    g, limits = Graph(21, x=x), np.iinfo(dtype)
    g("QuantizeLinear", "x", 1.0, scalar(3, dtype))
    want = np.nan_to_num(np.rint(x).clip(limits.min - 3, limits.max - 3) + 3).astype(dtype)
    np.testing.assert_array_equal(g.compile().run({"x": x})[0], want, strict=True)


def test_zero_stays_zero_under_a_much_smaller_scale():
    g = Graph(x=np.arange(256, dtype=np.uint8))
    y = g("DequantizeLinear", "x", 0.3, scalar(201, "uint8"))
    for scale in (1.1e-7, 1e-8):
        g("QuantizeLinear", y, scale, scalar(100, "uint8"))
    for got in g.compile().run(g.feed()):
        assert got.tolist() == [0] * 201 + [100] + [255] * 54
