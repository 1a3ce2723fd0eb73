import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from tests.frontend.graphs import Graph, scalar
from tests.models import check, make_model, node, normal


def test_one_error_lists_every_missing_operator():
    g = Graph(x=(3, 3))
    inner = g.inner()
    branch = inner.returning(inner("ImageDecoder", "x"))
    g(
        "StringNormalizer",
        g("StringNormalizer", g("If", scalar(True), then_branch=branch, else_branch=branch)),
    )
    g("Relu", "x", domain="com.example")
    model = helper.make_model(
        helper.make_graph(
            g.nodes, "g", [], [onnx.ValueInfoProto(name=n) for n in ("StringNormalizer5", "Relu6")]
        )
    )
    with pytest.raises(tw.Error) as error:
        tw.compile(model)
    assert ": ImageDecoder (2×), StringNormalizer (2×), com.example.Relu (1×);" in str(error.value)


def test_nodes_may_be_unused_or_out_of_order():
    nodes = [node("Neg", "a", "y"), node("StringNormalizer", "x", "unused"), node("Relu", "x", "a")]
    (y,) = tw.compile(make_model(nodes, {"x": (2, 2)}, outputs=["y"])).run({"x": normal(2, 2)})
    np.testing.assert_array_equal(y, -np.maximum(normal(2, 2), 0))


def test_an_initializer_that_is_listed_as_an_input_is_a_constant():
    model = make_model([node("Add", "x w", "y")], {"x": (3,), "w": (3,)}, {"w": normal(3)})
    assert [x.name for x in tw.compile(model).inputs] == ["x"]


def test_local_functions_are_inlined():
    body = [node("Add", "a a", "twice"), node("Tanh", "twice", "b")]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    model = make_model([node("Identity", "x", "y")], {"x": (5,)})
    model.graph.node[0].CopyFrom(node("Squash", "x", "y", domain="local"))
    model.functions.append(helper.make_function("local", "Squash", ["a"], ["b"], body, opsets))
    model.opset_import.append(opsets[1])
    check(model, {"x": normal(5)})


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Relu", "ghost", "y")], "Relu node 'Relu_y': nothing produces its input 'ghost'"),
        ([node("Relu", "x", "z")], "nothing produces the output 'y'"),
        ([node("Relu", "a", "y"), node("Neg", "y", "a")], "the graph has a cycle"),
        ([node("Relu", "x", "y"), node("Neg", "x", "y")], "both produce 'y'"),
        ([node("Split", "x", "y y", num_outputs=2)], "'Split_y' produces 'y' twice"),
        ([node("Split", "x", "y z", num_outputs=1)], "num_outputs is 1, but it has 2 outputs"),
        ([node("BitShift", "x x", "y")], "the attribute 'direction' is missing"),
        ([node("LRN", "x", "y", size=0)], "'size' has 0, but must be at least 1"),
        ([node("Shape", "x", "s"), node("EyeLike", "s", "y")], "the input must have rank 2"),
        ([node("Size", "x", "s"), node("Concat", "x s", "y", axis=0)], "input must have rank 2"),
        ([node("Softmax", "x x", "y")], "Softmax node 'Softmax_y': it cannot have 2 inputs"),
        ([node("Relu", "x", "y z")], "only its first 1 outputs are supported"),
        ([node("Softmax", "x", "y", axis=0.5)], "the attribute 'axis' has the wrong type"),
        ([node("Constant", "", "y", value_string="a")], "strings are not supported"),
        ([node("Cast", "x", "y")], "Cast node 'Cast_y': the attribute 'to' is missing"),
        ([node("Cast", "x", "y", to=TensorProto.STRING)], "'Cast_y' has the element type STRING"),
        ([node("Transpose", "x", "y", perm=[0, 0])], "'Transpose_y': .* not a permutation"),
    ],
)
def test_malformed_graphs(nodes, message):
    model = make_model([node("Relu", "x", "y")], {"x": (2, 2)})
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    with pytest.raises(tw.Error, match=message):
        tw.compile(model)


def test_an_older_opset_is_accepted_if_its_operators_have_not_changed():
    model = make_model([node("Not", "x", "y")], {"x": ("bool", (2,))})
    model.opset_import[0].version = 1
    assert tw.compile(model).run({"x": np.array([True, False])})[0].tolist() == [False, True]


@pytest.mark.parametrize("opset", [6, 99])
def test_opsets_out_of_range(opset):
    model = make_model([node("Add", "x x", "y")], {"x": (2,)})
    model.opset_import[0].version = opset
    with pytest.raises(tw.Error, match=f"opset {opset}, but 7 to .* onnx.version_converter"):
        tw.compile(model)


@pytest.mark.parametrize(
    ("domain", "name", "remedy"),
    [
        ("ai.onnx.ml", "ZipMap", "convert it with .*'zipmap': False}, or run"),
        ("", "StringConcat", "run"),
        ("org.example", "Guess", "define them with tw.register_operator, or .* run"),
    ],
)
def test_the_remedy_for_a_missing_operator(domain, name, remedy):
    g = Graph(x=(2, 3))
    g("Relu", "x")
    model = g.model()
    model.graph.node[0].op_type, model.graph.node[0].domain = name, domain
    with pytest.raises(tw.Error, match=rf"{name} \(1×\); {remedy} .* tilewright.ort.install\(\)"):
        tw.compile(model)
