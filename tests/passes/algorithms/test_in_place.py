"""A part of a concatenation is written once, in its place, and its other readers find it there."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontend.graphs import Graph, i64
from tests.models import assert_close, make_model, node, normal, reference
from tests.passes.ir import module_after
from tilewright.dialects import relax
from tilewright.passes.graph.merging import only_moves


def copies(model: onnx.ModelProto) -> int:
    """How many blocks only move elements from one parameter to another."""
    kernels = relax.KernelTable(module_after("tir-join-in-place", model))
    return sum(
        only_moves(block) and {block.store.buffer, block.store.loads[0].buffer} <= {*kernel.params}
        for kernel in map(kernels.kernel_of, kernels.calls())
        for block in kernel.blocks
        if not block.store.combiner
    )


def check(model: onnx.ModelProto, *shapes: tuple[int, ...]) -> None:
    lib = tw.compile(model)
    for shape in shapes:
        feed = {"x": normal(*shape)}
        assert_close(lib.run(feed), reference(model, feed))


def weights(**shapes: tuple[int, ...]) -> dict[str, np.ndarray]:
    return {k: normal(*v, seed=n, scale=0.1) for n, (k, v) in enumerate(shapes.items())}


def test_a_split_that_goes_on_to_a_concatenation():
    """YOLO's C2f block."""
    nodes = [
        node("Transpose", "x", "image", perm=[0, 3, 1, 2]),
        node("Conv", "image w0", "both"),
        node("Split", "both", "a b", axis=1, num_outputs=2),
        node("Conv", "b w1", "r", pads=[1] * 4),
        node("Add", "b r", "c"),
        node("Conv", "c w2", "d"),
        node("Concat", "a b c d", "all", axis=1),
        node("Conv", "all w3", "z"),
        node("GlobalMaxPool", "z", "y"),
    ]
    sizes = weights(w0=(64, 8, 1, 1), w1=(32, 32, 3, 3), w2=(16, 32, 1, 1), w3=(16, 112, 1, 1))
    model = make_model(nodes, {"x": ("n", "h", "w", 8)}, sizes)
    assert copies(model) == 0
    check(model, (1, 1, 1, 8), (2, 13, 7, 8), (1, 40, 33, 8))


def test_concatenations_inside_one_another():
    """DenseNet's block. The last concatenation is the model's output."""
    nodes = [
        node("MatMul", "x w0", "a"),
        node("MatMul", "a w1", "b"),
        node("Concat", "a b", "ab", axis=1),
        node("MatMul", "ab w2", "c"),
        node("Concat", "ab c", "y", axis=1),
    ]
    model = make_model(nodes, {"x": ("n", 8)}, weights(w0=(8, 40), w1=(40, 33), w2=(73, 35)))
    assert copies(model) == 0
    check(model, (0, 8), (1, 8), (301, 8))


@pytest.mark.parametrize("axis", [0, 1])
def test_every_part_has_other_readers(axis):
    nodes = [
        node("Softmax", "x", "a"),
        node("MatMul", "a w", "b"),
        node("Concat", "b a", "y", axis=axis),
        node("ArgMax", "b", "z", axis=1),
    ]
    model = make_model(nodes, {"x": ("n", 40)}, weights(w=(40, 40)), ["y", "z"])
    assert copies(model) == 0
    check(model, (1, 40), (77, 40))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("last", "outputs"),
    [
        (node("Concat", "b a", "z", axis=1), ["y", "z"]),
        (node("Concat", "a b", "z", axis=0), ["y", "z"]),
        (node("Concat", "a a", "z", axis=1), ["y", "z"]),
        (node("Flatten", "a", "z", axis=0), ["y", "z"]),
        (node("Neg", "a", "z"), ["y", "z", "a"]),
    ],
)
def test_a_part_that_is_also_needed_in_another_place(last, outputs):
    nodes = [
        node("Softmax", "x", "a"),
        node("LogSoftmax", "a", "b"),
        node("Concat", "a b", "y", axis=1),
        last,
    ]
    check(make_model(nodes, {"x": ("n", 40)}, outputs=outputs), (19, 40))


def test_the_other_part_is_a_weight():
    nodes = [
        node("Softmax", "x", "a"),
        node("Concat", "w a", "y", axis=0),
        node("LogSoftmax", "a", "z"),
    ]
    check(make_model(nodes, {"x": (256, 40)}, weights(w=(1, 40)), ["y", "z"]), (256, 40))


def test_a_copy_that_is_then_changed_leaves_its_source_alone():
    nodes = [
        node("Softmax", "x", "source"),
        node("Gather", "x at", "rows"),
        node("ScatterND", "source places rows", "changed"),
        node("Sub", "changed source", "y"),
    ]
    constants = {"at": np.array([0, 3]), "places": np.array([[1], [5]])}
    check(make_model(nodes, {"x": (8, 2048)}, constants), (8, 2048))


def test_a_part_that_another_part_is_computed_from():
    nodes = [node("Softmax", "x", "part"), node("Neg", "part", "other")]
    check(
        make_model([*nodes, node("Concat", "other part", "y", axis=0)], {"x": (50, 600)}), (50, 600)
    )


def test_a_scatter_inside_a_concatenation_leaves_its_source_alone():
    """Indices with no coordinates need no lookup, so this scatter is merged with the `Concat`."""
    g = Graph(x=(64, 256), updates=(1, 64, 256))
    source = g("Softmax", "x")
    changed = g("ScatterND", source, np.zeros((1, 0), np.int64), "updates")
    g("Mul", source, g("ReduceSum", g("Concat", changed, "x", axis=0), i64(0)))
    g.check()


def test_a_part_whose_place_is_known_only_after_it_is_made():
    g = Graph(x=(64, 256), y=(64, 256))
    part = g("Softmax", "x")
    chosen = g("Greater", g("ReduceMax", part, i64(1), keepdims=0), 0.04)
    count = g("Shape", g("NonZero", chosen), start=1)
    lengths = g("Concat", count, g("Sub", i64(64), count), axis=0)
    before, after = g("Split", "y", lengths, results=2)
    g("Concat", before, part, after, axis=0)
    g.check()
