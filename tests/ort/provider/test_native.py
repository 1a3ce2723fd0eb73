"""The provider against ONNX Runtime's real headers, which `make test-slow` fetches."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.conftest import require_file, require_tool
from tests.models import assert_close, make_model, node, normal, reference
from tilewright.ort.provider.library import SOURCES

pytestmark = pytest.mark.slow


@pytest.fixture
def headers():
    folder = Path(sys.prefix, "onnxruntime-cpp/include/onnxruntime/core/session")
    return require_file(folder / "onnxruntime_c_api.h").parent


def test_every_position_type_and_constant_is_the_real_one(headers, tmp_path):
    text = (SOURCES / "ort_api.h").read_text()
    lines = ['printf("%d\\n", ORT_API_VERSION);']
    for table, body in re.findall(r"^union (\w+) \{(.*?)^\};", text, re.DOTALL | re.MULTILINE):
        members = re.findall(r"\(\*(\w+)\)\(|(?:uint32_t|bool) (\w+)\)?;$", body, re.MULTILINE)
        lines += [f"MEMBER({table}, {pointer or number});" for pointer, number in members]
        if "ort_version_supported" in body:  # We allocate these, so their sizes must agree too.
            lines.append(f'printf("{table} %zu\\n", sizeof({table}));')
    assert len(lines) > text.count("  AT(")
    constants = re.findall(r"(\w+) = \d+", "".join(re.findall(r"enum \w+ \{(.*?)\}", text, re.S)))
    lines += [f'printf("{name} %d\\n", {name});' for name in constants]
    (source := tmp_path / "describe.cpp").write_text(
        "#include <cstddef>\n#include <cstdio>\n#include <typeinfo>\n#include HEADER\n"
        '#define MEMBER(T, x) printf(#x " %zu %s\\n", offsetof(T, x), typeid(((T *)0)->x).name())\n'
        "int main() {\n" + "\n".join(lines) + "\n}\n"
    )

    def described(header):
        command = [require_tool("g++"), "-std=c++14", "-w", f'-DHEADER="{header}"', source]
        subprocess.run([*command, "-o", tmp_path / "describe"], check=True)
        return subprocess.check_output(tmp_path / "describe", text=True).splitlines()

    assert described(SOURCES / "ort_api.h") == described(headers / "onnxruntime_c_api.h")


@pytest.fixture
def run(headers, library, tmp_path):
    """Runs `run_model.c` in `tmp_path`, with these arguments and environment variables."""
    (runtime,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    program = tmp_path / "run_model"
    source = Path(__file__).with_name("run_model.c")
    command = [require_tool("cc"), source, f"-I{headers}", runtime, f"-Wl,-rpath,{tmp_path}"]
    subprocess.run([*command, "-o", program], check=True)

    def run(*arguments, **variables):
        command = [program, library, *arguments]
        printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | variables)
        return [np.float32([printed.split()])]

    return run


X = np.float32([[1, 2, 3, 4]])


def test_a_c_program_compiles_a_model_and_later_runs_it_with_no_python(run, tmp_path):
    nodes = [node("MatMul", "x w", "a"), node("Softmax", "a", "y")]
    model = make_model(nodes, {"x": ("n", 4)}, {"w": normal(4, 300)})
    onnx.save(model, tmp_path / "model.onnx")
    want = reference(model, {"x": X})
    assert_close(run("model.onnx", "compiled.onnx"), want)
    assert_close(run("compiled.onnx", PATH="", PYTHONHOME="/no/such/folder"), want)


def test_a_c_program_replaces_a_weight(run, tmp_path):
    nodes = [node("MatMul", "x w", "a"), node("Max", "a floor", "y")]
    weights = {"w": normal(4, 8), "floor": np.float32([99])}
    onnx.save(make_model(nodes, {"x": ("n", 4)}, weights), tmp_path / "model.onnx")
    assert_close(run("model.onnx", ZERO="floor"), [np.maximum(X @ weights["w"], 0)])


def test_a_c_program_feeds_a_tensor_where_a_scalar_is_declared(run, tmp_path):
    """ONNX Runtime lets that pass, so the part is compiled again, here without a cache."""
    model = make_model([node("Mul", "x w", "y")], {"x": ()}, {"w": normal(4)})
    onnx.save(model, tmp_path / "model.onnx")
    (temporary := tmp_path / "temporary").mkdir()
    got = run("model.onnx", TILEWRIGHT_CACHE_DIR="off", TMPDIR=str(temporary))
    assert_close(got, [X * normal(4)])
    assert not list(temporary.glob(".tilewright-*"))
