"""Sessions whose runs choose which inputs to feed, and with which ranks."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tilewright as tw
from tests.models import assert_close, normal
from tilewright import ort
from tilewright.compiler import driver

CHOICES = """
    <ir_version: 9, opset_import: ["" : 18]>
    g (float[n] x, float[k] gain, optional(float[n]) b) => (float[n] y) <float[1] gain = {2}> {
        has = OptionalHasElement(b)
        scaled = Mul(x, gain)
        y = If (has) <
            then_branch = a () => (float[n] p) { e = OptionalGetElement(b) p = Add(scaled, e) },
            else_branch = b () => (float[n] q) { q = Neg(scaled) }>
    }"""


def both(model, **options):
    data = model.SerializeToString()
    ours, theirs = ort.InferenceSession(data, **options), onnxruntime.InferenceSession(data)

    def described(session):
        groups = session.get_inputs(), session.get_overridable_initializers()
        return [[(x.name, x.type, x.shape) for x in group] for group in groups]

    assert described(ours) == described(theirs)
    return ours, theirs


@pytest.mark.parametrize("shapes", [None, {"b": None, "gain": ["k"]}])
def test_each_run_chooses_what_to_feed(shapes, monkeypatch):
    compiles, compile_model = [], driver.compile
    monkeypatch.setattr(
        driver, "compile", lambda *a, **k: compiles.append(a) or compile_model(*a, **k)
    )
    ours, theirs = both(onnx.parser.parse_model(CHOICES), input_shapes=shapes)
    gain, b = {"gain": normal(3, seed=1)}, {"b": normal(3, seed=2)}
    for more in ({}, b, gain, b | gain, {"b": None}, gain, b):
        feed = {"x": normal(3)} | more
        assert_close(ours.run(None, feed), theirs.run(None, feed))
    assert len(compiles) == 4
    with pytest.raises(tw.Error, match="missing input 'x'"):
        ours.run(None, b)


def test_an_old_model_has_no_initializer_to_feed():
    model = onnx.parser.parse_model("""
        <ir_version: 3, opset_import: ["" : 9]>
        g (float[3] x, float[1] gain) => (float[3] y) <float[1] gain = {2}> { y = Mul(x, gain) }""")
    ours, _ = both(model)
    with pytest.raises(tw.Error, match="unknown input 'gain'"):
        ours.run(None, {"x": normal(3), "gain": normal(1)})


def test_an_input_without_a_rank_may_have_any(caplog):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        g (float[] x) => (float[] y) { y = Flatten<axis = 4>(x) }""")
    ours, theirs = both(model)
    for x in (normal(2, 1, 2, 3), normal(2, 1, 2, 1, 1, 2, 3), np.ones((1, 2, 1, 2, 2)).tolist()):
        assert_close(ours.run(None, {"x": x}), theirs.run(None, {"x": x}))
    assert caplog.records
    assert all("again, since this run" in record.getMessage() for record in caplog.records)


def test_ranks_beyond_the_limit_are_compiled_when_a_run_has_them(caplog):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        g (float[a, b, c, d, e] x) => (float[] y) { y = Squeeze(x) }""")
    ours, theirs = both(model)
    for x in (normal(1, 2, 1, 2, 1), normal(1, 3, 1, 4, 1)):
        assert_close(ours.run(None, {"x": x}), theirs.run(None, {"x": x}))
    assert ["other ranks" in record.getMessage() for record in caplog.records] == [True]
