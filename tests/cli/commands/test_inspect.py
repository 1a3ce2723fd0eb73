import json
from pathlib import Path

import numpy as np
import onnx

import tilewright as tw
from tests.models import make_model, node, normal

LAYERS = make_model(
    [node("MatMul", "x w", "a"), node("MatMul", "a v", "b"), node("Concat", "b b", "y", axis=0)],
    {"x": ("rows", 8)},
    {"w": normal(8, 32), "v": normal(32, 16)},
)


def inspect(tilewright, model, *more):
    onnx.save(model, "net.onnx")
    return json.loads(tilewright("inspect net.onnx --json", *more))


def test_a_model(tilewright):
    facts = inspect(tilewright, LAYERS)
    assert facts["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["rows", 8]}]
    assert facts["outputs"][0]["shape"] == ["rows * 2", 16]
    assert facts["open_dimensions"] == ["rows"]
    assert facts["weights"]["bytes_by_dtype"] == {"float32": 4 * (8 * 32 + 32 * 16)}
    assert facts["weights"]["largest"][0]["name"] == "v"
    assert facts["operators"] == {"MatMul": 2, "Concat": 1}
    assert (facts["unsupported"], facts["problem"]) == ({}, None)
    assert inspect(tilewright, LAYERS, "--input-shape=x=3,8")["outputs"][0]["shape"] == [6, 16]


def test_inputs_that_leave_a_choice(tilewright):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        g (float[] x, float[1] gain, optional(float[3]) b) => (float[] y) <float[1] gain = {2}>
        { s = Softmax<axis = 3>(x)  y = Mul(s, gain) }""")
    facts = inspect(tilewright, model)
    assert facts["initializer_inputs"] == [{"name": "gain", "dtype": "float32", "shape": [1]}]
    assert (facts["optional_inputs"], facts["other_ranks"]) == (["b"], [[5, 1]])
    assert "initializer gain: float32[1], fed if" in tilewright("inspect net.onnx")
    assert not inspect(tilewright, model, "--input-shape=gain=1")["initializer_inputs"]
    model.ir_version = 3
    assert not inspect(tilewright, model)["initializer_inputs"]


def test_a_model_that_cannot_be_compiled(tilewright):
    model = make_model([node("Relu", "x", "y")], {"x": (None, 3), "\x1b[2J": ("object", (1,))})
    assert "element type" in inspect(tilewright, model)["problem"]
    model.graph.node[0].op_type, model.graph.node[0].domain = "Guess", "org.example"
    assert inspect(tilewright, model)["unsupported"] == {"org.example.Guess": 1}
    printed = tilewright("inspect net.onnx")
    assert "unsupported operators: org.example.Guess (1×)" in printed
    assert "input x: float32[?, 3]" in printed
    assert "input \\x1b[2J: string[1]" in printed


def test_a_library_for_another_machine(tilewright):
    target = "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1"
    tilewright("compile model.onnx -o model.tar --target", target)
    printed = tilewright("inspect model.tar")
    assert f"target: {target} (aarch64-unknown-linux-gnu)" in printed
    assert "dotprod" in printed
    assert printed.splitlines()[-1].endswith("fused_matmul_relu")
    assert "leave out --target" in tilewright("inspect model.tar --opt-level 1", status=1)


def test_the_levels_of_a_library(tilewright):
    arm = "llvm -mtriple=aarch64-linux-gnu -mcpu="
    tilewright("compile model.onnx -o model.tar --target", target := f"{arm}generic,neoverse-n1")
    facts = json.loads(tilewright("inspect model.tar --json"))
    assert facts["target"] == target
    assert [x["target"] for x in facts["levels"]] == [f"{arm}neoverse-n1", f"{arm}generic"]
    printed = tilewright("inspect model.tar")
    assert "needs: neon\n" in printed
    assert printed.count("of packed weights") == 2
    assert "one CPU at a time" in tilewright(
        "compile model.onnx --emit tir --target", target, status=1
    )


def test_the_arena_is_what_a_run_uses(tilewright):
    arena = inspect(tilewright, LAYERS, "--opt-level=0", "--dim=rows=10")["arena"]
    calls = tw.compile(LAYERS, opt_level=0)["time_kernels"]({"x": normal(10, 8)}, 0).calls
    used = max(x.offset + x.size for call in calls for x in call.arguments if x.space == "arena")
    assert arena["exact"]
    assert used <= arena["bytes"] < used + 64


def test_an_arena_that_depends_on_data(tilewright):
    nodes = [node("Expand", "x shape", "wide"), node("Softmax", "wide", "y")]
    model = make_model(nodes, {"x": (1,), "shape": np.array([2, 3])})
    assert not inspect(tilewright, model, "--opt-level=0")["arena"]["exact"]


def test_mistakes(tilewright):
    Path("bad.so").write_text("text")
    assert "cannot load bad.so" in tilewright("inspect bad.so", status=1)
    assert "x.npy" in tilewright("inspect x.npy", status=1)
    assert "add --target" in tilewright("inspect model.onnx --dim rows=2", status=1)
