"""Correct kernels give the right answers, in either thread order and under the sanitizer."""

import numpy as np
import pytest

from tests.cuda_sim.kernels import load, run

pytestmark = pytest.mark.cuda

SOURCE = r"""
#include <cuda_fp16.h>

extern "C" __global__ void __launch_bounds__(256) matmul(const float* __restrict__ a,
    const float* __restrict__ b, float* __restrict__ c, long long n) {
  __shared__ __align__(32) float left[256];
  __shared__ __align__(32) float right[256];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
  float sum = 0;
  for (long long k = 0; k < n; k += 16) {
    if (x % 4 == 0) *(float4*)&left[y * 16 + x] = *(const float4*)(a + row * n + k + x);
    right[y * 16 + x] = b[(k + y) * n + column];
    __syncthreads();
    #pragma unroll
    for (int i = 0; i < 16; ++i) sum = fmaf(left[y * 16 + i], right[i * 16 + x], sum);
    __syncthreads();
  }
  c[row * n + column] = sum;
}

extern "C" __global__ void shuffles(const long long* x, long long* sums, int* moved) {
  int t = threadIdx.x;
  long long sum = x[t];
  for (int m = 16; m; m /= 2) sum += __shfl_xor_sync(0xffffffffu, sum, m);
  sums[t] = sum;
  moved[3 * t] = __shfl_down_sync(0xffffffffu, t, 3, 8);
  moved[3 * t + 1] = __shfl_up_sync(0xffffffffu, t, 3, 8);
  moved[3 * t + 2] = __shfl_sync(0xffffffffu, t, 3, 8);
}

extern "C" __global__ void atomics(int* out, int* visits) {
  __shared__ int count;
  int t = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  int b = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  int id = b * blockDim.x * blockDim.y * blockDim.z + t;
  if (t == 0) count = 0;
  __syncthreads();
  atomicAdd(&count, 1);
  __syncthreads();
  if (t == 0) atomicAdd(out, count);
  atomicMax(out + 1, id);
  if (atomicCAS(out + 2, 0, 7) == 0) atomicAdd(out + 3, 1);
  visits[id] += 1;
}

extern "C" __global__ void convert(const __half* h, float* wide, const float* f, __half* narrow) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  wide[i] = __half2float(h[i]);
  narrow[i] = __float2half_rn(f[i]);
}
"""


@pytest.fixture(params=["forward", "reverse", "sanitized"])
def launch(request, cuda, monkeypatch):
    if request.param == "sanitized":
        monkeypatch.setenv("CUDA_SIM_SANITIZE", "1")
    else:
        monkeypatch.setenv("CUDA_SIM_ORDER", request.param)
    module = load(cuda, SOURCE)
    return lambda *arguments, **sizes: run(cuda, module, *arguments, **sizes)


def test_tiled_matmul(launch):
    a, b, c = np.random.default_rng(0).integers(-9, 9, (3, 48, 48)).astype(np.float32)
    launch("matmul", a, b, c, 48, grid=(3, 3, 1), block=(16, 16, 1))
    np.testing.assert_array_equal(c, a @ b)


def test_shuffles(launch):
    t = np.arange(64)
    x, sums, moved = t << 40, np.zeros(64, np.int64), np.zeros((64, 3), np.int32)
    launch("shuffles", x, sums, moved, block=(64, 1, 1))
    np.testing.assert_array_equal(sums, x.reshape(2, 32).sum(1).repeat(32))
    want = [np.where(t % 8 < 5, t + 3, t), np.where(t % 8 >= 3, t - 3, t), t // 8 * 8 + 3]
    np.testing.assert_array_equal(moved.T, want)


def test_atomics_in_three_dimensions(launch):
    threads = 24 * 42
    out, visits = np.zeros(4, np.int32), np.zeros(threads, np.int32)
    launch("atomics", out, visits, grid=(2, 3, 4), block=(7, 3, 2))
    assert out.tolist() == [threads, threads - 1, 7, 1]
    assert (visits == 1).all()


def test_every_half_widens_and_every_tie_rounds_to_even(launch):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        ties = (exact + np.roll(exact, 1)) / 2
        for floats in (ties, np.nextafter(ties, np.float32(np.inf)), exact * np.float32(1.0003)):
            widened, narrow = np.zeros_like(exact), np.zeros_like(halves)
            launch("convert", halves, widened, floats, narrow, grid=(256, 1, 1), block=(256, 1, 1))
            np.testing.assert_array_equal(widened, exact)
            np.testing.assert_array_equal(narrow, floats.astype(np.float16))
