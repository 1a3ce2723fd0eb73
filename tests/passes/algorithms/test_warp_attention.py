"""Attention on a GPU, against NumPy in float64."""

import re

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.frontend.graphs import Graph
from tests.models import normal

pytestmark = pytest.mark.cuda

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32}


def reference(q, k, v, seen=True):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    scores = np.where(seen, q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def check(dtype, options, tolerance, queries=70, keys=150, depth=24, width=40):
    """No tile divides these sizes. Returns the tensor-core functions that the kernel calls."""
    shapes = {"q": (queries, depth), "k": (keys, depth), "v": (keys, width)}
    feeds = {
        name: normal(1, 2, *shape, seed=n).astype(TYPES[dtype])
        for n, (name, shape) in enumerate(shapes.items())
    }
    # Some queries see no key in the first blocks.
    feeds["seen"] = np.arange(keys) >= np.linspace(0, keys - 1, queries)[:, None]
    # Each of these may spoil only its own row or column of its own head.
    feeds["q"][0, 0, -1, 0] = feeds["v"][0, 1, 0, 1] = np.nan
    g = Graph(23, **{name: (x.dtype.name, x.shape) for name, x in feeds.items()})
    g("Attention", *feeds)
    lib = tw.compile(g.model(), f"cuda {options}")
    (got,), want = lib.run(feeds), reference(**feeds)
    np.testing.assert_allclose(got.astype(np.float64), want, rtol=0, atol=tolerance)
    return set(re.findall(r"tw_mma_(\w+)\(&", lib.get_source()))


@pytest.mark.parametrize(
    ("dtype", "options", "instructions", "tolerance"),
    [
        ("float16", "", {"f16_f16"}, 2e-3),
        ("float32", "-precision=tf32", {"tf32_tf32"}, 3e-3),
        pytest.param("bfloat16", "", {"bf16_bf16"}, 2e-2, marks=pytest.mark.slow),
        pytest.param("bfloat16", "-arch=sm_75", set(), 2e-2, marks=pytest.mark.slow),
    ],
)
def test_both_products_run_on_tensor_cores(dtype, options, instructions, tolerance):
    assert check(dtype, options, tolerance) == instructions


@pytest.mark.slow
@pytest.mark.usefixtures("simulator")
def test_wide_heads_have_no_race_and_no_overrun(monkeypatch):
    monkeypatch.setenv("CUDA_SIM_SANITIZE", "1")
    assert check("float16", "", 2e-3, queries=20, keys=70, depth=136, width=250)


@pytest.mark.slow
def test_many_like_keys_stay_accurate():
    """The last key raises the maximum, so the sums of the earlier groups have to be scaled."""
    g = Graph(23, q=(1, 1, 2, 4), k=(1, 1, "n", 4), v=(1, 1, "n", 4))
    g("Attention", "q", "k", "v")
    q, k = np.ones((1, 1, 2, 4), np.float32), np.zeros((1, 1, 100_000, 4), np.float32)
    v = k + np.float32([0.1, 0.3, 0.7, 0.9])
    k[:, :, -1], v[:, :, -1] = 4, 2
    (got,) = tw.compile(g.model(), "cuda").run({"q": q, "k": k, "v": v})
    np.testing.assert_allclose(got, reference(q, k, v), rtol=2e-5)
