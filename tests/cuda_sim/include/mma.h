// nvcuda::wmma for 16x16x16 half products with float accumulators.
//
// CUDA leaves unspecified which elements a lane holds. Here they are scattered, so that a kernel
// which assumes any simple layout gets wrong answers.
#pragma once

#include "cuda_fp16.h"

namespace nvcuda {
namespace wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int m, int n, int k, class T, class Layout = void>
struct fragment {
  static_assert(m == 16 && n == 16 && k == 16, "the simulator has only the 16x16x16 shape");
  enum { num_elements = 8 };
  T x[num_elements];
};

namespace detail {

using Accumulator = fragment<accumulator, 16, 16, 16, float>;

// The row-major position of a lane's element. An odd multiplier makes it a permutation.
static __forceinline__ int position(int lane, int element) {
  return (lane * 8 + element) * 37 % 256;
}

static __forceinline__ unsigned long offset(int element, unsigned stride, layout_t layout) {
  unsigned long at = position(sim::lane(), element), row = at / 16, column = at % 16;
  return layout == mem_row_major ? row * stride + column : column * stride + row;
}

static inline void require_whole_warp(void* const* operands) {
  for (int lane = 0; lane < sim::kWarpSize; ++lane)
    if (!operands[lane])
      sim::fault(sim::Fault::launch_failed, "lane %d takes no part in a wmma operation", lane);
}

struct Tile {
  const void* address;
  unsigned long stride_bytes;
  layout_t layout;

  static void resolve(void* const* operands) {
    require_whole_warp(operands);
    const Tile& first = *static_cast<Tile*>(operands[0]);
    if (reinterpret_cast<unsigned long>(first.address) % 32)
      sim::fault(sim::Fault::misaligned_address, "a wmma tile is not aligned to 32 bytes");
    if (first.stride_bytes % 16)
      sim::fault(sim::Fault::misaligned_address,
                 "a wmma leading dimension of %lu bytes is no multiple of 16", first.stride_bytes);
    for (int lane = 1; lane < sim::kWarpSize; ++lane) {
      const Tile& tile = *static_cast<Tile*>(operands[lane]);
      if (tile.address != first.address || tile.stride_bytes != first.stride_bytes ||
          tile.layout != first.layout)
        sim::fault(sim::Fault::launch_failed, "lanes 0 and %d name different wmma tiles", lane);
    }
  }
};

template <class T>
static inline void agree_on(const T* address, unsigned stride, layout_t layout) {
  Tile tile{address, stride * sizeof(T), layout};
  sim::collective(sim::kWholeWarp, Tile::resolve, &tile, true);
}

template <class T>
static __attribute__((noinline)) void load(T* x, const T* address, unsigned stride,
                                           layout_t layout) {
  agree_on(address, stride, layout);
  for (int i = 0; i < 8; ++i) x[i] = address[offset(i, stride, layout)];
}

struct Product {
  float* d;
  const __half *a, *b;
  const float* c;

  static void resolve(void* const* operands) {
    require_whole_warp(operands);
    float a[256], b[256], sum[256];
    for (int lane = 0; lane < sim::kWarpSize; ++lane) {
      const Product& own = *static_cast<Product*>(operands[lane]);
      for (int i = 0; i < 8; ++i) {
        int at = position(lane, i);
        a[at] = __half2float(own.a[i]);
        b[at] = __half2float(own.b[i]);
        sum[at] = own.c[i];
      }
    }
    for (int i = 0; i < 16; ++i)
      for (int k = 0; k < 16; ++k)
        for (int j = 0; j < 16; ++j) sum[i * 16 + j] += a[i * 16 + k] * b[k * 16 + j];
    for (int lane = 0; lane < sim::kWarpSize; ++lane)
      for (int i = 0; i < 8; ++i)
        static_cast<Product*>(operands[lane])->d[i] = sum[position(lane, i)];
  }
};

}  // namespace detail

template <class Fragment, class T>
static inline void fill_fragment(Fragment& f, T value) {
  for (auto& element : f.x) element = value;
}

template <class Use>
static inline void load_matrix_sync(fragment<Use, 16, 16, 16, __half, row_major>& f,
                                    const __half* address, unsigned stride) {
  detail::load(f.x, address, stride, mem_row_major);
}

template <class Use>
static inline void load_matrix_sync(fragment<Use, 16, 16, 16, __half, col_major>& f,
                                    const __half* address, unsigned stride) {
  detail::load(f.x, address, stride, mem_col_major);
}

static inline void load_matrix_sync(detail::Accumulator& f, const float* address, unsigned stride,
                                    layout_t layout) {
  detail::load(f.x, address, stride, layout);
}

static __attribute__((noinline)) void store_matrix_sync(float* address,
                                                        const detail::Accumulator& f,
                                                        unsigned stride, layout_t layout) {
  detail::agree_on(address, stride, layout);
  for (int i = 0; i < 8; ++i) address[detail::offset(i, stride, layout)] = f.x[i];
}

template <class LayoutA, class LayoutB>
static inline void mma_sync(detail::Accumulator& d,
                            const fragment<matrix_a, 16, 16, 16, __half, LayoutA>& a,
                            const fragment<matrix_b, 16, 16, 16, __half, LayoutB>& b,
                            const detail::Accumulator& c) {
  detail::Product product{d.x, a.x, b.x, c.x};
  sim::collective(sim::kWholeWarp, detail::Product::resolve, &product, false);
}

}  // namespace wmma
}  // namespace nvcuda
