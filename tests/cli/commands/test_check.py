import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.models import make_model, node, normal
from tilewright.compiler import pipeline
from tilewright.dialects import relax
from tilewright.frontend.building.node import OPERATORS
from tilewright.passes.graph.recognize import RecognizeLayers

BRANCHES = make_model(
    [
        node("MatMul", "x w", "a"),
        node("SplitToSequence", "a", "rows"),
        node("Tanh", "a", "b"),
        node("ConcatFromSequence", "rows", "c", axis=0),
        node("Sigmoid", "c", "d"),
        node("Neg", "b", "e"),
        node("Add", "d e", "y"),
    ],
    {"x": (2, 64)},
    {"w": normal(64, 16, scale=0.1)},
)


@pytest.fixture
def branches(tilewright):
    Path("folder").mkdir()
    model = onnx.ModelProto.FromString(BRANCHES.SerializeToString())
    onnx.save(model, "folder/net.onnx", save_as_external_data=True, location="net.data")
    return "folder/net.onnx"


def test_agreement(tilewright):
    printed = tilewright("check model.onnx -i x.npy")
    assert "output y agrees: relative error" in printed
    assert "agrees with ONNX Runtime" in printed


def test_the_cost_of_bfloat16(tilewright, branches):
    line, target = f"check {branches} --target", "llvm -precision=bfloat16"
    (cost,) = json.loads(tilewright(line, target, "--json"))["precision_costs"]
    assert cost["float32_error"] < 1e-6 < 1e-4 < cost["error"] < 1e-2
    assert "bfloat16 takes the relative error of y from" in tilewright(line, target)


def test_large_weights_inside_the_file(tilewright, monkeypatch):
    nodes = [node("MatMul", "x w", "a"), node("Tanh", "a", "b"), node("Neg", "b", "y")]
    onnx.save(make_model(nodes, {"x": (2, 256)}, {"w": normal(256, 256, scale=0.1)}), "large.onnx")
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "off")
    assert "agrees with" in tilewright("check large.onnx")
    monkeypatch.setitem(OPERATORS, "Tanh", lambda n, x: n.apply("erf", x))
    assert "diverges at Tanh" in tilewright("check large.onnx", status=3)


@pytest.mark.parametrize(("broken", "position"), [("Tanh", 2), ("Sigmoid", 4)])
def test_a_wrong_operator_is_named(tilewright, branches, monkeypatch, broken, position):
    monkeypatch.setitem(OPERATORS, broken, lambda n, x: n.apply("erf", x))
    report = json.loads(tilewright(f"check {branches} --json", status=3))
    found = report["divergence"]
    assert not report["agrees"]
    assert (found["node"].split()[0], found["position"]) == (broken, position)
    assert found["error_before"] < 1e-5 < found["differences"][0]["error"]
    assert (found["opt_level"], report["other_jumps"]) == (0, [])


@pytest.mark.parametrize(("fault", "blamed", "other"), [(0, "Tanh", "Sub"), (0.5, "Neg", "Tanh")])
def test_a_node_that_magnifies_an_error_is_not_blamed(
    tilewright, monkeypatch, fault, blamed, other
):
    """Tanh is off by less than the tolerance, which shows once most of its value cancels."""
    nodes = [
        node("Relu", "x", "a"),
        node("Tanh", "a", "b"),
        node("Abs", "b", "c"),
        node("Sub", "c a", "d"),
        node("Neg", "d", "y"),
    ]
    onnx.save(make_model(nodes, {"x": (4, 64)}), "cancels.onnx")
    np.save("small.npy", normal(4, 64, scale=0.03))
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "off")
    monkeypatch.setitem(OPERATORS, "Tanh", lambda n, x: n.apply("mul", n.apply("tanh", x), 1.00002))
    monkeypatch.setitem(OPERATORS, "Neg", lambda n, x: n.apply("mul", x, fault - 1))
    printed = tilewright("check cancels.onnx -i small.npy", status=3)
    assert f"diverges at {blamed} node" in printed
    assert f"also grows at {other} node" in printed
    assert printed.count("only magnifies") == 1


@pytest.mark.parametrize(
    ("inputs", "nodes", "blamed"),
    [
        (
            "float[3, 4] x",
            "q = Cast<to=17>(x)  t = Tanh(x)  b = Cast<to=1>(q)  y = Add(t, b)",
            "Tanh",
        ),
        (
            "float[3, 4] x",
            """s = SplitToSequence(x)
            m = SequenceMap<body = b (float[] i) => (float[] o) { o = Tanh(i) }>(s)
            y = ConcatFromSequence<axis=0>(m)""",
            "SequenceMap",
        ),
        (
            "float[n] x",
            """c = IsNaN(x)  any = ReduceMax<keepdims=0>(c)
            q = If (any) <then_branch = a () => (float[] p) { p = Flatten<axis=0>(x) },
                          else_branch = b () => (float[] r) { r = Neg(x) }>
            t = Tanh(q)  y = ReduceSum<keepdims=0>(t)""",
            "Tanh",
        ),
    ],
    ids=["8-bit floats", "a sequence", "a rank from data"],
)
def test_values_that_cannot_be_outputs_are_compared(tilewright, monkeypatch, inputs, nodes, blamed):
    text = f'<ir_version: 10, opset_import: ["" : 21]> g ({inputs}) => (float[] y) {{ {nodes} }}'
    onnx.save(onnx.parser.parse_model(text), "odd.onnx")
    monkeypatch.setitem(OPERATORS, "Tanh", lambda n, x: n.apply("erf", x))
    assert f"diverges at {blamed} node" in tilewright("check odd.onnx", status=3)


def test_the_level_of_a_faulty_pass_is_named(tilewright, monkeypatch):
    def drop_relus(self, context, module):
        for op in list(module.walk()):
            if isinstance(op, relax.ELEMENTWISE["relu"]):
                op.result.replace_all_uses_with(op.inputs[0])

    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "off")
    monkeypatch.setattr(RecognizeLayers, "apply", drop_relus)
    printed = tilewright("check model.onnx -i x.npy", status=3)
    assert "diverges at Relu" in printed
    assert "begins at opt_level 2" in printed


def test_a_fault_that_shows_only_while_a_value_is_no_output(tilewright, monkeypatch):
    """As a wrong fusion does: it drops a Relu whose operand nothing else needs."""
    imported = pipeline.import_model

    def import_wrongly(*arguments, **options):
        module = imported(*arguments, **options)
        for op in list(module.walk()):
            if isinstance(op, relax.ELEMENTWISE["relu"]) and op.inputs[0].has_one_use():
                op.result.replace_all_uses_with(op.inputs[0])
        return module

    monkeypatch.setattr(pipeline, "import_model", import_wrongly)
    printed = tilewright("check model.onnx -i x.npy", status=3)
    assert "diverges at Relu node 'Relu_y', number 2 of 2" in printed


def test_a_library_of_other_weights(tilewright):
    tilewright("compile model.onnx -o model.tar")
    assert "agrees with" in tilewright("check model.onnx --library model.tar")
    model = onnx.load("model.onnx")
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(normal(6, 5, seed=1), "w"))
    onnx.save(model, "model.onnx")
    assert "compiled afresh" in tilewright("check model.onnx --library model.tar", status=3)
    assert "--library model.tar" in tilewright("check model.tar", status=1)


def test_without_a_reference(tilewright, monkeypatch):
    model = onnx.load("model.onnx")
    model.ir_version = 99
    onnx.save(model, "new.onnx")
    assert "ONNX Runtime cannot run" in tilewright("check new.onnx", status=1)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install 'onnxruntime>=" in tilewright("check model.onnx", status=1)
