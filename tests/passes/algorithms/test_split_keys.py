"""Attention on a CPU for one query, and with hidden blocks of keys, against NumPy in float64."""

import re

import numpy as np
import pytest

import tilewright as tw
from tests.guard_pages import guarded
from tests.models import assert_close, make_model, node, normal, reference
from tests.passes.ir import module_after


def attention(q, k, v, mask):
    q, k, v = (x.astype(np.float64).repeat(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    with np.errstate(invalid="ignore"):
        weights = np.where(mask, np.exp(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])), 0)
        return weights @ v / np.maximum(weights.sum(3, keepdims=True), 1e-300)


class Layer:
    def __init__(self, heads, groups, depth, value_depth, dtype="float32", target="llvm"):
        self.dtype = dtype
        self.shapes = {
            "q": (2, heads, "queries", depth),
            "k": (2, groups, "keys", depth),
            "v": (2, groups, "keys", value_depth),
        }
        inputs = {name: (dtype, shape) for name, shape in self.shapes.items()}
        inputs["mask"] = "bool", (2, 1, "queries", "keys")
        model = make_model([node("Attention", "q k v mask", "y")], inputs, opset=23)
        self.lib = tw.compile(model, target)

    def feeds(self, queries, keys):
        """The mask is causal, and hides the first 100 keys from the second sample."""
        sizes = {"queries": queries, "keys": keys}
        feeds = {
            name: normal(*(sizes.get(x, x) for x in shape), seed=seed).astype(self.dtype)
            for seed, (name, shape) in enumerate(self.shapes.items())
        }
        feeds["mask"] = np.tri(queries, keys, keys - queries, bool)[None, None].repeat(2, 0)
        feeds["mask"][1, ..., :100] = False
        return feeds

    def check(self, feeds, tolerance=1e-5):
        got = self.lib.run({name: guarded(x, True) for name, x in feeds.items()})
        assert_close(got, [attention(**feeds).astype(self.dtype)], tolerance)


@pytest.fixture(scope="module")
def layer():
    return Layer(6, 2, 40, 24)


@pytest.mark.parametrize("keys", [0, 1, 5, 129, 513, 1300])
def test_one_query(layer, keys):
    layer.check(layer.feeds(1, keys))


def test_any_number_of_threads_gives_the_same_bits(layer, monkeypatch, tmp_path):
    layer.lib.export_library(path := tmp_path / "layer.tar")
    results = []
    for threads in "13":
        monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", threads)
        results += tw.load_module(path).run(layer.feeds(1, 700))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("queries", [1, 300])
def test_hidden_keys_have_no_effect_but_hidden_values_spread_nan(layer, queries):
    feeds = layer.feeds(queries, 300)
    feeds["mask"][1, ..., 100] = True
    layer.check(feeds)
    feeds["k"][1, 0, 3], feeds["v"][1, 1, 7, 2], feeds["v"][0, 0, 299, 5] = np.nan, np.inf, np.nan
    (got,), want = layer.lib.run(feeds), attention(**feeds)
    assert np.isnan(want[1, 3:, :, 2]).all()
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_an_exporters_repeated_heads_and_added_mask():
    nodes = [
        *(node("Unsqueeze", f"{x} two", f"{x}1") for x in "kv"),
        node("Shape", "k", "length", start=2, end=3),
        node("Concat", "groups length depth", "expanded", axis=0),
        node("Concat", "heads length depth", "merged", axis=0),
        *(node("Expand", f"{x}1 expanded", f"{x}2") for x in "kv"),
        *(node("Reshape", f"{x}2 merged", f"{x}3") for x in "kv"),
        node("Transpose", "k3", "turned", perm=[0, 1, 3, 2]),
        node("MatMul", "q turned", "dots"),
        node("Add", "dots mask", "scores"),
        node("Softmax", "scores", "weights"),
        node("MatMul", "weights v3", "y"),
    ]
    sizes = {"two": [2], "groups": [1, 2, 3], "heads": [1, 6], "depth": [8]}
    inputs = {"q": (1, 6, "n", 8), "k": (1, 2, "t", 8), "v": (1, 2, "t", 8), "mask": ("n", "t")}
    model = make_model(nodes, inputs, {name: np.array(x) for name, x in sizes.items()})
    module = str(module_after("relax-online-softmax", model))
    assert re.search(r'tir.alloc : !tir.buffer<\[3, 8\], f32, local>\s+tir.block "query"', module)
    lib = tw.compile(model)
    for queries, low in (1, -np.inf), (200, np.finfo(np.float32).min), (200, -1e4):
        feeds = {x: normal(1, 2, 200, 8, seed=ord(x)) for x in "kv"}
        feeds["q"] = normal(1, 6, queries, 8)
        feeds["mask"] = np.where(np.tri(queries, 200, 200 - queries), 0, low).astype(np.float32)
        feeds["k"][0, 0, -1] *= 1e6  # Its scores outweigh a mask of -10,000.
        feeds["k"][0, 1, -1, 0] = np.nan if low == -1e4 else 0
        np.testing.assert_allclose(lib.run(feeds)[0], reference(model, feeds)[0], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [((2, 2, 7, 3), "float64", 1e-7), ((10, 1, 128, 128), "float16", 1e-3)],
)
def test_other_groups_and_types(shape, dtype, tolerance):
    layer = Layer(*shape, dtype, "llvm -vector-width=256")
    for queries, keys in (1, 3), (1, 600), (40, 250):
        layer.check(layer.feeds(queries, keys), tolerance)
