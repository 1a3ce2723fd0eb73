"""Winograd's algorithm on bytes against NumPy in int64. The sums must be equal."""

import platform

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw
from tests.frontend.graphs import Graph, kernels, scalar
from tests.frontend.operators.quantized.test_linear import integers
from tests.guard_pages import guarded
from tilewright.passes.algorithms.winograd import costs
from tilewright.passes.algorithms.winograd.costs import WinogradTiles

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")
slow = pytest.mark.slow


def _compile(monkeypatch, shape, dtype, w, zero, target, choose):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "off")
    monkeypatch.setattr(costs, "choose_tiles", lambda layer, _: choose(layer))
    g = Graph(x=(dtype, (*shape, w.shape[1])))
    planes = g("Transpose", "x", perm=[0, 3, 1, 2])
    y = g("ConvInteger", planes, w, scalar(zero, dtype), pads=[1, 0, 1, 2])
    g("Transpose", y, perm=[0, 2, 3, 1])
    lib = tw.compile(g.model(), target)
    assert any("winograd" in name for name in kernels(lib))
    return lib


def _check(lib, x, w, zero):
    padded = np.pad(x.astype(np.int64) - zero, [(0, 0), (1, 1), (0, 2), (0, 0)])
    want = np.einsum("nhwcij,fcij->nhwf", sliding_window_view(padded, (3, 3), (1, 2)), w)
    np.testing.assert_array_equal(lib.run({"x": guarded(x, True)})[0], want)


@pytest.mark.parametrize(
    ("tiles", "shape", "dtype", "zero", "target"),
    [
        (WinogradTiles(4, 5, 16, True), ("n", "h", "w"), "uint8", 0, "llvm"),
        (WinogradTiles(2, 1, 8, False), (2, 9, 6), "int8", -100, "llvm -mcpu=x86-64"),
        pytest.param(WinogradTiles(4, 1, 32, False), (1, 7, 13), "int8", 5, "llvm", marks=slow),
        pytest.param(
            WinogradTiles(2, 4, 16, True), ("n", 3, "w"), "uint8", 201, "llvm", marks=slow
        ),
    ],
)
def test_tiles_keep_the_sums(monkeypatch, tiles, shape, dtype, zero, target):
    w = integers("int8", 21, 48, 3, 3)
    lib = _compile(monkeypatch, shape, dtype, w, zero, target, lambda _: tiles)
    for sizes in ({"n": 1, "h": 1, "w": 2}, {"n": 3, "h": 13, "w": 9}):
        _check(lib, integers(dtype, *(sizes.get(dim, dim) for dim in shape), 48), w, zero)


@pytest.mark.parametrize(("channels", "size"), [(224, 4), pytest.param(240, 2, marks=slow)])
def test_the_longest_filters_with_the_most_extreme_values(monkeypatch, channels, size):
    def largest(layer):
        assert layer.sizes[-1] == size
        return WinogradTiles(size, 4, 16, True)

    signs = np.array([[-1, -1, -1], [1, 1, 1], [-1, 1, -1]])
    filters = np.einsum("ai,bj->abij", signs, signs).reshape(9, 1, 3, 3)
    w = (filters * 128).clip(max=127).astype(np.int8).repeat(channels, 1)
    lib = _compile(monkeypatch, (8, 8, 8), "uint8", w, 0, "llvm", largest)
    x = (integers("uint8", 8, 8, 8, 1) // 128 * 255).repeat(channels, 3)
    x[0], x[1] = 0, 255
    _check(lib, x, w, 0)
