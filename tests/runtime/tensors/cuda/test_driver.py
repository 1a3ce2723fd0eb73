"""Machines with no driver, with other GPUs or with little memory, each in a process of its own."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.conftest import require_tool
from tests.cuda_sim.environment import without_simulator
from tests.models import make_model, node
from tests.runtime import samples
from tilewright.runtime.tensors.cuda.driver import architecture, bindings, checked, open_gpu

pytestmark = pytest.mark.cuda

PRELUDE = """
import sys, threading, numpy as np, tilewright as tw
lib = tw.load_module(sys.argv[1])
x = np.ones(4, "float32")
def attempt(action):
    try:
        print(action())
    except tw.Error as error:
        print(error)
def run(x=x):
    attempt(lambda: lib.run({"x": x})[0].tolist())
"""
RIGHT = "[1.0, 2.0, 3.0, 4.0]\n"


@cache
def scale(architecture: str) -> tw.Module:
    weights = {"w": np.arange(1, 5, dtype="float32")}
    model = make_model([node("Mul", "x w", "y")], {"x": (4,)}, weights)
    return tw.compile(model, f"cuda -arch={architecture}")


@pytest.fixture
def elsewhere(tmp_path: Path):
    """Runs a script with `lib` loaded, and gives what it prints. It must exit in silence."""

    def run(script: str, built_for: str = "", base=os.environ, **variables: str) -> str:
        scale(built_for or architecture()).export_library(tmp_path / "m.tar")
        command = [sys.executable, "-c", PRELUDE + script, tmp_path / "m.tar"]
        result = subprocess.run(
            command, env={**base, **variables}, capture_output=True, text=True, timeout=300
        )
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    return run


def test_without_a_driver_a_module_loads_and_exports(elsewhere, simulator, tmp_path) -> None:
    require_tool("cc")
    script = f"lib.export_library('{tmp_path}/m.so'); print(tw.enabled('cuda')); run()"
    hide = "import ctypes; ctypes.CDLL = lambda name, real=ctypes.CDLL: real(name + '.absent')\n"
    printed = elsewhere(hide + script, base=without_simulator())
    assert printed.startswith("False\nthe device cuda:0 is not available: there is no CUDA driver")
    assert tw.load_module(tmp_path / "m.so").run({"x": [1, 1, 1, 1]})[0].tolist() == [1, 2, 3, 4]


def test_weights_detach_without_touching_a_gpu(monkeypatch: pytest.MonkeyPatch) -> None:
    lib = tw.compile(samples.network_model(), "cuda", keep_params_as_input=True)
    monkeypatch.setattr("tilewright.runtime.cuda.context.open_gpu", None)
    _, params = tw.detach_params(lib)
    for got, want in zip(params["main"], samples.network_weights().values(), strict=True):
        np.testing.assert_array_equal(np.asarray(got), want)


def test_a_missing_package_is_named_with_its_extra(elsewhere) -> None:
    printed = elsewhere("sys.modules['pycuda'] = None; run()")
    assert "needs pycuda" in printed
    assert "the cuda extra, with `pip install " in printed


def test_no_device(elsewhere) -> None:
    printed = elsewhere("print(tw.cuda().exist); run()", CUDA_VISIBLE_DEVICES="")
    assert printed.startswith("False\nthe device cuda:0 is not available: the CUDA driver found no")


@pytest.mark.parametrize(
    ("gpu", "printed"),
    [
        ("86", RIGHT),  # The cubin.
        ("90", RIGHT),  # The PTX.
        ("75", "compile it with the target 'cuda -arch=sm_75'\n"),
    ],
)
def test_code_runs_on_later_gpus_only(elsewhere, simulator, gpu: str, printed: str) -> None:
    assert elsewhere("run()", "sm_80", CUDA_SIM_ARCH=gpu).endswith(printed)


def test_ptx_from_a_later_release_than_the_driver(elsewhere, simulator) -> None:
    printed = elsewhere("run()", "sm_80", CUDA_SIM_ARCH="90", CUDA_SIM_DRIVER="12080")
    assert "it is for CUDA 12.8, and the PTX is from CUDA 13." in printed
    assert printed.endswith("update the driver, or compile it with the target 'cuda -arch=sm_90'\n")


def test_a_second_gpu(elsewhere, simulator) -> None:
    script = """
there = tw.tensor(x, tw.cuda(1))
print(lib["main"](there)[0].device, tw.VirtualMachine(lib, tw.cuda(0))["main"](there)[0].device)
graph = tw.CudaGraphModule(lib["cuda_graph_create"](tw.cuda(1)))
graph.run(x=there.copyto(tw.cuda(0)))
run(graph.get_output(0))

# Libraries export only from their current device. That is the driver's, or PyTorch's own note.
import contextlib, types
from cuda.bindings import driver
class Picky:
    current = staticmethod(lambda: driver.cuCtxGetDevice()[1])
    __dlpack_device__ = there.__dlpack_device__
    def __dlpack__(self, **options):
        if self.current() is None or int(self.current()) != 1:
            raise BufferError("another device is current")
        return there.__dlpack__(**options)
class TorchTensor(Picky):
    current = staticmethod(lambda: noted[-1])
@contextlib.contextmanager
def device(index):
    yield noted.append(index)
    noted.pop()
noted, space = [0], types.SimpleNamespace
sys.modules["torch"] = space(Tensor=TorchTensor, cuda=space(device=device))
run(Picky())
run(TorchTensor())
"""
    printed = elsewhere(script, CUDA_SIM_DEVICES="2")
    assert printed == "cuda:1 cuda:0\n[1.0, 4.0, 9.0, 16.0]\n" + 2 * RIGHT


def test_idle_memory_is_given_up_before_running_out(elsewhere, simulator) -> None:
    script = """
def take(megabytes):
    return tw.empty(megabytes << 20, "uint8", "cuda")
for megabytes in (10, 11, 12):
    take(megabytes)
held = take(10)
attempt(lambda: take(10))
run()
"""
    refusal, result = elsewhere(script, CUDA_SIM_MEMORY_MB="16").splitlines(keepends=True)
    assert refusal.startswith(f"cuda:0 is out of memory: it has {6 << 20} of {16 << 20} bytes free")
    assert result == RIGHT


def test_a_process_exits_cleanly_whatever_its_threads_do(elsewhere) -> None:
    script = """
kept, running = [], threading.Event()
def forever():
    kept.append(tw.tensor(x, "cuda"))
    while True:
        lib.run({"x": x})
        running.set()
threading.Thread(target=forever, daemon=True).start()
running.wait()
run(kept[0])
"""
    assert elsewhere(script) == RIGHT


def test_a_module_that_first_ran_on_another_thread_is_unloaded_in_silence(elsewhere) -> None:
    script = """
import gc
(worker := threading.Thread(target=run)).start()
worker.join()
code = lib.code  # It outlives the module's contexts, as when `remove_params()` shares it.
del lib
gc.collect()
del code
"""
    assert elsewhere(script) == RIGHT


def test_the_context_is_the_primary_one_and_is_never_left_current() -> None:
    driver, gpu = bindings(), open_gpu(0)

    def current() -> int:
        return int(checked("get the context", driver.cuCtxGetCurrent()))

    before = current()
    with pytest.raises(tw.Error, match="out of range"):
        samples.lookup("cuda").run({"ids": [9]})
    assert current() == before
    primary = checked("retain the context", driver.cuDevicePrimaryCtxRetain(0))
    with gpu:
        assert current() == int(primary)
    driver.cuDevicePrimaryCtxRelease(0)


def test_executors_share_one_upload_and_free_it(elsewhere, simulator) -> None:
    script = """
from tilewright.runtime.tensors.cuda.driver import open_gpu
def used():
    with open_gpu(0):
        free, total = open_gpu(0).api.mem_get_info()
    return total - free
a, b = tw.tensor(x, "cuda"), tw.tensor(x, "cuda")
start = used()
graphs = [tw.CudaGraphModule(lib["cuda_graph_create"]()) for _ in range(3)]
for graph in graphs:
    graph.set_input_zero_copy(x=a)
    graph.set_output_zero_copy(y=b)
    graph.run()
print(used() - start)
del lib, graph, graphs
print(used() - start)
"""
    assert elsewhere(script) == "256\n0\n"
