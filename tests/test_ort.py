"""One script, run by ONNX Runtime and by Tilewright."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tilewright as tw
from tests.models import assert_close, make_model, node, normal
from tilewright import ort

MODEL = make_model(
    [node("MatMul", "x w", "y"), node("ArgMax", "y", "top", axis=1), node("Neg", "z", "minus")],
    {"x": ("n", 6), "z": ("float64", ("n",))},
    {"w": normal(6, 5)},
    outputs=["y", "top", "minus"],
)
onnx.helper.set_model_props(MODEL, {"labels": "cat dog"})
FEEDS = {"x": normal(3, 6), "z": np.arange(3.0)}


def script(runtime, model):
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = runtime.ExecutionMode.ORT_SEQUENTIAL
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    tensors = [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()]
    facts = tensors, session.get_providers(), session.get_modelmeta().custom_metadata_map
    results = [
        *session.run(None, FEEDS),
        *session.run([], FEEDS),
        *session.run(["top", "y"], input_feed=FEEDS),
        *session.run(None, {"x": FEEDS["x"].tolist(), "z": FEEDS["z"]}),
        *session.run(None, {**FEEDS, "z": np.arange(7.0)}),  # Both are `n`, and they differ.
    ]
    return facts, results


def test_a_script_switches_by_its_import():
    model = MODEL.SerializeToString()
    (facts, results), (want_facts, want) = (
        script(runtime, model) for runtime in (ort, onnxruntime)
    )
    assert facts == want_facts
    assert_close(results, want)


def test_a_library_and_the_thread_count(tmp_path):
    tw.compile(MODEL).export_library(tmp_path / "m.tar")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    session = tw.InferenceSession(tmp_path / "m.tar", sess_options=options)
    np.testing.assert_array_equal(session.run(["minus"], FEEDS), [-FEEDS["z"]])
    ((context, _),) = session.module.runner._idle[0]
    assert context.native.threads == 3
    with pytest.raises(tw.Error, match="dimension 'n' is 3"):
        session.run(None, {**FEEDS, "z": np.arange(7.0)})
    with pytest.raises(tw.Error, match="no output 'absent'"):
        session.run(["absent"], FEEDS)
    with pytest.raises(tw.Error, match="must be a list"):
        session.run("y", FEEDS)
    with pytest.raises(tw.Error, match="missing input 'z'"):
        session.run(None, {"x": FEEDS["x"]})
    with pytest.warns(UserWarning, match="'TensorrtExecutionProvider' is not available"):
        session = tw.InferenceSession(tmp_path / "m.tar", providers=["TensorrtExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.cuda
def test_the_cuda_provider():
    model, providers = MODEL.SerializeToString(), ort.get_available_providers()
    session = tw.InferenceSession(model, providers=providers)
    assert session.get_providers() == ["CUDAExecutionProvider"]
    assert_close(session.run(None, FEEDS), onnxruntime.InferenceSession(model).run(None, FEEDS))
    with pytest.raises(tw.Error, match="CUDA_VISIBLE_DEVICES"):
        tw.InferenceSession(model, providers=[(providers[0], {"device_id": 1})])
