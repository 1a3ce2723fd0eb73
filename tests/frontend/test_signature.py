import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from tests.frontend.graphs import Graph, fails_and_recovers, instructions
from tests.models import assert_close, normal, reference
from tilewright.runtime.program import program


def joined():
    g = Graph(a=("n", 3), b=("n", 3))
    g("Concat", "a", "b", axis=0)
    return g


def test_inputs_that_share_a_name_must_agree():
    g, other = joined(), normal(5, 3)
    message = r"'n' is 2 in input 'a' .* but 5 in input 'b' .* None for it in input_shapes"
    fails_and_recovers(g.compile(), g.feed(n=2), message, b=other)
    g.check(g.feed(n=2) | {"b": other}, input_shapes={"b": (None, 3)})


def test_a_size_in_input_shapes_fixes_every_dimension_of_that_name():
    lib = joined().check(joined().feed(n=4), input_shapes={"a": (4, 3)})
    assert [x.shape for x in (*lib.inputs, *lib.outputs)] == [(4, 3), (4, 3), (8, 3)]
    assert not any(call.dims for call in instructions(lib, program.Call))


def test_a_name_in_input_shapes_ties_dimensions():
    g = Graph(a=(None,), b=("?",))
    g("Concat", "a", "b", axis=0)
    feed = {"a": normal(2), "b": normal(3)}
    g.check(feed)
    with pytest.raises(tw.Error, match="dimension 'same' is 2 in input 'a'"):
        g.compile(input_shapes={"a": ["same"], "b": ["same"]}).run(feed)


def test_names_on_outputs_and_inner_values_are_not_trusted():
    g = Graph(x=("n", 3))
    g("Relu", g("Concat", "x", "x", axis=0))
    model = g.model()
    for value in (*model.graph.output, *model.graph.value_info):
        value.type.tensor_type.shape.dim[0].dim_param = "n"
    x = normal(2, 3)
    assert_close(tw.compile(model).run({"x": x}), [np.maximum(np.vstack([x, x]), 0)])


@pytest.mark.parametrize("keep_params_as_input", [False, True])
def test_an_initializer_that_input_shapes_names_is_fed(keep_params_as_input):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        g (float[3] x, float[1] gain) => (float[3] y) <float[1] gain = {2}> { y = Mul(x, gain) }""")
    feed = {"x": normal(3)}
    assert_close(tw.compile(model).run(feed), reference(model, feed))
    feed["gain"] = normal(1)
    lib = tw.compile(model, input_shapes={"gain": [1]}, keep_params_as_input=keep_params_as_input)
    assert_close(lib.run(feed), reference(model, feed))


def test_an_optional_input_is_fed_or_left_out():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        g (float[n] x, optional(float[n]) b) => (float[n] y) {
            has = OptionalHasElement(b)
            y = If (has) <
                then_branch = a () => (float[n] p) { e = OptionalGetElement(b) p = Add(x, e) },
                else_branch = b () => (float[n] q) { q = Neg(x) }>
        }""")
    feed = {"x": normal(3), "b": normal(3, seed=1)}
    assert_close(tw.compile(model).run(feed), reference(model, feed))
    del feed["b"]
    assert_close(tw.compile(model, input_shapes={"b": None}).run(feed), reference(model, feed))
    with pytest.raises(tw.Error, match="only an optional input can be left out"):
        tw.compile(model, input_shapes={"x": None})


def test_an_input_must_be_a_tensor():
    model = joined().model()
    model.graph.input[0].CopyFrom(
        helper.make_tensor_sequence_value_info("a", TensorProto.FLOAT, [])
    )
    with pytest.raises(tw.Error, match="input 'a' is not a tensor"):
        tw.compile(model)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"c": (1, 3)}, "input_shapes names 'c', but the inputs are 'a', 'b'"),
        ({"a": (1, 4)}, r"gives 'a' the shape \[1, 4\], but the model's is \['n', 3\]"),
        ({"a": (3,)}, r"gives 'a' the shape \[3\]"),
    ],
)
def test_input_shapes_must_suit_the_model(shapes, message):
    joined().refused(message, input_shapes=shapes)
