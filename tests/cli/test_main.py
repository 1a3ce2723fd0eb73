import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.cli.conftest import FEEDS, MODEL, Command
from tests.conftest import require_tool
from tests.models import assert_close, reference
from tilewright.cli.main import app


def assert_right_outputs(path: str) -> None:
    with np.load(path) as outputs:
        assert_close([outputs["y"]], reference(MODEL, FEEDS))


def test_run_a_model(tilewright: Command) -> None:
    assert "output y: float32[3, 5], min 0," in tilewright("run model.onnx -i x.npy -o y.npz")
    assert_right_outputs("y.npz")


@pytest.mark.parametrize("library", ["model.so", "model.tar"])
def test_compile_and_run_a_library(tilewright: Command, library: str) -> None:
    if library.endswith(".so"):
        require_tool("cc")
    tilewright(f"compile model.onnx -o {library}")
    tilewright(f"run {library} -i x=x.npy -o y.npz")
    assert_right_outputs("y.npz")
    assert "output y: float32[7, 5]" in tilewright(f"run {library} --input-shape x=7,?")


def test_outputs_to_a_device(tilewright: Command) -> None:
    assert "wrote /dev/null" in tilewright("run model.onnx -o /dev/null")
    reading, writing = os.pipe()
    tilewright(f"run model.onnx -i x.npy -o /dev/fd/{writing}")
    os.close(writing)
    with open(reading, "rb") as pipe:
        Path("y.npz").write_bytes(pipe.read())
    assert_right_outputs("y.npz")


def test_options_reach_the_compiler(tilewright: Command) -> None:
    line = "compile model.onnx -o model.tar --input-shape x=2,6 --opt-level 0 --target"
    tilewright(line, "llvm -jit=mcjit")
    lib = tw.load_module("model.tar")
    assert lib.inputs[0].shape == (2, 6)
    assert lib.artifact.machine.jit == "mcjit"
    assert list(lib.get_params()) == ["w"]  # At a higher level it would be packed and renamed.


def test_bench_on_random_inputs(tilewright: Command) -> None:
    printed = tilewright("bench model.onnx --dim rows=4 --seconds 0")
    assert "random input x: float32[4, 6]" in printed
    assert re.search(r"latency [\d.]+ ms \(median of 3 runs", printed)


def test_json_is_all_that_is_printed(tilewright: Command) -> None:
    compiled = json.loads(tilewright("compile model.onnx -o model.tar --json"))
    assert compiled["wrote"] == [{"path": "model.tar", "bytes": Path("model.tar").stat().st_size}]
    (output,) = json.loads(tilewright("run model.tar -i x.npy --json"))["outputs"]
    assert output["shape"] == [3, 5]
    assert output["max"] == pytest.approx(reference(MODEL, FEEDS)[0].max())
    timing = json.loads(tilewright("bench model.tar --seconds 0 --json"))
    assert timing["runs"] == 3
    assert 0 < timing["seconds"]["min"] <= timing["seconds"]["median"]


def test_json_has_null_for_what_is_not_finite(tilewright: Command) -> None:
    np.save("x.npy", np.full((1, 6), np.nan, np.float32))
    assert json.loads(tilewright("run model.onnx -i x.npy --json"))["outputs"][0]["mean"] is None


@pytest.mark.cuda
def test_a_simulated_gpu_gives_outputs_but_no_latency(tilewright: Command, simulator) -> None:
    tilewright("compile model.onnx -o model.tar --target cuda")
    tilewright("run model.tar -i x.npy -o y.npz")
    assert_right_outputs("y.npz")
    printed = tilewright("bench model.tar -i x.npy")
    assert "simulated" in printed
    assert "latency" not in printed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.onnx", "absent.onnx"),
        ("run absent.so", "absent.so"),
        ("run x.npy", "x.npy"),
        ("run model.so --opt-level 1", "leave out --target and --opt-level"),
        ("run model.onnx --target abacus", "abacus"),
        ("run model.onnx --input-shape x=3x6", "write NAME=1,3,224,224"),
        ("run model.onnx --input-shape z=3,6", "'z'"),
        ("run model.onnx --input-shape x=2,6 -i x.npy", "size 3 on axis 0, not 2"),
        ("run model.onnx -i x.npy -o x.npy", "x.npy is no name for"),
        ("run model.tar -o model.tar", "model.tar is no name for"),
        ("profile model.onnx --html model.onnx", "model.onnx is no name for"),
        ("profile absent.onnx --trace absent/t.json", "there is no folder absent"),
        ("bench model.onnx --dim rows", "write NAME=SIZE"),
        ("bench model.onnx --dim rows=2 -i x.npy", "leave it out"),
        ("compile model.onnx -o model.zip", "must end in .so or .tar"),
        ("compile model.tar -o model.so", "compiled already"),
    ],
)
def test_a_mistake_gets_one_line(tilewright: Command, line: str, message: str) -> None:
    (printed,) = tilewright(line, status=1).splitlines()
    assert printed.startswith("error: ")
    assert message in printed


def test_help_shows_no_type_beside_a_flag(tilewright: Command) -> None:
    for command in ("", *(x.name for x in app.registered_commands)):
        text = tilewright(f"{command} --help")
        assert "Show this message" in text
        assert "bool" not in text.lower(), text


@pytest.mark.parametrize(
    ("line", "answer"),
    [("--help", "bench"), ("compile --help", "library"), ("--version", "tilewright 0.")],
)
def test_help_imports_no_compiler(line: str, answer: str) -> None:
    script = Path(sysconfig.get_path("scripts"), "tilewright")
    command = [sys.executable, "-X", "importtime", script, *line.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in result.stderr.splitlines()}
    assert answer in result.stdout
    assert "typer" in imported
    assert not imported & {"xdsl", "onnx", "llvmlite"}
