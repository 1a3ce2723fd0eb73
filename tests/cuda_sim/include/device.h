// The CUDA C that NVRTC knows without any #include, for g++.
#pragma once

#include <math.h>
#include <string.h>

#include "counters.h"
#include "entry.h"
#include "ptx.h"
#include "simulator.h"

#define __CUDACC__ 1
#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one after another, so they can all use one copy. The driver finds it by its symbol.
#define __shared__ static __attribute__((used))

constexpr int warpSize = sim::kWarpSize;

// Vectors. The build checks every access against its type's alignment, as the hardware does.

#define SIM_VECTORS(name, T)                                                             \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                     \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };          \
  static __forceinline__ name##2 make_##name##2(T x, T y) { return {x, y}; }             \
  static __forceinline__ name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SIM_VECTORS(char, signed char)
SIM_VECTORS(uchar, unsigned char)
SIM_VECTORS(short, short)
SIM_VECTORS(ushort, unsigned short)
SIM_VECTORS(int, int)
SIM_VECTORS(uint, unsigned)
SIM_VECTORS(longlong, long long)
SIM_VECTORS(ulonglong, unsigned long long)
SIM_VECTORS(float, float)
SIM_VECTORS(double, double)

template <class T>
static __forceinline__ T __ldg(const T* address) { return *address; }

// Arithmetic that libm lacks.

#define SIM_MIN_MAX(T)                                             \
  static __forceinline__ T min(T a, T b) { return b < a ? b : a; } \
  static __forceinline__ T max(T a, T b) { return a < b ? b : a; }
SIM_MIN_MAX(int)
SIM_MIN_MAX(unsigned)
SIM_MIN_MAX(long)
SIM_MIN_MAX(unsigned long)
SIM_MIN_MAX(long long)
SIM_MIN_MAX(unsigned long long)
static __forceinline__ float min(float a, float b) { return fminf(a, b); }
static __forceinline__ float max(float a, float b) { return fmaxf(a, b); }
static __forceinline__ double min(double a, double b) { return fmin(a, b); }
static __forceinline__ double max(double a, double b) { return fmax(a, b); }

static __forceinline__ float __fdividef(float a, float b) { return a / b; }
static __forceinline__ float __frcp_rn(float x) { return 1.0f / x; }
// Macros, since some versions of glibc declare these names.
#define rsqrtf(x) (1.0f / sqrtf(x))
#define rsqrt(x) (1.0 / sqrt(x))
#define __expf expf
#define __logf logf

#define SIM_BIT_CAST(name, To, From)         \
  static __forceinline__ To name(From x) {   \
    To result;                               \
    __builtin_memcpy(&result, &x, sizeof x); \
    return result;                           \
  }
SIM_BIT_CAST(__float_as_uint, unsigned, float)
SIM_BIT_CAST(__uint_as_float, float, unsigned)
SIM_BIT_CAST(__float_as_int, int, float)
SIM_BIT_CAST(__int_as_float, float, int)
SIM_BIT_CAST(__double_as_longlong, long long, double)
SIM_BIT_CAST(__longlong_as_double, double, long long)

// Barriers and shuffles.

#define __syncthreads() sim::barrier(__LINE__)
#define __syncthreads_or(vote) sim::barrier_with_votes(__LINE__, vote)

static inline void __syncwarp(unsigned mask = sim::kWholeWarp) {
  sim::collective(mask, [](void* const*) {}, &mask, true);
}

static inline void __threadfence() {}
static inline void __threadfence_system() {}
[[noreturn]] static inline void __trap() { sim::fault(sim::Fault::launch_failed, "__trap()"); }

namespace sim {

static inline int lane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % kWarpSize;
}

template <class T>
struct Shuffle {
  T value;
  int source;
  T result;

  static void resolve(void* const* operands) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      Shuffle* self = static_cast<Shuffle*>(operands[lane]);
      if (!self) continue;
      Shuffle* other = static_cast<Shuffle*>(operands[self->source]);
      if (!other)
        fault(Fault::launch_failed, "lane %d shuffles from lane %d, which takes no part", lane,
              self->source);
      self->result = other->value;
    }
  }
};

template <class T>
static inline T shuffle(unsigned mask, T value, int source) {
  Shuffle<T> operand{value, source, value};
  collective(mask, Shuffle<T>::resolve, &operand, false);
  return operand.result;
}

}  // namespace sim

template <class T>
static inline T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  return sim::shuffle(mask, value, (sim::lane() & -width) | (source & (width - 1)));
}

template <class T>
static inline T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize) {
  int lane = sim::lane(), source = lane ^ (flip & (warpSize - 1));
  return sim::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane);
}

template <class T>
static inline T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  int lane = sim::lane();
  return sim::shuffle(mask, value, lane % width + delta < width ? lane + delta : lane);
}

template <class T>
static inline T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  int lane = sim::lane();
  return sim::shuffle(mask, value, lane % width >= delta ? lane - delta : lane);
}

// Atomics. Nothing preempts a simulated thread, and the race check must not see them.

#define SIM_ATOMIC(name, updated, ...)                                                   \
  template <class T>                                                                     \
  static __attribute__((no_sanitize("thread"))) T name(T* address, __VA_ARGS__) {        \
    T old = *address;                                                                    \
    *address = updated;                                                                  \
    return old;                                                                          \
  }
SIM_ATOMIC(atomicAdd, old + value, decltype(T()) value)
SIM_ATOMIC(atomicMax, max(old, value), decltype(T()) value)
SIM_ATOMIC(atomicMin, min(old, value), decltype(T()) value)
SIM_ATOMIC(atomicOr, old | value, decltype(T()) value)
SIM_ATOMIC(atomicExch, value, decltype(T()) value)
SIM_ATOMIC(atomicCAS, old == expected ? value : old, decltype(T()) expected, decltype(T()) value)
