"""The C API on a GPU, in programs that have no Python. The checks themselves are in on_gpu.c."""

import ctypes.util
import os
import subprocess
from pathlib import Path

import pytest

from tests.conftest import require_tool
from tests.cuda_sim.environment import without_simulator
from tests.cuda_sim.folders import toolkit_folder
from tests.runtime import samples
from tilewright.runtime import native

pytestmark = pytest.mark.cuda

HERE = Path(__file__).parent
INCLUDE = native.compiler_flags()[0]


def build(source: str, program: Path, *arguments) -> Path:
    flags = ["-Wall", "-Wextra", "-Werror", INCLUDE, f"-I{toolkit_folder() / 'include'}"]
    folders = [f"-L{x}" for x in os.environ.get("LD_LIBRARY_PATH", "").split(":") if x]
    command = [require_tool("cc"), *flags, *folders, HERE / source, *arguments, "-o", program]
    subprocess.check_call(command)
    return program


def output(*command, base=os.environ, **variables: str) -> str:
    done = subprocess.run(command, env={**base, **variables}, capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def library(tmp_path_factory) -> Path:
    require_tool("cc")
    path = tmp_path_factory.mktemp("gpu") / "lookup.so"
    samples.lookup("cuda").export_library(path)
    return path


@pytest.fixture(scope="module")
def linked(library: Path) -> Path:
    return build("on_gpu.c", library.with_name("linked"), library, "-l:libcuda.so.1")


def test_a_linked_model_runs_queues_and_is_captured(linked) -> None:
    assert output(linked, "0").endswith(" bytes in use\n")


def test_a_later_and_second_gpu_and_nothing_leaks(linked, simulator) -> None:
    assert output(linked, "1", CUDA_SIM_DEVICES="2", CUDA_SIM_ARCH="90") == "0 bytes in use\n"


def test_a_gpu_that_cannot_load_the_code(linked, simulator) -> None:
    assert "is sm_75; compile it with" in output(linked, "0", CUDA_SIM_ARCH="75")
    printed = output(linked, "0", CUDA_SIM_ARCH="90", CUDA_SIM_DRIVER="12080")
    assert "PTX is from a later CUDA than the driver; update the driver, or compile" in printed


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_a_library_loads_with_no_driver(library, tmp_path) -> None:
    program = build("run_model.c", tmp_path / "run", library)
    printed = output(program, os.devnull, os.devnull, base=without_simulator())
    assert "libcuda.so.1 was not found; install NVIDIA's driver" in printed


@pytest.mark.slow
def test_an_opened_model_under_the_address_sanitizer(library, simulator, tmp_path) -> None:
    checking = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    flags = [*native.compiler_flags(), *checking, "-l:libcuda.so.1"]
    program = build("on_gpu.c", tmp_path / "opening", *flags)
    # The simulator never frees its own tables.
    assert output(program, "0", library, ASAN_OPTIONS="detect_leaks=0") == "0 bytes in use\n"
