"""`install()` and the commands, each in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.conftest import require_module
from tests.models import make_model, node, normal
from tilewright.ort.provider.patch import NAME

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cached_library")]

ROOT = Path(__file__).parents[3]
TILEWRIGHT = [sys.executable, "-m", "tilewright"]
CPU = "CPUExecutionProvider"


def output(*command, **variables):
    return subprocess.check_output(command, cwd=ROOT, env=os.environ | variables, text=True)


@pytest.fixture
def model(tmp_path):
    nodes = [node("MatMul", "x w", "a"), node("Inverse", "a", "y", domain="com.microsoft")]
    onnx.save(make_model(nodes, {"x": (4, 4)}, {"w": normal(4, 4)}), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_install_reaches_every_way_to_make_a_session_but_those_that_it_would_break(model):
    script = """if True:
        import json, sys, onnxruntime, tilewright.ort
        from onnxruntime import InferenceSession

        tilewright.ort.install(opt_level=1)
        tilewright.ort.install()
        path, cpu = sys.argv[1], "CPUExecutionProvider"
        shared, saving = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
        saving.optimized_model_filepath = path + ".optimized.onnx"
        default = InferenceSession(path)
        available = [x for x in onnxruntime.get_available_providers() if "Azure" not in x]
        print(json.dumps([x.get_providers() for x in (
            default,
            InferenceSession(path, shared, [cpu], [{}]),
            InferenceSession(path, sess_options=shared, providers=[(cpu, {})]),
            InferenceSession(path, providers=available),
            InferenceSession(path, None, available, [{}] * len(available)),
            InferenceSession(path, saving),
        )]))
    """
    providers = json.loads(output(sys.executable, "-c", script, model))
    assert providers == [[NAME, CPU]] * 5 + [[CPU]]


def test_exec_keeps_the_programs_arguments_status_and_own_startup_file(model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'own'")
    script = """if True:
        import os, sys, sitecustomize
        assert "onnxruntime" not in sys.modules
        import onnxruntime
        assert "tilewright" not in sys.modules
        library = os.environ["TILEWRIGHT_PROVIDER_LIBRARY"]
        onnxruntime.register_execution_provider_library("Tilewright", library)
        session = onnxruntime.InferenceSession(sys.argv[1])
        print(sitecustomize.MARK, sys.argv[2], session.get_providers()[0])
        sys.exit(3)
    """
    with pytest.raises(subprocess.CalledProcessError) as exit_:
        output(
            *(*TILEWRIGHT, "exec", "--", sys.executable, "-c", script, model, "--help"),
            PYTHONPATH=str(tmp_path),
        )
    assert (exit_.value.returncode, exit_.value.output) == (3, f"own --help {NAME}\n")


def test_claims_says_what_is_taken_and_why_not_the_rest(model):
    assert output(*TILEWRIGHT, "claims", model).splitlines() == [
        "Tilewright takes 1 of 2 nodes",
        "part 1: 1 MatMul",
        "left Inverse node 'Inverse_y': the operator com.microsoft.Inverse is not supported",
    ]


def test_claims_counts_a_local_function_once(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 18, "local" : 1]>
        g (float[4, 4] x) => (float[4, 4] y) { a = MatMul(x, x)  y = local.Squash(a) }
        <domain: "local", opset_import: ["" : 18]> Squash (p) => (q) { q = Tanh(p) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    assert output(*TILEWRIGHT, "claims", tmp_path / "model.onnx").splitlines() == [
        "Tilewright takes 2 of 2 nodes",
        "part 1: 1 MatMul, 1 Tanh",
    ]


@pytest.mark.parametrize("name", ["magika", "ddddocr", "rapidocr"])
def test_another_package_gives_its_usual_answer(name, tmp_path, private_compile_cache):
    require_module(name)
    command = [sys.executable, Path(__file__).with_name("applications.py"), tmp_path, name]
    usual = json.loads(output(*command))
    ours = json.loads(output(*TILEWRIGHT, "exec", "--", *command))
    assert set(ours["providers"]) == {NAME}
    plans = [json.loads(x.read_text()) for x in private_compile_cache.glob("*.json")]
    assert [(len(x["claims"]), x["left"]) for x in plans] == [(1, [])] * len(ours["providers"])
    assert ours["texts"] == usual["texts"] != []
    np.testing.assert_allclose(ours["numbers"], usual["numbers"], rtol=1e-3)


def test_a_sample_of_onnxs_node_tests():
    printed = output(sys.executable, "-m", "tests.ort.provider.node_suite", "--every", "20")
    assert "pass with our code" in printed
    assert "pass without" in printed
