"""Chains that are fused by bands of rows, against ONNX Runtime. A small cache makes them so."""

import pytest

import tilewright as tw
from tests.frontend.graphs import kernels
from tests.guard_pages import guarded
from tests.models import assert_close, make_model, node, normal, reference


def _inverted_residual(size, stride, **window):
    nodes = [
        node("Conv", "x expand", "wide"),
        node("Relu", "wide", "positive"),
        node("Conv", "positive depthwise", "mixed", group=28, strides=[stride, 1], **window),
        node("Conv", "mixed project bias", "y"),
    ]
    shapes = {"expand": (28, 5, 1, 1), "depthwise": (28, 1, size, 3), "project": (6, 28, 1, 1)}
    weights = {name: normal(*shape) for name, shape in shapes.items()} | {"bias": normal(6)}
    return nodes, ("n", 5, 91, 25), weights


def _pooled():
    nodes = [
        node("Conv", "x w", "sums", pads=[2] * 4, strides=[2, 2]),
        node("MaxPool", "sums", "y", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    ]
    return nodes, (1, 3, 101, 60), {"w": normal(16, 3, 5, 5)}


def _perceptron():
    nodes = [
        node("MatMul", "x up", "hidden"),
        node("Tanh", "hidden", "bounded"),
        node("MatMul", "bounded down", "narrow"),
        node("LayerNormalization", "narrow scale", "y"),
    ]
    weights = {"up": normal(12, 70), "down": normal(70, 33), "scale": normal(33)}
    return nodes, ("n", 1001, 12), weights


@pytest.mark.parametrize(
    ("chain", "fused"),
    [
        (_inverted_residual(3, 1, pads=[1, 1, 1, 1]), "conv_relu_conv_conv_add"),
        (_inverted_residual(3, 2, pads=[0, 1, 3, 1], dilations=[2, 1]), "conv_relu_conv_conv_add"),
        (_inverted_residual(1, 3, pads=[0, 1, 0, 1]), "conv_relu_conv_conv_add"),
        (_pooled(), "conv_max_pool"),
        (_perceptron(), "matmul_tanh_matmul_layer_norm"),
    ],
)
def test_bands_keep_the_meaning(chain, fused):
    nodes, shape, weights = chain
    model = make_model(nodes, {"x": shape}, weights)
    lib = tw.compile(model, "llvm -l2-cache-kb=48")
    assert any(name.startswith("banded") and fused in name for name in kernels(lib))
    for n in (1, 3):
        x = normal(*(n if dim == "n" else dim for dim in shape))
        assert_close(lib.run({"x": guarded(x, n == 1)}), reference(model, {"x": x}), 1e-5)


def _padded():
    conv = node("Conv", "x w", "sums", pads=[1, 0, 2, 1], strides=[2, 1])
    return [conv, node("Relu", "sums", "y")], ("n", 3, "h", "w"), {"w": normal(10, 3, 3, 2)}


def _activated_depthwise():
    nodes = [
        node("Conv", "x w", "planes"),
        node("Relu", "planes", "positive"),
        node("Conv", "positive depthwise", "mixed", group=6, pads=[2] * 4),
        node("Add", "mixed planes", "y"),
    ]
    return nodes, ("n", 2, "h", "w"), {"w": normal(6, 2, 1, 1), "depthwise": normal(6, 1, 5, 5)}


def _residual():
    nodes = [
        node("Conv", "x depthwise", "mixed", group=6, pads=[1] * 4),
        node("Conv", "mixed expand", "wide"),
        node("Conv", "wide project", "narrow"),
        node("Add", "narrow mixed", "y"),
    ]
    shapes = {"depthwise": (6, 1, 3, 3), "expand": (10, 6, 1, 1), "project": (6, 10, 1, 1)}
    return nodes, ("n", 6, "h", "w"), {name: normal(*shape) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("chain", "cache", "fused"),
    [
        (_padded(), 128, "conv_relu"),
        (_activated_depthwise(), 128, "relu_conv"),
        (_residual(), 128, "conv_conv_conv_add"),
        (_inverted_residual(3, 2, pads=[1] * 4), 512, "conv_relu_conv_conv_add"),
    ],
)
def test_bands_of_open_size(chain, cache, fused):
    nodes, shape, weights = chain
    model = make_model(nodes, {"x": ("n", shape[1], "h", "w")}, weights)
    lib = tw.compile(model, f"llvm -l2-cache-kb={cache}")
    assert any(name.startswith("banded") and fused in name for name in kernels(lib))
    for n, *plane in ((1, 1, 1), (2, 101, 7), (3, 10, 33)):
        x = normal(n, shape[1], *plane)
        assert_close(lib.run({"x": guarded(x, n == 1)}), reference(model, {"x": x}), 1e-5)


def test_bands_of_one_row_under_a_stride():
    nodes = [
        node("Pad", "x pads", "wide", mode="reflect"),
        node("Conv", "wide w", "y", strides=[2, 2]),
    ]
    weights = {"pads": [0, 0, 1, 1] * 2, "w": normal(24, 8, 3, 3)}
    model, x = make_model(nodes, {"x": (1, 8, "h", "w")}, weights), normal(1, 8, 21, 14)
    lib = tw.compile(model, "llvm -l2-cache-kb=512")
    assert any(name.startswith("banded") for name in kernels(lib))
    assert_close(lib.run({"x": x}), reference(model, {"x": x}), 1e-5)


def test_a_result_that_is_needed_again_stays_whole():
    nodes, shape, weights = _perceptron()
    model = make_model(nodes[:3], {"x": shape}, weights, outputs=["bounded", "narrow"])
    lib = tw.compile(model, "llvm -l2-cache-kb=48")
    assert not any("banded" in name for name in kernels(lib))


def test_parts_are_written_where_they_are_joined():
    nodes = [
        node("Conv", "x w", "a", pads=[1] * 4),
        node("Conv", "x v", "plain"),
        node("Relu", "plain", "b"),
        node("MaxPool", "x", "c", kernel_shape=[3, 3], pads=[1] * 4),
        node("Concat", "a b c", "joined", axis=1),
        node("Conv", "joined u", "y"),
    ]
    weights = {"w": normal(43, 40, 3, 3), "v": normal(21, 40, 1, 1), "u": normal(4, 104, 1, 1)}
    model = make_model(nodes, {"x": ("n", 40, 23, 22)}, weights, outputs=["y", "c"])
    lib, x = tw.compile(model), normal(2, 40, 23, 22)
    (joined,) = (name for name in kernels(lib) if "concat" in name)
    assert "winograd" in joined
    assert "relu" in joined
    assert "pool" not in joined  # It is an output too.
    assert_close(lib.run({"x": x}), reference(model, {"x": x}), 1e-5)
