"""Subnormal weights go where they are negligible, and stay where they are not."""

import numpy as np

import tilewright as tw
from tests.models import assert_close, make_model, node, normal


def _compiled(w, b):
    model = make_model([node("Conv", "x w b", "y")], {"x": (1, 300, 2, 2)}, {"w": w, "b": b})
    return tw.compile(model)


def _want(x, w, b):
    return np.einsum("nchw,fc->nfhw", x.astype(np.float64), w[:, :, 0, 0]) + b[:, None, None]


def test_no_subnormal_is_left_among_ordinary_weights():
    x, w, b = normal(1, 300, 2, 2), normal(256, 300, 1, 1), normal(256)
    w[0, 0], w[-1, -1], b[5] = 0, -1e-40, 1e-41
    lib = _compiled(w, b)
    for weight in lib.artifact.weights:
        assert abs(weight[weight != 0]).min() >= np.finfo(np.float32).smallest_normal
    assert_close(lib.run({"x": x}), [_want(x, w, b).astype(np.float32)], 1e-5)


def test_tiny_weights_for_huge_inputs_are_kept():
    x, w, b = normal(1, 300, 2, 2, scale=1e36), normal(8, 300, 1, 1, scale=1e-38), normal(8) / 100
    assert_close(_compiled(w, b).run({"x": x}), [_want(x, w, b).astype(np.float32)], 1e-5)
