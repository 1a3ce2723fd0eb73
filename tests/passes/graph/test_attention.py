"""Attention in the forms that exporters write, against ONNX Runtime."""

import itertools
from collections.abc import Callable

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontend.graphs import kernels, on_both_targets
from tests.models import assert_close, check, make_model, node, normal, reference
from tests.passes.ir import module_after, operations_after
from tests.passes.networks import Graph, transformer_block
from tilewright.dialects import relax
from tilewright.dtypes import Array

LOWEST = float(np.finfo(np.float32).min)
INPUTS = {
    "q": ("batch", 2, "queries", 4),
    "k": ("batch", 2, "keys", 4),
    "v": ("batch", 2, "keys", 6),
    "bias": ("batch", 1, 1, "keys"),
    "seen": ("bool", ("queries", "keys")),
}


def _feeds(batch: int, queries: int, keys: int) -> dict[str, Array]:
    """The mask is causal, and hides every key from the first query."""
    seen = np.tri(queries, keys, keys - queries, bool)
    seen[0] = False
    shapes = {"q": (2, queries, 4), "k": (2, keys, 4), "v": (2, keys, 6), "bias": (1, 1, keys)}
    floats = {name: normal(batch, *s, seed=ord(name[0])) for name, s in shapes.items()}
    return floats | {"seen": seen}


# More keys than a block holds; whole tiles of queries and a rest; a single query.
FEEDS = [_feeds(2, 37, 200), _feeds(1, 1, 5), _feeds(1, 3, 96)]


def _turned(g: Graph, k: str = "k") -> str:
    return g.Transpose(k, perm=(0, 1, 3, 2))


def _dots(g: Graph) -> str:
    return g.MatMul("q", _turned(g))


def _guarded(g: Graph, weights: str, instead: float = 0.0) -> str:
    return g.Where(g.IsNaN(weights), instead, weights)


def _infinite_mask(g: Graph) -> str:
    return g.Where("seen", 0.0, -np.inf)


def torchscript_sdpa(g: Graph) -> str:
    dots = g.MatMul(g.Mul("q", 0.5**0.5), g.Mul(_turned(g), 0.5**0.5))
    return g.MatMul(_guarded(g, g.Softmax(g.Add(dots, _infinite_mask(g)), axis=-1)), "v")


def dynamo_sdpa(g: Graph) -> str:
    """The key is transposed at rank 3. With no guard, a query that sees no key gives NaN."""
    length = g.Shape("k", start=2, end=3)
    flat = g.Transpose(g.Reshape("k", g.Concat([-1], length, [4], axis=0)), perm=(0, 2, 1))
    key = g.Reshape(flat, g.Concat(g.Shape("k", end=2), [4], length, axis=0))
    dots = g.MatMul(g.Mul("q", 0.5**0.5), g.Mul(key, 0.5**0.5))
    return g.MatMul(g.Softmax(g.Add(dots, _infinite_mask(g)), axis=-1), "v")


def gpt2(g: Graph) -> str:
    """A query that sees no key weighs them all alike."""
    causal = g.Where("seen", g.Div(_dots(g), 2.0), LOWEST)
    return g.MatMul(g.Softmax(g.Add(causal, "bias"), axis=-1), "v")


def masked_fill(g: Graph) -> str:
    scores = g.Where(g.Not("seen"), -1e4, g.Mul(_dots(g), 0.5))
    return g.MatMul(g.Softmax(scores, axis=-1), "v")


def _merged(g: Graph, x: str) -> str:
    return g.Reshape(x, g.Concat([-1], g.Shape(x, start=2), axis=0))


def _merged_dots(g: Graph) -> str:
    return g.MatMul(g.Mul(_merged(g, "q"), 0.5), g.Transpose(_merged(g, "k"), perm=(0, 2, 1)))


def multihead_attention(g: Graph) -> str:
    """The batch and the heads are one axis."""
    return g.MatMul(g.Softmax(_merged_dots(g), axis=-1), _merged(g, "v"))


def clip(g: Graph) -> str:
    """As BART and Whisper do, it splits the heads from the batch only to add a mask."""
    scores = _merged_dots(g)
    apart = g.Concat(g.Shape("q", end=3), g.Shape("k", start=2, end=3), axis=0)
    for mask in (g.Where("seen", 0.0, -100.0), "bias"):
        scores = _merged(g, g.Add(g.Reshape(scores, apart), mask))
    return g.MatMul(g.Softmax(scores, axis=-1), _merged(g, "v"))


def deberta(g: Graph) -> str:
    """A bias for each head of each sample is added at rank 3, and a mask at rank 4."""
    positions = g.Tile(normal(2, 1, 4), g.Concat(g.Shape("q", end=1), [1, 1], axis=0))
    bias = g.MatMul(_merged(g, "q"), g.Transpose(positions, perm=(0, 2, 1)))
    apart = g.Concat(g.Shape("q", end=3), g.Shape("k", start=2, end=3), axis=0)
    scores = g.Add(g.Reshape(g.Add(_merged_dots(g), g.Mul(bias, bias)), apart), "bias")
    return g.MatMul(_merged(g, g.Softmax(scores, axis=-1)), _merged(g, "v"))


def converted_opset(g: Graph) -> str:
    scores = g.Add(_dots(g), "bias")
    return g.MatMul(g.Reshape(g.Softmax(g.Flatten(scores, axis=3)), g.Shape(scores)), "v")


def grouped_heads(g: Graph) -> str:
    def repeated(x: str, depth: int) -> str:
        expanded = g.Expand(g.Unsqueeze(x, [2]), [1, 1, 3, 1, 1])
        shape = g.Concat(g.Shape(x, end=1), [6], g.Shape(x, start=2, end=3), [depth], axis=0)
        return g.Reshape(expanded, shape)

    query = g.Concat("q", g.Neg("q"), g.Abs("q"), axis=1)
    dots = g.Mul(g.MatMul(query, _turned(g, repeated("k", 4))), 0.5)
    return g.MatMul(g.Softmax(g.Add(dots, "bias"), axis=-1), repeated("v", 6))


def _model(*forms: Callable[[Graph], str]) -> onnx.ModelProto:
    g = Graph()
    return g.model(INPUTS, *(form(g) for form in forms))


@pytest.mark.parametrize(
    "form",
    [
        *(torchscript_sdpa, dynamo_sdpa, gpt2, masked_fill, multihead_attention, grouped_heads),
        *(clip, converted_opset),
    ],
)
def test_a_form_is_recognized_and_right(form: Callable[[Graph], str]) -> None:
    model = _model(form)
    found = operations_after("relax-recognize-attention", model)
    assert (found["attention"], found["matmul"], found["softmax"]) == (1, 0, 0)
    # Level 2 runs the plain definition, and level 3 the online softmax.
    check(model, *FEEDS, opt_levels=[2, 3] if form in (torchscript_sdpa, gpt2) else [3])


def test_masks_are_added_under_different_groupings() -> None:
    model = _model(deberta)
    found = operations_after("relax-recognize-attention", model)
    assert (found["attention"], found["matmul"], found["softmax"]) == (1, 1, 0)
    check(model, *FEEDS, opt_levels=[3])


def _kernels(model: onnx.ModelProto) -> list[relax.CallTirOp]:
    module = module_after("relax-find-views", model)
    return [op for op in module.walk() if isinstance(op, relax.CallTirOp)]


def test_grouped_heads_are_not_repeated_in_memory() -> None:
    (call,) = (op for op in _kernels(_model(grouped_heads)) if "attention" in op.callee.data)
    assert {"k", "v"} <= {
        list(INPUTS)[x.index] for x in call.inputs if x in call.parent_block().args
    }


def test_a_block_is_a_few_kernels() -> None:
    model, _ = transformer_block()
    names = [op.callee.data for op in _kernels(model)]
    products = [name for name in names if "matmul" in name]
    assert len(products) == 2, "the query, key and value come from one product"
    assert "gelu" in products[1]
    assert len(names) <= 6, names


NEAR_MISSES: dict[str, Callable[[Graph], str]] = {
    "over queries": lambda g: g.MatMul(g.Softmax(_dots(g), axis=2), "v"),
    "scaled after the mask": lambda g: g.MatMul(
        g.Softmax(g.Mul(g.Add(_dots(g), "bias"), 3.0)), "v"
    ),
    "capped": lambda g: g.MatMul(g.Softmax(g.Tanh(_dots(g))), "v"),
    "another guard": lambda g: g.MatMul(
        _guarded(g, g.Softmax(g.Add(_dots(g), _infinite_mask(g))), 1.0), "v"
    ),
    "two fills": lambda g: g.MatMul(
        g.Softmax(g.Where(g.Less("bias", 0.0), g.Where("seen", _dots(g), -2.0), 1.0)), "v"
    ),
    "weights used again": lambda g: g.Concat(w := g.Softmax(_dots(g)), g.MatMul(w, "v"), axis=3),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name: str) -> None:
    assert operations_after("relax-recognize-attention", _model(NEAR_MISSES[name]))["softmax"] == 1


def test_near_misses_are_right() -> None:
    check(_model(*NEAR_MISSES.values()), *FEEDS, opt_levels=[3])


def test_a_half_precision_model_may_cast_around_its_softmax() -> None:
    g = Graph()
    weights = g.Softmax(g.Cast(_dots(g), to=onnx.TensorProto.FLOAT))
    g.MatMul(g.Cast(weights, to=onnx.TensorProto.FLOAT16), "v")
    feeds = {name: FEEDS[2][name].astype(np.float16) for name in "qkv"}
    model = g.model(feeds)
    assert operations_after("relax-recognize-attention", model)["attention"] == 1
    check(model, feeds, tolerance=3e-3, opt_levels=[3])


def test_projections_with_and_without_a_bias_merge() -> None:
    g = Graph()
    parts = [g.heads(g.linear("x", 8, n * 4, bias=n != 1), n, 4) for n in (3, 1, 2)]
    model = g.model({"x": (1, "length", 8)}, *parts)
    assert operations_after("relax-merge-products", model)["matmul"] == 1
    check(model, {"x": normal(1, 9, 8)}, opt_levels=[3])


def test_a_mask_whose_dimensions_have_other_names() -> None:
    model, feeds = transformer_block()
    lib = tw.compile(model, input_shapes={"x": (None, None, 8), "mask": (None, None)})
    assert any("attention" in kernel.name for kernel in lib.artifact.program.kernels)
    for mask in (feeds["mask"], feeds["mask"][:1], feeds["mask"][:, :1]):
        feed = feeds | {"mask": mask}
        assert_close(lib.run(feed), reference(model, feed))
    with pytest.raises(tw.Error, match="Add node"):
        lib.run(feeds | {"mask": feeds["mask"][:, :3]})
    # One key would broadcast against this mask, but then the values would be too few.
    with pytest.raises(tw.Error, match="MatMul node"):
        lib.run(feeds | {"x": feeds["x"][:, :1]})


@on_both_targets
@pytest.mark.parametrize("level", [2, 3])
def test_layers_with_keys_of_their_own_share_a_mask(level, target) -> None:
    nodes, inputs = [], {"x0": (1, 2, "queries", 4), "mask": (1, 1, "queries", "keys")}
    for n in range(3):
        inputs |= {f"k{n}": (1, 2, "keys", 4), f"v{n}": (1, 2, "keys", 4)}
        nodes += [
            node("Transpose", f"k{n}", f"t{n}", perm=(0, 1, 3, 2)),
            node("MatMul", f"x{n} t{n}", f"s{n}"),
            node("Add", f"s{n} mask", f"m{n}"),
            node("Softmax", f"m{n}", f"p{n}"),
            node("MatMul", f"p{n} v{n}", f"x{n + 1}"),
        ]
    model = make_model(nodes, inputs)
    lib = tw.compile(model, target, opt_level=level, equal_by_name=False)
    names = kernels(lib)
    assert sum("attention" in name for name in names) == 3
    assert len(names) <= 5, names  # The mask and the result are transposed once each.
    for queries, keys, own in itertools.product((1, 37), (1, 200), (False, True)):
        feeds = {"x0": normal(1, 2, queries, 4), "mask": normal(1, 1, queries, keys if own else 1)}
        for n in range(3):
            feeds[f"k{n}"] = normal(1, 2, keys, 4, seed=n + 1)
            feeds[f"v{n}"] = normal(1, 2, keys, 4, seed=n + 4)
        assert_close(lib.run(feeds), reference(model, feeds))


def test_as_many_keys_as_one_unrolled_step_and_an_open_batch():
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p"), node("MatMul", "p v", "y")]
    model = make_model(nodes, {"q": ("n", 1, 9), "k": ("n", 9, 4), "v": ("n", 4, 9)})
    check(model, {"q": normal(3, 1, 9), "k": normal(3, 9, 4), "v": normal(3, 4, 9)}, opt_levels=[3])
