"""Attention for one query on a GPU, against NumPy in float64."""

import numpy as np
import pytest

import tilewright as tw
from tests.models import assert_close, make_model, node, normal

pytestmark = pytest.mark.cuda


def attention(q, k, v, mask):
    q, k, v = (x.astype(np.float64) for x in (q, k.repeat(2, 1), v.repeat(2, 1)))
    weights = np.exp(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])) * mask
    return weights @ v / np.maximum(weights.sum(3, keepdims=True), 1e-300)


def check(dtype, depth, queries, lengths, tolerance):
    """Compiles for open keys, and yields after each run."""
    cache = dtype, (2, 2, "keys", depth)
    inputs = {"q": (dtype, (2, 4, queries, depth)), "k": cache, "v": cache}
    inputs["mask"] = "bool", (2, 1, queries, "keys")
    lib = tw.compile(make_model([node("Attention", "q k v mask", "y")], inputs, opset=23), "cuda")
    for count, keys in lengths:
        feeds = {
            name: normal(2, heads, length, depth, seed=seed).astype(dtype)
            for seed, (name, heads, length) in enumerate(zip("qkv", (4, 2, 2), (count, keys, keys)))
        }
        feeds["mask"] = normal(2, 1, count, keys) < 1
        feeds["mask"][1, ..., :64] = False  # A whole block's keys, and at first all there are.
        assert_close(lib.run(feeds), [attention(**feeds).astype(dtype)], tolerance)
        yield


@pytest.mark.slow
def test_blocks_split_the_keys_and_read_whole_sectors(launched):
    runs = check("float32", 64, "queries", [(1, 1), (1, 64), (3, 70), (1, 700)], 1e-5)
    *_, several, long = (launched() for _ in runs)
    busiest = max(long, key=lambda function: long[function].traffic)
    assert busiest not in several
    assert long[busiest].used_share > 0.9
    assert long[busiest].conflict_overhead < 0.1


@pytest.mark.slow
@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize(("dtype", "depth"), [("float16", 80), ("float32", 7)])
def test_other_depths_have_no_race(dtype, depth, monkeypatch):
    monkeypatch.setenv("CUDA_SIM_SANITIZE", "1")
    assert len(list(check(dtype, depth, 1, [(1, 65), (1, 200)], 1e-3))) == 2
