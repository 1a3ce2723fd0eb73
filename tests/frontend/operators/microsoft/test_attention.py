import numpy as np
import pytest

from tests.frontend.graphs import kernels, on_both_targets, scalar
from tests.frontend.operators.microsoft.graphs import Microsoft, i32
from tests.frontend.operators.quantized.test_linear import integers, scales
from tests.models import normal

# Padding on the right, on the left, and a sequence that is all padding.
MASK = i32([1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0])


def is_fused(lib):
    return not any("softmax" in name for name in kernels(lib))


@pytest.mark.slow
def test_multi_head_attention(check):
    g = Microsoft(q=(3, 4, 16), k=(3, 5, 16), v=(3, 5, 24), split=(3, 2, 5, 8), lone=(3, 1, 16))
    g.inputs |= {"mask": MASK, "lengths": i32(5, 1, 3), "bias": (1, 2, 4, 5)}
    g("MultiHeadAttention", "q", "k", "v", normal(56), "mask", num_heads=2)
    g("MultiHeadAttention", "q", "k", "v", None, "lengths", "bias", num_heads=2, scale=0.2)
    g("MultiHeadAttention", "q", "split", "split", normal(48), num_heads=2)
    g("MultiHeadAttention", "q", "k", "v", num_heads=4, unidirectional=1)
    g("MultiHeadAttention", "lone", "k", "v", num_heads=4, unidirectional=1)
    assert is_fused(check(g, tolerance=5e-4))


@on_both_targets
def test_multi_head_attention_with_a_cache(check):
    g = Microsoft(x=("b", "s", 16), pk=("b", 2, "p", 8), pv=("b", 2, "p", 8))
    g.inputs["mask"] = "int32", ("b", "total")
    inputs = "x", "x", "x", normal(48), "mask", None, "pk", "pv"
    g("MultiHeadAttention", *inputs, num_heads=2, unidirectional=1, results=3)
    feeds = (g.feed(b=2, s=s, p=5 - s) | {"mask": MASK[:2]} for s in (5, 3, 1))
    check(g, *feeds, tolerance=5e-4)


@pytest.mark.slow
def test_packed_inputs_equal_separate_ones():
    g = Microsoft(qkv=(2, 5, 2, 3, 8), q=(2, 5, 16), kv=(2, 5, 2, 2, 8), k=(2, 5, 16), v=(2, 5, 16))
    for inputs in (["q", "k", "v"], ["qkv"], ["q", "kv"]):
        g("MultiHeadAttention", *inputs, num_heads=2)
    qkv = normal(2, 5, 2, 3, 8)
    feed = {name: qkv[:, :, :, k].reshape(2, 5, 16) for k, name in enumerate("qkv")}
    want, *packed = g.compile().run(feed | {"qkv": qkv, "kv": qkv[:, :, :, 1:]})
    np.testing.assert_allclose(packed, [want, want], atol=1e-5)


@pytest.mark.slow
def test_attention_with_its_projection(check):
    g = Microsoft(x=(3, 4, 12), past=(2, 3, 2, 1, 8), mask=MASK)
    g.inputs |= {"square": integers("int32", 3, 4, 4) % 2, "ends": i32(4, 3, 2, 1, 0, 1)}
    w, bias = normal(12, 48, scale=0.3), normal(48)
    g("Attention", "x", w, bias, "mask", "past", num_heads=2, unidirectional=1, results=2)
    g("Attention", "x", w, bias, "ends", num_heads=2, qkv_hidden_sizes=[12, 12, 24])
    g("Attention", "x", w, bias, "square", num_heads=4, mask_filter_value=-3.0)
    assert is_fused(check(g, tolerance=5e-4))


@pytest.mark.slow
def test_quantized_attention(check):
    g = Microsoft(x=integers("uint8", 2, 5, 12), lengths=i32(5, 2))
    weight, zeros = integers("int8", 12, 48) // 2, np.zeros(48, np.int8)
    inputs = weight, normal(48), 0.01, scales(48, size=0.01), "lengths", scalar(99, "uint8"), zeros
    g("QAttention", "x", *inputs, num_heads=2)
    check(g)


@pytest.mark.parametrize(
    ("op", "inputs", "options", "message"),
    [
        ("MultiHeadAttention", ["x", "x", "x"], {"num_heads": 3}, "16 elements into 3 heads"),
        ("MultiHeadAttention", ["x", "x", "x", normal(5)], {}, r"the bias has the shape \[5\]"),
        ("MultiHeadAttention", ["x", "x", "x", None, i32(1, 2, 3)], {}, "3 lengths does not suit"),
        ("MultiHeadAttention", ["x", "x", "x", None, None, None, "x"], {}, "go together"),
        ("Attention", ["x", normal(16, 48)], {"do_rotary": 1}, "do_rotary"),
    ],
)
def test_refusals(op, inputs, options, message):
    g = Microsoft(x=(2, 5, 16))
    g(op, *inputs, **{"num_heads": 2} | options)
    g.refused(message)
