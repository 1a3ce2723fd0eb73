"""The counts of sectors and bank conflicts, for kernels whose counts can be worked out by hand."""

import numpy as np
import pytest

from tests.cuda_sim.counters import Counts, take_counts
from tests.cuda_sim.kernels import load, run

pytestmark = pytest.mark.cuda

SOURCE = r"""
extern "C" __global__ void strided(const float* x, float* y, long long stride, long long start) {
  long long i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] = x[start + i * stride];
}

// Lane i skips the first i turns. The lanes that are left still read neighbours in each turn.
extern "C" __global__ void triangle(const float* x, float* y) {
  float sum = 0;
  for (int row = 0; row < 32; ++row)
    if (row >= threadIdx.x) sum += x[row * 32 + threadIdx.x];
  y[threadIdx.x] = sum;
}

template <class T> __device__ void through_shared(T* y, long long stride) {
  __shared__ T staged[1056];
  for (int i = threadIdx.x; i < 1056; i += 32) staged[i] = T{};
  __syncthreads();
  y[threadIdx.x] = staged[threadIdx.x * stride];
}
extern "C" __global__ void banks1(char* y, long long stride) { through_shared(y, stride); }
extern "C" __global__ void banks4(float* y, long long stride) { through_shared(y, stride); }
extern "C" __global__ void banks8(double* y, long long stride) { through_shared(y, stride); }
extern "C" __global__ void banks16(float4* y, long long stride) { through_shared(y, stride); }

// Each thread copies 16 bytes, and then names the piece `stride` pieces after its neighbour's.
extern "C" __global__ void modelled(const float* x, long long stride) {
  __shared__ __align__(16) float staged[1024];
  unsigned base = __cvta_generic_to_shared(staged), a, b, c, d;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, 16;"
               :: "r"(base + threadIdx.x * 16), "l"(x + threadIdx.x * 8));
  asm volatile("cp.async.commit_group;");
  asm volatile("cp.async.wait_group 0;");
  __syncthreads();
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(base + threadIdx.x * 16 * int(stride)));
}
"""


@pytest.fixture
def count(cuda, monkeypatch):
    monkeypatch.setenv("CUDA_SIM_COUNT", "2")
    module = load(cuda, SOURCE)
    take_counts()

    def count(name, *arguments, times=1, **sizes):
        for _ in range(times):
            run(cuda, module, name, *arguments, **sizes)
        return take_counts()[name]

    return count


def floats(size=4096):
    return np.arange(size, dtype=np.float32)


def test_sectors(count):
    # The store always uses all of its 4 sectors.
    for stride, start, used, sectors in [
        (1, 0, 128, 4),
        (1, 1, 128, 5),
        (2, 0, 128, 8),
        (100, 0, 128, 32),
        (0, 0, 4, 1),
    ]:
        counts = count("strided", floats(), floats(), stride, start)
        assert counts == Counts(1, 2, used + 128, 32 * (sectors + 4))


def test_sampled_blocks_stand_for_all_and_all_of_them_run(count):
    x, y = floats(), np.zeros(7 * 64, np.float32)
    counts = count("strided", x, y, 2, 0, times=3, grid=(7, 1, 1), block=(64, 1, 1))
    warps = 3 * 7 * 2
    assert counts == Counts(3, 2 * warps, 256 * warps, 384 * warps)
    assert counts.used_share == pytest.approx(2 / 3)
    np.testing.assert_array_equal(y, x[: 2 * len(y) : 2])


def test_lanes_that_skip_turns_stay_in_step(count):
    used, sectors = 4 * sum(range(1, 33)), 8 * (1 + 2 + 3 + 4)
    assert count("triangle", floats(), floats()) == Counts(1, 33, used + 128, 32 * (sectors + 4))


def test_bank_conflicts(count):
    for size, stride, passes in [
        (4, 1, 1),
        (4, 0, 1),
        (4, 2, 2),
        (4, 32, 32),
        (4, 33, 1),
        (1, 1, 1),
        (1, 8, 2),
        (8, 1, 2),
        (8, 2, 4),
        (16, 1, 4),
        (16, 8, 32),
        (16, 9, 4),
    ]:
        counts, fewest = count(f"banks{size}", floats(), stride), max(1, size // 4)
        filling = 33 * fewest
        assert (counts.fewest_passes, counts.passes) == (filling + fewest, filling + passes)


def test_asynchronous_copies_and_matrix_loads_are_counted(count):
    assert count("modelled", floats(), 1) == Counts(1, 1, 512, 1024, 4 + 4, 4 + 4)
    assert count("modelled", floats(), 8) == Counts(1, 1, 512, 1024, 4 + 4, 4 + 32)
