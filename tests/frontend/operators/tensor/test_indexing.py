import math
from fractions import Fraction

import numpy as np
import pytest

from tests.frontend.graphs import Graph, f32, fails_and_recovers, i64, scalar
from tests.models import normal


def indices(extent, *shape):
    return np.random.default_rng(shape).integers(-extent, extent, shape)


def test_gathers():
    g = Graph(x=(4, 5, 11), i=indices(4, 3, 2), each=indices(5, 3, 7, 9).astype("int32"))
    g("Gather", "x", "i")
    g("Gather", "x", "i", axis=-1)
    g("Gather", "x", scalar(-2), axis=1)
    g("Gather", normal(4, 19), "i")
    g("GatherElements", "x", "each", axis=1)
    g("GatherND", "x", "i")
    g("GatherND", "x", indices(4, 2, 3))
    g("GatherND", "x", indices(5, 4, 3, 1), batch_dims=1)
    g("OneHot", "i", scalar(3), f32(-1, 2))
    g("OneHot", "i", i64(9), i64(0, 1), axis=1)
    g.check()


def test_scatters_combine_repeated_indices():
    g = Graph(x=(4, 5, 3), each=indices(5, 3, 7, 2), rows=indices(4, 2, 9, 2), u=(2, 9, 3))
    for reduction in ("none", "add", "mul", "max", "min"):
        g("ScatterElements", "x", "each", normal(3, 7, 2), axis=1, reduction=reduction)
        g("ScatterND", "x", "rows", "u", reduction=reduction)
    g("Relu", g("ScatterND", g("Neg", "x"), i64(2, 0).reshape(2, 1), normal(2, 5, 3)))
    g.check()


def test_scatter_of_opset_9():
    g = Graph(9, x=(3, 3))
    g("Scatter", "x", i64(1, 0, 2).reshape(1, 3), normal(1, 3))
    g.check()


@pytest.mark.parametrize(
    "op", ["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"]
)
def test_an_index_out_of_range_is_an_error(op):
    g = Graph(x=("n", 1), i=("int64", ("m", 1)), u=("m", 1))
    g(op, "x", "i", *["u"] * op.startswith("Scatter"), name="culprit")
    feeds = [g.feed(n=n, m=m) | {"i": indices(n, m, 1)} for n, m in [(5, 3), (1, 1), (70, 30)]]
    lib = g.check(*feeds)
    (empty,) = lib.run(g.feed(n=0, m=0) | {"i": indices(1, 0, 1)})
    assert empty.size == 0
    for bad in (5, -6, 2**63 - 1, -(2**63)):
        message = f"{op} node 'culprit': index {bad} is out of range for an axis of length 5"
        fails_and_recovers(lib, feeds[0], message, i=i64(0, bad, 1).reshape(3, 1))
    fails_and_recovers(lib, feeds[0], "axis of length 0", x=normal(0, 1))


@pytest.mark.parametrize(
    ("op", "operands", "message"),
    [
        ("Gather", [i64(0, 2)], "index 2 is out of range"),
        ("Gather", [f32(0)], "must be signed integers"),
        ("GatherElements", [indices(2, 1, 4)], r"indices of shape \[1, 4\] do not suit"),
        ("GatherND", [i64(0, 0, 0)], "too long"),
        ("ScatterND", [i64(0), normal(4)], r"updates has the shape \[4\], but needs \[3\]"),
        ("OneHot", [scalar(0), f32(0, 1)], "the depth must be positive"),
    ],
)
def test_errors_that_are_known_when_compiling(op, operands, message):
    g = Graph(x=(2, 3))
    g(op, "x", *operands, name="culprit")
    g.refused(f"{op} node 'culprit': .*{message}")


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64", "float16", "float64"])
def test_a_scattered_mean_fits_where_the_sum_would_not(dtype):
    limits = np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)
    low, high = limits.min, limits.max - limits.max // 8
    x, updates = np.array([high, low, 7, 5], dtype), np.array([high, low, 2, high, 1], dtype)
    g = Graph(29, x=x, updates=updates)
    g("ScatterElements", "x", i64(0, 1, 1, -4, 3), "updates", reduction="mean")
    (got,) = g.compile().run(g.feed())
    groups = [high] * 3, [low, low, 2], [7], [5, 1]
    means = [sum(map(Fraction, np.array(group, dtype).tolist())) / len(group) for group in groups]
    want = np.array(list(map(float if "float" in dtype else math.floor, means)), dtype)
    if "float" in dtype:
        np.testing.assert_allclose(got, want, rtol=2 * limits.eps)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def test_tensor_scatter_writes_each_entry_at_its_own_place():
    g = Graph(24, cache=(2, 3, "room", 4), new=(2, 3, "count", 4), at=i64(0, 0))
    g("TensorScatter", "cache", "new", "at")
    g("TensorScatter", "cache", "new")
    g("TensorScatter", "cache", "new", g("Add", "at", i64(9, 4)), mode="circular")
    feeds = [
        {"cache": normal(2, 3, 6, 4), "new": normal(2, 3, count, 4, seed=1), "at": i64(*at)}
        for count, *at in ((2, 4, 1), (6, 0, 0), (0, 6, 2))
    ]
    lib = g.check(*feeds)
    fails_and_recovers(lib, feeds[0], "index 5 leaves no room for the update", at=i64(0, 5))
