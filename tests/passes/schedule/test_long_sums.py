"""Long sums against NumPy in float64. Terms that are alike make rounding errors add up."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.graphs import Graph, i64, on_both_targets
from tests.models import normal

BOUND = 2e-5


def _alike(*shape):
    """One value along the first axis, and another for each place on the others."""
    values = np.random.default_rng(0).uniform(0.05, 1, shape[1:]).astype(np.float32)
    return np.ascontiguousarray(np.broadcast_to(values, shape))


def _assert_accurate(got, want):
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, want, rtol=BOUND, atol=0)


@on_both_targets
@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_of_open_length(target, axis):
    g = Graph(x=("n", 11) if axis == 0 else (11, "n"))
    g("ReduceSum", "x", i64(axis), keepdims=0)
    lib = g.compile(target=target)
    for length in (0, 1, 255, 257, 1024, 9001, 300_000):
        x = _alike(length, 11)
        (y,) = lib.run({"x": np.ascontiguousarray(x.T) if axis else x})
        _assert_accurate(y, x.sum(0, np.float64))


@on_both_targets
@pytest.mark.parametrize("plane", [(184, 240), ("h", "w")])
def test_a_mean_between_convolutions(target, plane):
    """It runs channels-last, so each lane sums a whole plane."""
    g = Graph(x=(1, 8, *plane))
    one = np.eye(8, dtype=np.float32).reshape(8, 8, 1, 1)
    g("Conv", g("GlobalAveragePool", g("Conv", "x", one)), one)
    x = np.ascontiguousarray(_alike(184 * 240, 8).T).reshape(1, 8, 184, 240)
    _assert_accurate(g.compile(target=target).run({"x": x})[0], x[:, :, :1, :1])


def test_an_instance_norm_of_a_large_image():
    g = Graph(x=(1, 8, 1024, 1024))
    one = np.eye(8, dtype=np.float32).reshape(8, 8, 1, 1)
    g("InstanceNormalization", g("Conv", "x", one), np.ones(8, "f4"), np.zeros(8, "f4"))
    x = np.ascontiguousarray(_alike(1 << 20, 8).T).reshape(1, 8, 1024, 1024)
    x[:, :, :512] *= 2
    wide = x.astype(np.float64)
    want = wide - wide.mean((2, 3), keepdims=True)
    want /= np.sqrt(wide.var((2, 3), keepdims=True) + np.float32(1e-5))
    _assert_accurate(g.compile().run({"x": x})[0], want)


@on_both_targets
@pytest.mark.parametrize(
    ("rows", "declared", "lengths"),
    [(7, "k", (0, 3, 1024, 1025, 200_000)), (7, 2000, [2000]), (1, 200_003, [200_003])],
)
def test_a_product(target, rows, declared, lengths):
    g = Graph(x=(rows, declared), **({"w": ("k", 19)} if declared == "k" else {}))
    g("MatMul", "x", "w" if declared == "k" else _alike(declared, 19))
    lib = g.compile(target=target)
    for length in lengths:
        x, w = np.ascontiguousarray(_alike(length, rows).T), _alike(length, 19)
        (y,) = lib.run({"x": x, "w": w} if declared == "k" else {"x": x})
        _assert_accurate(y, x.astype(np.float64) @ w)


@pytest.mark.parametrize("length", [256, 16_384])
def test_like_terms_of_many_values_in_the_longest_blocks(length):
    g = Graph(x=(1, length), w=(length, 256))
    g("MatMul", "x", "w")
    lib, w = g.compile(), _alike(length, 256)
    for scale in np.linspace(1, 2, 4 if length > 256 else 200, dtype=np.float32):
        (y,) = lib.run({"x": np.full((1, length), scale), "w": w})
        _assert_accurate(y, w[:1].astype(np.float64) * scale * length)


def _drowned(length):
    """1, and then terms so small that adding any one of them to it changes nothing."""
    return np.where(np.arange(length), 0.99 * 2.0**-24, 1).astype(np.float32)


@on_both_targets
@pytest.mark.parametrize(("rows", "length"), [(1, 1024), (40, 384), ("n", 16_384), (9, 90_001)])
def test_a_product_whose_first_term_drowns_the_others(target, rows, length):
    g = Graph(x=(rows, length))
    g("MatMul", "x", np.ones((length, 48), np.float32))
    x = np.tile(_drowned(length), (9 if rows == "n" else rows, 1))
    (y,) = g.compile(target=target).run({"x": x})
    _assert_accurate(y, np.broadcast_to(x[0].sum(dtype=np.float64), y.shape))


@on_both_targets
def test_other_sums_whose_first_term_drowns_the_others(target):
    g = Graph(23, x=(1000, 3), v=(1, 1, "n", 4), q=(1, 1, 2, 4), image=(1, 100, 3, 3))
    g("CumSum", "x", np.array(0))
    g("Attention", "q", g("Mul", "v", np.float32(0)), "v")
    g("Conv", "image", np.ones((16, 100, 3, 3), np.float32), strides=[2, 2])
    x, image = np.tile(_drowned(1000)[:, None], 3), _drowned(900).reshape(1, 100, 3, 3)
    v = np.tile(np.repeat(_drowned(1000), 96)[:, None], 4)[None, None]
    running, mean, total = g.compile(target=target).run(
        {"x": x, "v": v, "q": normal(1, 1, 2, 4), "image": image}
    )
    _assert_accurate(running, x.cumsum(0, np.float64))
    _assert_accurate(mean, np.full(mean.shape, v.mean(dtype=np.float64)))
    _assert_accurate(total, np.full(total.shape, image.sum(dtype=np.float64)))


@pytest.mark.cuda
@pytest.mark.slow
def test_sums_that_a_gpu_splits_into_many_parts():
    g = Graph(x=(1, 5 << 17), w=(2, 5 << 17))
    g("ReduceMean", "w", i64(1))
    g("Relu", g("Gemm", "x", "w", transB=1))
    x, w = (np.ascontiguousarray(_alike(5 << 17, n).T) for n in (1, 2))
    mean, product = g.compile(target="cuda").run({"x": x, "w": w})
    _assert_accurate(mean, w[:, :1])
    _assert_accurate(product, x.astype(np.float64) @ w.T)


def test_a_deep_convolution():
    g = Graph(x=(1, 2000, 5, 5))
    w = np.broadcast_to(_alike(1, 9)[0, :, None, None, None], (9, 2000, 3, 3)).copy()
    g("Conv", "x", w, strides=[2, 2])
    (y,) = g.compile().run({"x": np.full((1, 2000, 5, 5), 0.1, np.float32)})
    want = w.sum((1, 2, 3), np.float64) * np.float32(0.1)
    _assert_accurate(y, np.broadcast_to(want[None, :, None, None], y.shape))


def test_attention_over_many_keys():
    g = Graph(23, q=(1, 1, 2, 4), k=(1, 1, "n", 4), v=(1, 1, "n", 4))
    g("Attention", "q", "k", "v")
    v = _alike(2_000_000, 4)[None, None]
    (y,) = g.compile().run({"q": normal(1, 1, 2, 4), "k": np.zeros_like(v), "v": v})
    _assert_accurate(y, v[:, :, :2])


def test_attention_whose_maximum_rises_from_chain_to_chain():
    g = Graph(23, q=(1, 1, "m", 4), k=(1, 1, "n", 4), v=(1, 1, "n", 4))
    g("Attention", "q", "k", "v")
    q, k, v = np.abs(normal(1, 1, 3, 4)), normal(1, 1, 250_000, 4) / 9, normal(1, 1, 250_000, 4)
    ramp = np.linspace(1, 3, 250_000, dtype=np.float32)[:, None]
    k, v = k + ramp, v / 9 + ramp
    (y,) = g.compile().run({"q": q, "k": k, "v": v})
    weights = np.exp(q.astype(np.float64) @ k.swapaxes(2, 3) / 2)
    _assert_accurate(y, weights @ v / weights.sum(-1, keepdims=True))


@on_both_targets
def test_running_and_scattered_sums(target):
    x = _alike(100_000, 3)
    g = Graph(x=("n", 3), at=("int64", ("n", 3)))
    g("CumSum", "x", np.array(0))
    g("ScatterElements", np.zeros((1, 3), np.float32), "at", "x", reduction="add")
    running, scattered = g.compile(target=target).run({"x": x, "at": np.zeros(x.shape, "i8")})
    _assert_accurate(running, x.cumsum(0, np.float64))
    _assert_accurate(scattered, x.sum(0, np.float64, keepdims=True))


def test_a_folded_sum():
    g, w = Graph(x=(3,)), _alike(100_000, 3)
    g("Add", "x", g("ReduceSum", w, i64(0), keepdims=0))
    lib = tw.compile(g.model())
    _assert_accurate(lib.run({"x": np.zeros(3, np.float32)})[0], w.sum(0, np.float64))


def test_a_sum_that_is_cut_twice_unevenly():
    """Its 3,270 terms make blocks for the cache, then shorter chains, which are then unrolled."""
    g = Graph(x=(1, 1090, "n"))
    g("Conv", "x", normal(48, 1090, 3), pads=[1, 1])
    g.check(g.feed(n=9), target="llvm -l2-cache-kb=1024")


@pytest.mark.parametrize("width", [200, 300])
def test_a_window_whose_first_blocks_are_all_padding(width):
    """Each row of such a window is a block of the sum, or several."""
    g = Graph(x=(1, 16, "h", "w"))
    g("AveragePool", "x", kernel_shape=[3, width], pads=[2, 5, 1, 5], count_include_pad=1)
    g.check(g.feed(h=4, w=width + 9))
