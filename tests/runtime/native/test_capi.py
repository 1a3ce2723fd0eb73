"""The C API in a program that is linked to no model. The checks themselves are in checks.c."""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests import models
from tests.conftest import require_module, require_tool
from tests.models import make_model, node, reference
from tests.runtime import samples
from tests.runtime.deployed import X86_LEVELS, dynamic, runs_released_files
from tilewright.runtime import native
from tilewright.runtime.files.problems import VERSION

HERE = Path(__file__).parent
COMMAND = Path(sys.executable).with_name("tilewright")
ODD_NAME = 'x "*/ %s ??/ \\n é\n1'
STRICT = ["-Wall", "-Wextra", "-Werror"]
FILE_ERROR, MACHINE_ERROR = 4, 5


def arithmetic(op: str) -> tw.Module:
    """`op` of any number of rows, and [10, 20]."""
    weights = {"w": np.array([10, 20], np.float32)}
    return tw.compile(make_model([node(op, [ODD_NAME, "w"], "y")], {ODD_NAME: ("n", 2)}, weights))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    require_tool("cc")
    folder = tmp_path_factory.mktemp("capi")
    arithmetic("Add").export_library(folder / "add.so")
    arithmetic("Mul").export_library(folder / "mul.so")
    return folder


@pytest.fixture(scope="module", params=["plain", pytest.param("asan", marks=pytest.mark.slow)])
def build(request, tmp_path_factory):
    """Builds a C file together with the C API, as the documentation says to."""
    command = [sys.executable, "-m", "tilewright", "c-flags"]
    flags = shlex.split(subprocess.check_output(command, text=True))
    if request.param == "asan":
        flags += ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

    def run_compiler(source: Path) -> Path:
        program = tmp_path_factory.mktemp(request.param) / source.stem
        subprocess.check_call([require_tool("cc"), *STRICT, source, *flags, "-o", program])
        return program

    return run_compiler


@pytest.fixture(scope="module")
def check(build):
    program = build(HERE / "checks.c")

    def run(*arguments):
        result = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    return run


@pytest.mark.parametrize("name", ["describes", "buffers", "refusals", "concurrent"])
def test_one_model(check, folder, name):
    check(name, folder / "add.so", ODD_NAME)


@pytest.mark.parametrize("name", ["one_pool", "shared_pool"])
def test_two_models(check, folder, name):
    check(name, folder / "add.so", folder / "mul.so")


def test_sizes_from_data(check, tmp_path):
    samples.nonzero().export_library(tmp_path / "m.so")
    check("sizes_from_data", tmp_path / "m.so")


def test_a_rank_that_varies(check, tmp_path):
    model = models.make_model([models.node("Squeeze", ["x"], ["y"])], {"x": ("n", 2)}, {}, ["y"])
    tw.compile(model).export_library(tmp_path / "m.so")
    check("varying_rank", tmp_path / "m.so")


def test_an_input_that_declares_no_rank(check, tmp_path):
    model = make_model([node("Neg", "x", "y")], {"x": ()})
    model.graph.input[0].type.tensor_type.ClearField("shape")
    tw.compile(model).export_library(tmp_path / "m.so")
    check("any_rank", tmp_path / "m.so")


@runs_released_files
@pytest.mark.parametrize("name", ["v1.so", "v2-levels.so"])
def test_a_released_file(check, name):
    check("released", HERE.parent / "files" / "released" / name)


@runs_released_files
@pytest.mark.parametrize("name", ["v1.so", "v2-levels.so"])
def test_a_released_file_runs_beside_a_new_one(check, folder, name):
    released = HERE.parent / "files" / "released" / name
    check("given_pool", released, folder / "add.so")
    check("given_pool", folder / "add.so", released)
    check("released_pool", released, folder / "add.so")
    check("released_pool", folder / "add.so", released)


@runs_released_files
@pytest.mark.slow
def test_several_levels_beside_a_released_file(check, tmp_path):
    nodes = [node("MatMul", "x w", "product"), node("Add", "product b", "y")]
    weights = {"w": models.normal(2, 2), "b": np.array([10, 20], np.float32)}
    lib = tw.compile(make_model(nodes, {"x": ("n", 2)}, weights), X86_LEVELS)
    lib.export_library(path := tmp_path / "m.so")
    released = HERE.parent / "files" / "released" / "v1.so"
    check("released_pool", released, path)
    check("released_pool", path, released)
    path.write_bytes(bytes(8).join(path.read_bytes().rsplit(weights["b"].tobytes(), 1)))
    check("open_fails", path, FILE_ERROR, "weights were altered")


def test_damaged_files(check, folder, tmp_path):
    data = (folder / "add.so").read_bytes()
    weight = np.array([10, 20], np.float32).tobytes()
    for damaged, message in [
        (b"", "not a shared library"),
        (data[:5000], "truncated"),
        (data[:-1], "truncated"),
        (data[:5000] + bytes([data[5000] ^ 1]) + data[5001:], "altered"),
        (data[:-32] + b"\xff" * 16 + data[-16:], "altered"),
        (bytes(8).join(data.rsplit(weight, 1)), "weights were altered"),
        (data[:-12] + bytes([VERSION + 1]) + data[-11:], f"format version {VERSION + 1}"),
    ]:
        (tmp_path / "m.so").write_bytes(damaged)
        check("open_fails", tmp_path / "m.so", FILE_ERROR, message)
    check("open_fails", tmp_path / "absent.so", FILE_ERROR, "No such file")


def test_libraries_that_cannot_run(check, folder, tmp_path):
    lib = tw.load_module(folder / "add.so")
    lib.remove_params().export_library(tmp_path / "m.so")
    check("open_fails", tmp_path / "m.so", FILE_ERROR, "without its 1 weights: 'w")
    machine = replace(lib.artifact.machine, features=(*lib.artifact.machine.features, "avx1024"))
    tw.Module.from_artifact(replace(lib.artifact, machine=machine)).export_library(
        tmp_path / "m.so"
    )
    check("open_fails", tmp_path / "m.so", MACHINE_ERROR, "lacks: avx1024;")


@runs_released_files
def test_a_cuda_library_of_version_1_is_refused(check):
    released = HERE.parent / "files" / "released" / "v1-cuda.so"
    check("open_fails", released, FILE_ERROR, "compiled for CUDA by a release with no C API")


def test_failed_compiles_say_why_and_leave_nothing(check, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("TILEWRIGHT_COMMAND", str(tmp_path / "absent"))
    check("compile_fails", "set TILEWRIGHT_COMMAND")
    monkeypatch.setenv("TILEWRIGHT_COMMAND", str(COMMAND))
    check("compile_fails", "ONNX")
    assert os.listdir(tmp_path) == []


def test_a_compile_removes_the_folder_of_a_killed_one_but_not_of_a_live_one(
    check, tmp_path, monkeypatch
):
    (folders := tmp_path / "folders").mkdir()
    monkeypatch.setenv("TMPDIR", str(folders))
    monkeypatch.setenv("TILEWRIGHT_COMMAND", str(command := tmp_path / "compiler"))
    # This stands in for the compiler. It has a second compile fail, and then kills its caller.
    command.write_text("""#!/bin/sh
        mkdir "$4.unfinished"
        TILEWRIGHT_COMMAND=false "$(readlink /proc/$PPID/exe)" compile_fails reason
        kill -KILL $PPID""")
    command.chmod(0o700)
    with pytest.raises(AssertionError):
        check("compile_fails", "")
    (left,) = folders.iterdir()
    assert sorted(os.listdir(left)) == ["log", "model.onnx", "model.so.unfinished"]
    monkeypatch.setenv("TILEWRIGHT_COMMAND", "false")
    check("compile_fails", "no reason")
    assert os.listdir(folders) == []


def test_a_compile_reads_the_tuning_log_of_the_environment(check, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_COMMAND", str(COMMAND))
    monkeypatch.setenv("TILEWRIGHT_TUNING_LOG", str(tmp_path / "absent.jsonl"))
    check("compile_fails", "cannot read the tuning log")


def test_the_example(build, tmp_path, monkeypatch):
    model, _ = dynamic()
    onnx.save(model, tmp_path / "m.onnx")
    monkeypatch.setenv("PATH", f"{COMMAND.parent}:{os.environ['PATH']}")
    program = build(HERE.parents[2] / "examples" / "embed.c")
    text = subprocess.check_output([program, tmp_path / "m.onnx", "x=4,6"], text=True)
    [want] = reference(model, {"x": ((np.arange(24, dtype="float32") % 17 - 8) / 8).reshape(4, 6)})
    values = re.search(r"output z \[4, 5\] (.*)", text)[1].split()
    np.testing.assert_allclose([float(value) for value in values], want[0], rtol=1e-4)
    assert re.search(r"[\d.]+ ms a run, on \d+ threads", text)


LAYOUT = """
#include "tilewright.h"
#include <stdio.h>
#define AT(field) (int)offsetof(DLTensor, field)
int main(void) {
  int facts[] = {(int)sizeof(DLTensor), AT(data), AT(device.device_type), AT(device.device_id),
    AT(ndim), AT(dtype.code), AT(dtype.bits), AT(dtype.lanes), AT(shape), AT(strides),
    AT(byte_offset), kDLCPU, kDLInt, kDLUInt, kDLFloat, kDLBfloat, kDLBool};
  for (size_t i = 0; i < sizeof facts / sizeof *facts; i++) printf("%d ", facts[i]);
}
"""


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "name"), [("cc", "layout.c"), ("c++", "layout.cc")])
def test_the_header_agrees_with_dlpack(tmp_path, compiler, name):
    require_module("tvm_ffi")
    dlpack = Path(importlib.util.find_spec("tvm_ffi").origin).parent / "include"
    answers = []
    for tail, flags in [("", []), ("#include <dlpack/dlpack.h>", ["-isystem", dlpack])]:
        (tmp_path / name).write_text(LAYOUT + tail + "\n")
        command = [require_tool(compiler), *STRICT, "-pedantic", native.compiler_flags()[0], *flags]
        subprocess.check_call([*command, name], cwd=tmp_path)
        answers.append(subprocess.check_output([tmp_path / "a.out"]))
    assert answers[0] == answers[1]
