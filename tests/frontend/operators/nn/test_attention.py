import numpy as np
from onnx.reference import ReferenceEvaluator

from tests.frontend.graphs import Graph, fails_and_recovers, i64, kernels
from tests.models import assert_close, normal


def test_masks_and_heads():
    g = Graph(23, q=(2, 4, 5, 8), k=(2, 2, 7, 8), v=(2, 2, 7, 6), bias=(2, 1, 5, 7))
    g("Attention", "q", "q", "q", is_causal=1)
    g("Attention", "q", "k", "v", scale=0.2)
    g("Attention", "q", "k", "v", "bias", is_causal=1, scale=0.3)
    g("Attention", "q", "k", "v", g("Less", "bias", 0.5))
    lib = g.check()
    assert sum("attention" in name for name in kernels(lib)) == 4
    assert not any("matmul" in name for name in kernels(lib))


def test_cache_of_any_length():
    past = dict.fromkeys(("keys", "values"), ("n", 1, "past", 8))
    g = Graph(23, q=("n", "s", 24), k=("n", "s", 8), v=("n", "s", 8), **past, mask=("s", "total"))
    heads = {"q_num_heads": 3, "kv_num_heads": 1}
    g("Attention", "q", "k", "v", "mask", *past, **heads, is_causal=1, results=3, name="self")
    sizes = [(1, 9, 0), (2, 1, 40), (1, 20, 3)]
    feeds = [g.feed(n=n, s=s, past=past, total=past + s) for n, s, past in sizes]
    message = r"Attention node 'self': the mask \[1, 1, 9, 10\] is longer"
    fails_and_recovers(g.check(*feeds), feeds[0], message, mask=normal(9, 10))


def test_options_against_the_onnx_reference():
    g = Graph(25, q=(2, 2, 4, 8), k=(2, 2, 6, 8), lengths=i64(2, 5))
    qkv = "q", "k", "k"
    g("Attention", *qkv, None, None, None, "lengths", is_causal=1)
    g("Attention", *qkv, normal(4, 5), None, None, "lengths")
    g("Attention", *qkv, left_window_size=1, right_window_size=2)
    for mode in (1, 2, 3):
        g("Attention", *qkv, normal(4, 6), softcap=2.0, qk_matmul_output_mode=mode, results=4)
    want = ReferenceEvaluator(g.model()).run(None, g.feed())
    assert_close(g.compile().run(g.feed()), want)


def test_nan_in_a_query_is_not_taken_for_a_masked_row():
    g = Graph(23, q=(1, 1, 3, 4), k=(1, 1, 3, 4))
    g("Attention", "q", "k", "k", np.tri(3, k=-1, dtype=bool))
    feed = g.feed()
    feed["q"][0, 0, 2, 0] = np.nan
    want = np.stack([np.zeros(4), feed["k"][0, 0, 0], np.full(4, np.nan)])
    np.testing.assert_allclose(g.compile().run(feed)[0][0, 0], want, rtol=1e-6)


def test_rotary_embedding():
    g = Graph(23, x=(2, 3, "s", 8), flat=(2, "s", 16), angles=(2, "s", 4), at=("int64", (2, "s")))
    tables = normal(9, 4), normal(9, 4, seed=1)
    g("RotaryEmbedding", "x", *tables, "at", name="turn")
    g("RotaryEmbedding", "flat", *tables, "at", num_heads=2, interleaved=1)
    g("RotaryEmbedding", "x", normal(9, 2), normal(9, 2, seed=1), "at", rotary_embedding_dim=4)
    g("RotaryEmbedding", "x", g("Cos", "angles"), g("Sin", "angles"))
    feeds = [g.feed(s=s) | {"at": np.arange(2 * s).reshape(2, s) % 9} for s in (1, 7)]
    message = "RotaryEmbedding node 'turn': index 9 is out of range"
    fails_and_recovers(g.check(*feeds), feeds[0], message, at=i64(0, 9).reshape(2, 1))


def test_the_stage_of_the_scores_must_be_one_of_the_four():
    g = Graph(23, q=(1, 1, 3, 4))
    g("Attention", "q", "q", "q", qk_matmul_output_mode=-1, results=4)
    g.refused("qk_matmul_output_mode is -1, but must be from 0 to 3")
