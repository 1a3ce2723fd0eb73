import unittest

import numpy as np
import onnx.backend.test
import pytest

import tilewright as tw
from tests.models import make_model, node, normal
from tests.onnx_backend.node_suite import cases
from tilewright import onnx_backend

MODEL = make_model(
    [node("Sub", "a b", "a-b"), node("Neg", "a", "0")],
    {"a": ("n",), "b": ("n",)},
    outputs=["a-b", "0"],
)


def test_inputs_and_outputs_go_by_position_or_by_name():
    prepared, a, b = onnx_backend.prepare(MODEL), normal(3), normal(3, seed=1)
    for inputs in ([a, b], (a, b), {"b": b, "a": a}):
        outputs = prepared.run(inputs)
        np.testing.assert_array_equal(list(outputs), [a - b, -a])
        assert outputs["a-b"] is outputs[0]
        assert outputs["0"] is outputs[1]
    with pytest.raises(tw.Error, match=r"expected the 2 inputs \['a', 'b'\], but got 1"):
        prepared.run(a)


def test_options_reach_the_compiler():
    prepared = onnx_backend.prepare(MODEL, input_shapes={"a": [5]}, rtol=0.1)
    assert list(prepared.module.outputs[0].shape) == [5]
    with pytest.raises(tw.Error, match="opt_level must be"):
        onnx_backend.prepare(MODEL, opt_level=9)


def test_one_node_at_a_chosen_opset():
    x, softmax = np.zeros((1, 2, 2), np.float32), node("Softmax", "x", "y")
    assert onnx_backend.run_node(softmax, [x]).y.tolist() == [[[0.5] * 2] * 2]
    assert onnx_backend.run_node(softmax, [x], opset_version=11).y.tolist() == [[[0.25] * 2] * 2]
    clip = node("Clip", ["x", "", "high"], "y")
    assert (onnx_backend.run_node(clip, [x, np.float32(-1)]).y == -1).all()
    with pytest.raises(tw.Error, match="input 'x' has the element type"):
        onnx_backend.run_node(softmax, [np.array(["text"])])
    for odd in ([[1], [1, 2]], np.zeros(1, "M8[s]")):
        with pytest.raises(tw.Error, match="input 'x' is not an array of one of ONNX's types"):
            onnx_backend.run_node(softmax, [odd])
    with pytest.raises(tw.Error, match="an integer for opset_version"):
        onnx_backend.run_node(softmax, [x], opset_version="11")


def test_what_is_supported():
    assert onnx_backend.is_compatible(MODEL)
    assert not onnx_backend.is_compatible(make_model([node("Unheard", "x", "y")], {"x": (1,)}))
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("TPU")
    with pytest.raises(tw.Error, match="the device 'TPU' is not supported"):
        onnx_backend.prepare(MODEL, "TPU")


def test_the_module_is_a_backend_to_onnx_own_runner():
    assert "test_relu" in cases()  # This makes the data, and keeps its warnings away.
    tests = onnx.backend.test.BackendTest(onnx_backend).test_cases["OnnxBackendNodeModelTest"]
    result = unittest.TestResult()
    tests("test_relu_cpu").run(result)
    assert (result.testsRun, result.skipped, result.errors, result.failures) == (1, [], [], [])
