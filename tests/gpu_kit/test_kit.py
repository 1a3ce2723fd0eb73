"""The kit, on a stand-in for a GPU host: an environment with only what the docs ask of one."""

import os
import re
import subprocess
import sys

import pytest

from tests.conftest import require_module, require_tool
from tests.cuda_sim.pycuda_wheel import CONSTRAINTS
from tests.gpu_kit.__main__ import ROOT, TIMED_OUT
from tests.gpu_kit.build import build

HOST_HAS = """
    numpy ml_dtypes protobuf safetensors rich typer grpcio onnxruntime
    pytest pytest-xdist hypothesis cuda-bindings nvidia-cuda-nvrtc
"""


def test_a_step_that_runs_out_of_time_is_ended_with_all_that_it_started(capfd):
    # The pipe is at its end only when no process holds it. A shell's background job ignores SIGINT.
    script = """if True:
        import os, time
        from tests.gpu_kit.__main__ import run_until

        command = ["sh", "-c", "sleep 1000 & sleep 1000"]
        print(run_until(time.monotonic() + 0.2, command, dict(os.environ)))
    """
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, timeout=100)
    assert int(printed) == TIMED_OUT
    assert "ran out of time" in capfd.readouterr().err


@pytest.mark.slow
def test_a_host_with_no_index_runs_cuda_tests_from_the_kit(tmp_path):
    require_tool("g++")
    require_tool("micromamba")
    require_module("pycuda")
    kit, python = tmp_path / "kit", tmp_path / "host" / "bin" / "python"
    build(kit)
    assert sum(file.stat().st_size for file in kit.iterdir()) < 30e6

    clean = {name: x for name, x in os.environ.items() if not name.startswith("PYTHON")}
    subprocess.check_call([sys.executable, "-m", "venv", tmp_path / "host"])
    pip = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--constraint", CONSTRAINTS]
    subprocess.check_call([*pip, *HOST_HAS.split()], env=clean)
    # Some of NVIDIA's wheels make this a regular package, which hides the others' folders.
    (site,) = tmp_path.glob("host/lib/python*/site-packages")
    (site / "nvidia" / "__init__.py").touch()

    def step(*arguments):
        command = [python, "-m", "tests.gpu_kit", "--kit", kit, "--work", tmp_path, *arguments]
        offline = clean | {"PIP_NO_INDEX": "1"}
        done = subprocess.run(command, cwd=ROOT, env=offline, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert step("run", "tilewright", "--version").startswith("tilewright ")
    # All files are collected. The first test needs CUDA's headers, and the last the CPU's compiler.
    chosen = "loops_written_by_hand or launches_and_graphs or another_host or a_cpu_module_copies"
    printed = step("run", "pytest", "-m", "cuda", "-k", chosen, "--verbose")
    assert re.search(r"= \d+ passed", printed)
    assert re.search(r"a_cpu_module_copies.* PASSED", printed)
