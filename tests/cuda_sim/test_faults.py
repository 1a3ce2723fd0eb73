"""The simulator can fail: each kind of broken kernel is caught."""

import numpy as np
import pytest

from tests.cuda_sim.kernels import load

pytestmark = pytest.mark.cuda

SOURCE = r"""
#define KERNEL(name) extern "C" __global__ void name(float* x, long long n)

// Thread 0 hands two values to the others, and barrier n is dropped.
KERNEL(broadcast) {
  __shared__ float slot[1];
  if (threadIdx.x == 0) slot[0] = 1;
  if (n != 1) __syncthreads();
  float sum = slot[0];
  if (n != 2) __syncthreads();
  if (threadIdx.x == 0) slot[0] = 2;
  __syncthreads();
  x[threadIdx.x] = sum + slot[0];
}
KERNEL(store) { x[n] = 1; }
KERNEL(read) { x[0] = x[n]; }
KERNEL(vector) { *(float4*)x = *(const float4*)(x + n); }
KERNEL(shared_index) {
  __shared__ float tile[64];
  if (threadIdx.x == 0) tile[n] = 1;
  __syncthreads();
  x[threadIdx.x] = tile[threadIdx.x];
}
template <class T> __device__ __forceinline__ T left_by_first_block() {
  __shared__ T slot[1];
  if (blockIdx.x == 0) slot[0] = 1;
  return slot[0];
}
KERNEL(first_block_writes) {
  __shared__ float slot[1];
  if (blockIdx.x == 0) slot[0] = 1;
  x[2 * blockIdx.x] = slot[0];
  x[2 * blockIdx.x + 1] = left_by_first_block<float>();
}
KERNEL(some_exit) { if (threadIdx.x < n) __syncthreads(); }
KERNEL(two_barriers) {
  if (threadIdx.x < n) __syncthreads();
  else __syncthreads();
}
KERNEL(some_shuffle) {
  if (threadIdx.x < n) x[threadIdx.x] = __shfl_xor_sync(0xffffffffu, 1.0f, 16);
}
KERNEL(shuffle_or_barrier) {
  if (threadIdx.x < n) x[threadIdx.x] = __shfl_xor_sync(0xffffffffu, 1.0f, 1);
  __syncthreads();
}
static __device__ float load_matrices(int offset) {
  __shared__ __align__(16) char rows[512];
  unsigned a, b, c, d, address = __cvta_generic_to_shared(rows) + threadIdx.x % 32 * 16 + offset;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(address));
  return a + b + c + d;
}
KERNEL(matrix_offset) { x[0] = load_matrices(n); }
KERNEL(matrix_of_some_lanes) { if (threadIdx.x < n) x[0] = load_matrices(0); }

// Two groups of copies. The first is read after mistake n, if any.
KERNEL(copy_async) {
  __shared__ float slots[128];
  x[threadIdx.x] = 3;
  for (int group = 0; group < 2; ++group) {
    unsigned address = __cvta_generic_to_shared(&slots[64 * group + threadIdx.x]);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, 4;"
                 :: "r"(address), "l"(x + threadIdx.x));
    if (n != 1) asm volatile("cp.async.commit_group;");
  }
  if (n == 2) asm volatile("cp.async.wait_group 2;");
  else asm volatile("cp.async.wait_group 1;");
  if (n != 3) __syncthreads();
  x[threadIdx.x] = slots[63 - threadIdx.x];
}
KERNEL(dynamic) {
  extern __shared__ float slots[];
  x[0] = slots[n];
}
"""
SIZE = 500
"""Floats in `x`. They end short of the guard page, since allocations are aligned to 256 bytes."""


@pytest.fixture
def launch(cuda, simulator):
    """Runs a kernel, and returns its fault and `x`."""

    def launch(name, n, blocks=1, threads=64, shared=0, allowed=None):
        x, result = cuda.mem_alloc(4 * SIZE), np.zeros(SIZE, np.float32)
        kernel = load(cuda, SOURCE).get_function(name)
        if allowed:
            kernel.set_attribute(cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, allowed)
        kernel(x, np.int64(n), grid=(blocks, 1), block=(threads, 1, 1), shared=shared)
        fault = simulator.take_fault()
        cuda.memcpy_dtoh(result, x)
        return fault, result

    return launch


@pytest.mark.parametrize(
    ("dropped", "wrong_in"), [(0, []), (1, ["reverse"]), (2, ["forward"])], ids=str
)
def test_a_dropped_barrier_gives_wrong_answers_in_one_order(launch, monkeypatch, dropped, wrong_in):
    for order in ("forward", "reverse"):
        monkeypatch.setenv("CUDA_SIM_ORDER", order)
        _, x = launch("broadcast", dropped)
        assert (x[:64] != 3).any() == (order in wrong_in)


@pytest.mark.parametrize("order", ["forward", "reverse"])
@pytest.mark.parametrize("dropped", [0, 1, 2])
@pytest.mark.parametrize("threads", [2, 64])
def test_the_sanitizer_names_a_race_in_any_order(launch, monkeypatch, order, dropped, threads):
    monkeypatch.setenv("CUDA_SIM_SANITIZE", "1")
    monkeypatch.setenv("CUDA_SIM_ORDER", order)
    fault, _ = launch("broadcast", dropped, threads=threads)
    assert "a race" in fault if dropped else fault == ""


@pytest.mark.parametrize(
    ("name", "good", "bad", "message"),
    [
        ("store", SIZE - 1, SIZE, "a store out of bounds"),
        ("store", 0, -1, "a store out of bounds"),
        ("store", 0, 512, "an access out of bounds"),
        ("read", 0, -5000, "an access out of bounds"),
        ("vector", 4, 2, "a misaligned access on line"),
        ("some_exit", 64, 32, "barrier divergence"),
        ("two_barriers", 64, 32, "barrier divergence"),
        ("some_shuffle", 32, 16, "takes no part"),
        ("shuffle_or_barrier", 32, 16, "warp divergence"),
        ("matrix_offset", 0, 8, "not aligned to 16 bytes"),
        ("matrix_offset", 0, 4096, "out of bounds of shared memory"),
        ("matrix_of_some_lanes", 32, 31, "takes no part in ldmatrix"),
    ],
)
def test_a_fault_names_the_kernel_and_the_cause(launch, name, good, bad, message):
    assert launch(name, good)[0] == ""
    fault, _ = launch(name, bad)
    assert fault.startswith(name)
    assert message in fault


@pytest.mark.parametrize(("name", "size"), [("read", SIZE), ("shared_index", 64)])
def test_the_sanitizer_knows_exact_bounds(launch, monkeypatch, name, size):
    monkeypatch.setenv("CUDA_SIM_SANITIZE", "1")
    assert launch(name, size - 1)[0] == ""
    assert "out of bounds" in launch(name, size)[0]


@pytest.mark.parametrize("mistake", range(4))
def test_an_asynchronous_copy_is_not_there_before_its_wait(launch, monkeypatch, mistake):
    _, x = launch("copy_async", mistake)
    assert (x[:64] == 3).all() == (mistake == 0)
    monkeypatch.setenv("CUDA_SIM_SANITIZE", "1")
    fault, _ = launch("copy_async", mistake)
    assert ("before the wait" in fault or "a race" in fault) if mistake else fault == ""


def test_dynamic_shared_memory_has_the_size_that_was_allowed_and_asked_for(cuda, launch):
    size = 64 << 10
    fault, x = launch("dynamic", size // 4 - 1, shared=size, allowed=size)
    assert fault == ""
    assert np.isnan(x[0])
    assert "out of bounds" in launch("dynamic", size // 4, shared=size, allowed=size)[0]
    for allowed in (None, size - 1, 1 << 20):
        with pytest.raises(cuda.Error, match="invalid"):
            launch("dynamic", 0, shared=size, allowed=allowed)


def test_device_memory_and_each_blocks_shared_memory_start_as_nan(launch):
    _, x = launch("first_block_writes", 0, blocks=2, threads=1)
    assert (x[:2] == 1).all()
    assert np.isnan(x[2:]).all()


@pytest.mark.parametrize("pointer", ["host", "freed"])
def test_a_bad_pointer_faults_later_and_for_good(cuda, simulator, pointer):
    host, device = np.zeros(1, np.float32), cuda.mem_alloc(4)
    address = host.ctypes.data if pointer == "host" else int(device)
    device.free()
    kernel = load(cuda, SOURCE).get_function("store")
    kernel(np.uintp(address), np.int64(0), block=(1, 1, 1))
    for call in (cuda.Context.synchronize, cuda.mem_get_info):
        with pytest.raises(cuda.Error, match="illegal address"):
            call()
    assert simulator.take_fault()
