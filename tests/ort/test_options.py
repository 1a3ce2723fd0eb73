"""ONNX Runtime's options, and its other everyday names."""

import logging
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from packaging.version import Version

import tilewright as tw
from tests.models import assert_close, make_model, node, normal
from tilewright import ort


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_every_attribute_has_onnx_runtimes_default(name):
    ours, theirs = (getattr(runtime, name)() for runtime in (ort, onnxruntime))
    attributes = [x for x in dir(theirs) if x[0] != "_" and not callable(getattr(theirs, x))]
    assert len(attributes) > 4
    for attribute in attributes:
        want = getattr(theirs, attribute)
        assert getattr(ours, attribute) == getattr(want, "value", want), attribute


def test_a_script_with_the_everyday_names():
    model = make_model([node("MatMul", "x z", "y")], {"x": ("n", "k"), "z": ("k", "m")})
    model.graph.input[1].type.tensor_type.shape.dim[1].denotation = "DATA_FEATURE"

    def script(runtime):
        runtime.disable_telemetry_events()
        options, run_options = runtime.SessionOptions(), runtime.RunOptions()
        options.add_free_dimension_override_by_name("k", 3)
        options.add_free_dimension_override_by_name("unused", 7)
        options.add_free_dimension_override_by_denotation("data_feature", 4)
        options.add_session_config_entry("key", "value")
        run_options.add_run_config_entry("own", "1")
        with pytest.raises(RuntimeError):
            options.get_session_config_entry("own")
        session = runtime.InferenceSession(model.SerializeToString(), options)
        session.set_providers(["CPUExecutionProvider"])
        with pytest.raises(Exception, match=r"(?i)(size|got:) 2"):
            session.run(None, {"x": normal(5, 2), "z": normal(2, 4)})
        facts = [
            [x.shape for x in session.get_inputs()],
            session.get_provider_options(),
            session.get_session_options().get_session_config_entry("key"),
            run_options.get_run_config_entry("own"),
        ]
        return facts, session.run(None, {"x": normal(5, 3), "z": normal(3, 4)}, run_options)

    (facts, got), (want_facts, want) = map(script, (ort, onnxruntime))
    assert facts == want_facts
    assert_close(got, want)
    assert Version(ort.__version__) > Version("1.17")


def test_the_severity_is_the_loggers_level(caplog):
    caplog.set_level(logging.NOTSET, "tilewright")  # So that it is restored afterwards.
    ort.set_default_logger_severity(3)
    assert logging.getLogger("tilewright.ort").getEffectiveLevel() == logging.ERROR
    with pytest.raises(tw.Error, match="use 0"):
        ort.set_default_logger_severity(5)


@pytest.mark.parametrize("provider", ["CPU", pytest.param("CUDA", marks=pytest.mark.cuda)])
def test_terminate_stops_a_loop_on_another_thread(provider):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        g (int64 turns, float[2] x) => (float[2] y) {
            y = Loop (turns, , x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w)
                { d = Identity(c)  w = Neg(v) }>
        }""")
    session = ort.InferenceSession(model.SerializeToString())
    session.set_providers([f"{provider}ExecutionProvider"])
    assert session.get_providers() == [f"{provider}ExecutionProvider"]
    assert provider == "CPU" or ort.get_device() == "GPU"
    x, errors, begun = normal(2), [], threading.Event()
    assert_close(session.run(None, {"turns": np.array(2), "x": x}), [x])

    class Watched:
        """Says when the run has got past its first look at the flag."""

        stop = False

        @property
        def terminate(self):
            answer = self.stop
            begun.set()
            return answer

    def endless():
        with pytest.raises(tw.Error, match="terminate") as caught:
            session.run(None, {"turns": np.array(1 << 47), "x": x}, watched)
        errors.append(caught)

    watched = Watched()
    (thread := threading.Thread(target=endless, daemon=True)).start()
    assert begun.wait(60)
    watched.stop = True
    thread.join(60)
    assert errors
    options, feed = ort.RunOptions(), {"turns": np.array(3), "x": x}
    options.terminate = True
    with pytest.raises(tw.Error, match="terminate"):
        session.run(None, feed, options)
    options.terminate = False
    assert_close(session.run(None, feed, options), [-x])
