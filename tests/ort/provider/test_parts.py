"""How a graph is divided. Nothing is compiled here."""

import numpy as np
import onnx
import pytest

from tests.models import make_model, node, normal
from tilewright.frontend.model.loading import Source
from tilewright.ort.provider.parts import Division

WEIGHTS = {"w": normal(4, 4), "q": np.ones((4, 4), np.int8), "step": np.float32(0.5)}


def foreign(inputs, output):
    return node("Mystery", inputs, output, domain="com.example")


def divide(nodes, outputs=None, types=(), batch=4, is_body=False):
    """Each value is a 4 × 4 matrix, unless `types` has another type for it."""
    model = make_model(nodes, {"x": (batch, 4)}, WEIGHTS, outputs)
    matrix = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, (4, 4))
    del model.graph.value_info[:]
    for name in ("x", *(name for n in nodes for name in n.output)):
        model.graph.value_info.add(name=name, type=dict(types).get(name, matrix))
    return Division(Source(model, None), is_body=is_body)


def results(division):
    return [[division.nodes[n].output[0] for n in part.nodes] for part in division.parts()]


def test_a_path_through_another_node_splits_a_part():
    nodes = [
        node("MatMul", "x w", "a"),
        foreign("a", "b"),
        node("MatMul", "b a", "c"),
        node("Relu", "a", "d"),
    ]
    first, second = divide(nodes, ["c", "d"]).parts()
    assert (first.nodes, first.inputs, first.outputs) == ((0, 3), ("x",), ("a", "d"))
    assert (second.nodes, second.inputs, second.outputs) == ((2,), ("b", "a"), ("c",))


def test_a_node_beside_a_part_does_not_split_it():
    nodes = [node("MatMul", "x w", "a"), foreign("x", "b"), node("Add", "a b", "c")]
    assert results(divide(nodes)) == [["a", "c"]]


def test_a_scrap_is_left_unless_it_is_the_whole_graph():
    division = divide([foreign("x", "a"), node("Relu", "a", "b"), foreign("b", "c")])
    assert results(division) == []
    assert "too little work" in division.left[1]
    assert results(divide([node("Relu", "x", "y")])) == [["y"]]
    assert results(divide([node("Relu", "x", "y")], is_body=True)) == []


def test_a_dequantized_weight_goes_with_its_reader():
    nodes = [
        node("DequantizeLinear", "q step", "ours"),
        node("DequantizeLinear", "q step", "theirs"),
        node("MatMul", "x w", "a"),
        foreign("a theirs", "b"),
        node("MatMul", "b ours", "c"),
    ]
    assert results(divide(nodes)) == [["a"], ["ours", "c"]]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None), "the rank of 'a'"),
        (onnx.helper.make_tensor_type_proto(onnx.TensorProto.STRING, [4]), "strings"),
        (onnx.helper.make_tensor_type_proto(onnx.TensorProto.INT4, [4]), "INT4"),
        (onnx.TypeProto(), "'a' is not a tensor"),
    ],
)
def test_a_part_begins_where_its_inputs_are_plain_tensors(kind, reason):
    nodes = [foreign("x", "a"), node("Identity", "a", "b"), node("MatMul", "b w", "c")]
    division = divide(nodes, types={"a": kind})
    assert results(division) == [["c"]]
    assert reason in division.left[1]


def test_a_part_ends_before_a_sequence_that_others_read():
    nodes = [node("MatMul", "x w", "a"), node("SequenceConstruct", "a a", "b")]
    assert results(divide(nodes, types={"b": onnx.TypeProto()})) == [["a"]]


@pytest.mark.parametrize(
    ("first", "batch", "want"),
    [(node("Relu", "x", "a"), 4, [4, 4]), (node("Relu", "x", "a"), "n", [0, 4]), (None, 4, [0, 0])],
)
def test_an_inner_size_is_trusted_only_if_it_follows_from_the_inputs(first, batch, want):
    division = divide([first or foreign("x", "a"), node("MatMul", "a w", "b")], batch=batch)
    division.left[0] = "as a test"
    (value,) = division.source_of(*division.parts()).model.graph.input
    assert [dim.dim_value for dim in value.type.tensor_type.shape.dim] == want


def test_the_sizes_of_a_compiled_result_are_trusted_where_they_are_the_declared_ones():
    division = divide([foreign("x", "a"), node("Relu", "a", "b"), node("MatMul", "b w", "c")])
    division.left[1] = "as a test"
    division.compiled["a"] = (5, 4)
    # The domain of a node that another provider has compiled is not imported.
    division.nodes[0].domain = "OtherExecutionProvider"
    (value,) = division.source_of(*division.parts()).model.graph.input
    assert [dim.dim_value for dim in value.type.tensor_type.shape.dim] == [0, 4]


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_can_run_with_each_part_as_one_node(seed):
    random = np.random.default_rng(seed)
    names, nodes = ["x", "w"], []
    for number in range(14):
        inputs = [str(x) for x in random.choice(names[-6:], 2)]
        op = random.choice(["MatMul", "Add", ""])
        nodes.append(node(op, inputs, f"v{number}") if op else foreign(inputs, f"v{number}"))
        names.append(f"v{number}")
    division = divide(nodes, names[-3:])
    steps = [(x.inputs, x.outputs) for x in division.parts()]
    steps += [(nodes[n].input, nodes[n].output) for n in division.left]
    ready = {"x", "w"}
    for _ in steps:
        ready |= {x for inputs, outputs in steps if ready.issuperset(inputs) for x in outputs}
    assert all(ready.issuperset(outputs) for _, outputs in steps)
    assert ready.issuperset(names[-3:])
