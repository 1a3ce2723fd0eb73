import numpy as np
import pytest

import tilewright as tw
from tests.frontend.graphs import fails_and_recovers, kernels, on_both_targets, scalar
from tests.frontend.operators.microsoft.graphs import Microsoft, i32
from tests.models import normal

HEADS = {"num_heads": 4, "kv_num_heads": 2}
CACHE = "pk", "pv", "lasts", "total"
TABLES = np.cos(normal(12, 8)), np.sin(normal(12, 8))


def graph(**others):
    tensors = {"q": ("b", "s", 64), "k": ("b", "s", 32), "v": ("b", "s", 32)}
    cache = {"pk": ("b", 2, "p", 16), "pv": ("b", 2, "p", 16)}
    return Microsoft(**tensors, **cache, lasts=("int32", ("b",)), total=("int32", ()), **others)


def step(g, new, held, *lengths):
    feed = g.feed(b=len(lengths), s=new, p=held, t=max(lengths))
    return feed | {"lasts": i32(*lengths) - 1, "total": scalar(max(lengths), "int32")}


def steps(g):
    """A prompt, a second one, a token for sequences of unlike length, and one in a larger cache."""
    return step(g, 5, 0, 5, 5), step(g, 3, 4, 7), step(g, 1, 6, 7, 3), step(g, 1, 10, 4, 6)


@pytest.mark.slow
@on_both_targets
def test_prompts_and_tokens(check):
    g = graph(packed=("b", "s", 128), bias=(1, 4, "s", "t"))
    g("GroupQueryAttention", "q", "k", "v", *CACHE, *TABLES, **HEADS, do_rotary=1, results=3)
    options = {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 2, "scale": 0.1}
    g("GroupQueryAttention", "packed", None, None, *CACHE, *TABLES, **HEADS, **options, results=3)
    g("GroupQueryAttention", "q", "k", "v", *CACHE, None, None, None, "bias", **HEADS, results=3)
    names = kernels(check(g, *steps(g)))
    assert not [name for name in names if "softmax" in name]
    assert sum("min_reduce" in name for name in names) == 1


@pytest.mark.slow
def test_caps_sinks_and_given_positions(check):
    g = graph(positions=("int64", ("b", "s")))
    inputs = "q", "k", "v", *CACHE
    g("GroupQueryAttention", *inputs, **HEADS, softcap=1.5, smooth_softmax=1, results=3)
    g("GroupQueryAttention", *inputs, None, None, None, None, normal(4), **HEADS, results=3)
    g("GroupQueryAttention", *inputs, *TABLES, "positions", **HEADS, do_rotary=1, results=3)
    g("GroupQueryAttention", *inputs, **HEADS, causal=0, results=3)
    positions = np.array([[11, 0, 4]]), np.array([[2], [9]])
    check(g, *(feed | {"positions": x} for feed, x in zip(steps(g)[1:3], positions)))


def test_a_padded_prompt_and_lengths_out_of_range(check):
    g = graph()
    g.outputs = g(
        "GroupQueryAttention", "q", "k", "v", *CACHE, *TABLES, **HEADS, do_rotary=1, results=3
    )
    lib, padded = check(g, *steps(g)), step(g, 5, 0, 5, 3)
    alone = step(g, 3, 0, 3) | {name: padded[name][1:, :3] for name in "qkv"}
    np.testing.assert_allclose(lib.run(padded)[0][1:, :3], lib.run(alone)[0], atol=1e-5)
    good = step(g, 1, 6, 7, 3)
    fails_and_recovers(lib, good, "seqlens_k holds 7, but there are 7", lasts=i32(7, 2))
    fails_and_recovers(lib, good, "seqlens_k holds -1", lasts=i32(6, -1))
    fails_and_recovers(lib, good, "position 12 is out of range", **step(g, 1, 12, 13, 3))


@pytest.mark.slow
def test_head_norms_equal_norms_before_it():
    g = graph()
    weights = normal(16), normal(16, seed=1)

    def normed(x, weight):
        heads = g("Reshape", x, np.array([0, 0, -1, 16]), domain="")
        y = g("SimplifiedLayerNormalization", heads, weight, epsilon=1e-6, domain="")
        return g("Reshape", y, np.array([0, 0, -1]), domain="")

    g("GroupQueryAttention", "q", "k", "v", *CACHE, *[None] * 7, *weights, **HEADS)
    g("GroupQueryAttention", *map(normed, "qk", weights), "v", *CACHE, **HEADS)
    g.inputs = step(g, 3, 4, 7)
    np.testing.assert_allclose(*g.compile().run(g.inputs), atol=1e-5)


@on_both_targets
@pytest.mark.parametrize("new", [0, pytest.param("new", marks=pytest.mark.slow)])
def test_a_layer_that_shares_a_cache_and_adds_no_keys(check, new):
    g = graph()
    g.inputs |= {"k": ("b", new, 32), "v": ("b", new, 32)}
    options = {"do_rotary": 1, "local_window_size": 4, **HEADS}
    g("GroupQueryAttention", "q", "k", "v", *CACHE, *TABLES, **options, results=3)

    def feed(queries, keys, held, *lengths):
        sizes = {"lasts": i32(*lengths) - 1, "total": scalar(max(lengths), "int32")}
        return g.feed(b=len(lengths), s=queries, new=keys, p=held) | sizes

    feeds = [feed(5, 0, 5, 5, 5), feed(3, 0, 7, 7), feed(1, 0, 7, 7, 3), feed(1, 0, 10, 4, 6)]
    lib = check(g, *feeds, *([feed(3, 3, 4, 7)] if new else []))
    with pytest.raises(tw.Error, match="holds 6, but there are 6"):
        lib.run(feed(3, 0, 6, 7))
    if new:
        with pytest.raises(tw.Error, match="2 positions, but needs 3 or none"):
            lib.run(feed(3, 2, 5, 7))
