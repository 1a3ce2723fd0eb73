"""The stand-in driver's limits, memory, streams and modules."""

import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.cuda_sim.environment import without_simulator
from tests.cuda_sim.folders import HERE
from tests.cuda_sim.kernels import compile_cuda, load, run

pytestmark = pytest.mark.cuda

SOURCE = """
extern "C" __global__ void increment(int* x) { atomicAdd(x, 1); }
extern "C" __global__ void __launch_bounds__(128) bounded(int* x) {
  __shared__ int tile[1024];
  tile[threadIdx.x] = 1;
  __syncthreads();
  *x = tile[0];
}
"""


@pytest.mark.parametrize(
    ("name", "allowed", "refused"),
    [
        ("increment", {"block": (1024, 1, 1)}, {"block": (1025, 1, 1)}),
        ("increment", {"block": (32, 32, 1)}, {"block": (32, 33, 1)}),
        ("increment", {"block": (1, 1, 64)}, {"block": (1, 1, 65)}),
        ("increment", {"grid": (1, 65535, 1)}, {"grid": (1, 65536, 1)}),
        ("increment", {"grid": (1, 1, 65535)}, {"grid": (1, 1, 65536)}),
        ("increment", {"grid": (65536, 1, 1)}, {"grid": (1 << 31, 1, 1)}),
        ("increment", {}, {"grid": (0, 1, 1)}),
        ("bounded", {"block": (128, 1, 1)}, {"block": (129, 1, 1)}),
        ("bounded", {"shared": 44 << 10}, {"shared": (44 << 10) + 1}),
    ],
)
def test_launch_limits(cuda, name, allowed, refused):
    kernel, x = load(cuda, SOURCE).get_function(name), cuda.mem_alloc(4)
    kernel(x, **{"block": (1, 1, 1)} | allowed)
    with pytest.raises(cuda.LogicError, match="invalid value"):
        kernel(x, **{"block": (1, 1, 1)} | refused)


@pytest.mark.parametrize("count", [0, 2])
def test_a_wrong_number_of_arguments_is_refused(cuda, count):
    with pytest.raises(cuda.Error):
        run(cuda, load(cuda, SOURCE), "increment", *[0] * count)


@pytest.mark.parametrize(
    ("arch", "kind", "device", "refusal"),
    [
        ("sm_80", "CUBIN", 86, None),
        ("sm_86", "CUBIN", 80, "no binary for gpu"),
        ("sm_80", "CUBIN", 90, "no binary for gpu"),
        ("sm_80", "PTX", 90, None),
        ("sm_90", "PTX", 80, "invalid ptx"),
        ("sm_90a", "PTX", 100, "invalid ptx"),
    ],
)
def test_architectures(cuda, monkeypatch, arch, kind, device, refusal):
    monkeypatch.setenv("CUDA_SIM_ARCH", str(device))
    assert cuda.Device(0).compute_capability() == divmod(device, 10)
    image = compile_cuda(SOURCE, arch, kind)
    if refusal:
        with pytest.raises(cuda.Error, match=refusal):
            cuda.module_from_buffer(image)
    else:
        x = np.zeros(1, np.int32)
        run(cuda, cuda.module_from_buffer(image), "increment", x)
        assert x == 32


def test_a_damaged_cubin_is_refused(cuda):
    with pytest.raises(cuda.Error, match="invalid image"):
        cuda.module_from_buffer(compile_cuda(SOURCE).replace(b"increment", b"decrement"))


def test_memory_runs_out_and_comes_back(cuda, monkeypatch):
    free, total = cuda.mem_get_info()
    monkeypatch.setenv("CUDA_SIM_MEMORY_MB", str((total - free >> 20) + 4))
    first = cuda.mem_alloc(5 << 19)
    with pytest.raises(cuda.MemoryError):
        cuda.mem_alloc(5 << 19)
    first.free()
    assert int(cuda.mem_alloc(5 << 19)) % 256 == 0


def test_a_copy_stays_within_its_allocation(cuda):
    with pytest.raises(cuda.LogicError, match="invalid value"):
        cuda.memcpy_htod(cuda.mem_alloc(8), bytes(9))


def test_work_is_not_done_until_something_waits_for_it(cuda):
    stream, device, host = cuda.Stream(), cuda.mem_alloc(4), cuda.pagelocked_zeros(1, np.int32)
    cuda.memset_d32_async(device, 7, 1, stream)
    cuda.memcpy_dtoh_async(host, device, stream)
    assert host == 0
    stream.synchronize()
    assert host == 7


@pytest.mark.parametrize(
    ("flags", "wait", "ordered"), [(0, False, True), (1, False, False), (1, True, True)]
)
def test_only_events_order_a_non_blocking_stream(cuda, flags, wait, ordered):
    stream, device, host = cuda.Stream(flags), cuda.mem_alloc(4), cuda.pagelocked_zeros(1, np.int32)
    cuda.memset_d32(device, 7, 1)
    if wait:
        stream.wait_for_event(cuda.Event().record())
    cuda.memcpy_dtoh_async(host, device, stream)
    stream.synchronize()
    assert (host[0] == 7) == ordered


def python(code, **options):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, cwd=HERE.parents[1], **options)


def test_a_cubin_from_another_process_loads(cuda):
    # No earlier run may have recorded this source.
    name = f"kernel_{np.random.default_rng().integers(1 << 62)}"
    source = f'extern "C" __global__ void {name}(int* x) {{ *x = 5; }}'
    code = "import sys; from tests.cuda_sim.kernels import compile_cuda; "
    cubin = python(f"{code}sys.stdout.buffer.write(compile_cuda({source!r}))", check=True).stdout
    x = np.zeros(1, np.int32)
    run(cuda, cuda.module_from_buffer(cubin), name, x)
    assert x == 5


def test_the_host_cannot_read_device_memory(cuda):
    code = (
        "import ctypes, resource, pycuda.autoinit, pycuda.driver as cuda\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "memory = cuda.mem_alloc(4)\n"
        "ctypes.string_at(int(memory), 4)"
    )
    assert python(code).returncode == -signal.SIGSEGV


def test_a_child_can_have_many_devices_or_none_or_no_simulator(cuda, monkeypatch):
    code = "import pycuda.driver as c; c.init(); print(c.Device.count(), c.Device(0).name())"
    monkeypatch.setenv("CUDA_SIM_DEVICES", "3")
    assert python(code).stdout.startswith(b"3 Tilewright simulated GPU")
    assert b"simulated" not in python(code, env=without_simulator()).stdout
    monkeypatch.setenv("CUDA_SIM_DEVICES", "0")
    assert b"no device" in python(code).stderr
