
// What the kernels that work on tiles need. fragments.py and products.py explain the layouts.

// The bits to flip in the number of a 16-byte piece, for a row of a swizzled buffer (modulo 8).
// `Span` is the largest of 2, 4 and 8 that divides the pieces in a row.
template <int Span> TW_INLINE int tw_swizzle(int row) {
  // Any 8 different values would suit ldmatrix. With these, four rows that are neighbours, or are
  // two apart, also differ above the lowest bit, so each can be read 32 bytes at a time.
  return Span == 8 ? (2 * row ^ 3 * (row / 4)) % 8 : row / (8 / Span);
}

TW_INLINE unsigned tw_shared_address(const void* x) { return (unsigned)__cvta_generic_to_shared(x); }

// Copies from global to shared memory that pass through no register, and may land as late as the
// wait for their group. One that is not `inside` its tensor reads nothing, and writes zeros.
#if __CUDA_ARCH__ >= 800
template <int Bytes> TW_INLINE void tw_copy_async(void* to, const void* from, bool inside) {
  if (Bytes == 16)  // Only this size can bypass the first-level cache.
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(tw_shared_address(to)), "l"(from), "r"(inside ? 16 : 0) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(tw_shared_address(to)), "l"(from), "n"(Bytes), "r"(inside ? Bytes : 0)
                 : "memory");
}
TW_INLINE void tw_commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending> TW_INLINE void tw_wait_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
}
#else
template <int Bytes> TW_INLINE void tw_copy_async(void* to, const void* from, bool inside) {
  typename tw_vector<Bytes>::type x = {};
  if (inside) tw_copy<Bytes>(&x, from);
  tw_copy<Bytes>(to, &x);
}
TW_INLINE void tw_commit_copies() {}
template <int Pending> TW_INLINE void tw_wait_copies() {}
#endif

// Shuffles within a quad, of any type.
template <typename T> TW_INLINE T tw_from_quad(T x, int thread) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &x, sizeof x);
#pragma unroll
  for (int i = 0; i < (sizeof(T) + 3) / 4; ++i) words[i] = __shfl_sync(~0u, words[i], thread, 4);
  memcpy(&x, words, sizeof x);
  return x;
}

template <typename T, typename F> TW_INLINE T tw_quad_reduce(T x, F combine) {
  x = combine(x, tw_from_quad(x, threadIdx.x % 4 ^ 1));
  return combine(x, tw_from_quad(x, threadIdx.x % 4 ^ 2));
}

// `pairs` has a thread's columns of two neighbouring squares. An even thread gets four columns of
// the first square, and the odd thread after it gets the same four of the second.
template <typename T> TW_INLINE void tw_trade_pairs(T* four, const T* pairs) {
  const bool odd = threadIdx.x % 2;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const T first = pairs[i], second = pairs[2 + i];
    const T other = tw_from_quad(odd ? T(first) : T(second), threadIdx.x % 4 ^ 1);
    four[i] = odd ? T(other) : T(first);
    four[2 + i] = odd ? T(second) : T(other);
  }
}

// Elements packed into one register, with the first in the lowest bits.
template <typename T, typename... Rest> TW_INLINE unsigned tw_word(T first, Rest... rest) {
  const T elements[] = {first, T(rest)...};
  unsigned word;
  memcpy(&word, elements, sizeof word);
  return word;
}

TW_INLINE void tw_load_matrices(unsigned* x, const void* piece) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(tw_shared_address(piece)) : "memory");
}
TW_INLINE void tw_load_matrices_transposed(unsigned* x, const void* piece) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(tw_shared_address(piece)) : "memory");
}

// Each tw_mma adds a product of 16 rows, 8 columns and 32 bytes of terms to two squares of sums.
#if __CUDA_ARCH__ >= 800
#define TW_MMA(name, Sum, kind, shape, types)                                                  \
  TW_INLINE void name(Sum* upper, Sum* lower, const unsigned* a, const unsigned* b) {          \
    asm volatile("mma.sync.aligned." shape ".row.col." types                                   \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
                 : "+" kind(upper[0]), "+" kind(upper[1]), "+" kind(lower[0]), "+" kind(lower[1]) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));          \
  }
#define TW_MMA_BYTES(name, types) TW_MMA(name, int, "r", "m16n8k32", "s32." types ".s32")
TW_MMA(tw_mma_f16_f16, float, "f", "m16n8k16", "f32.f16.f16.f32")
TW_MMA(tw_mma_bf16_bf16, float, "f", "m16n8k16", "f32.bf16.bf16.f32")
TW_MMA(tw_mma_tf32_tf32, float, "f", "m16n8k8", "f32.tf32.tf32.f32")

// To nearest. The instruction itself would drop the low bits, and every product would shrink.
TW_INLINE unsigned tw_to_tf32(unsigned bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}
#else
// On sm_75 an instruction takes half of the terms, and for bytes also half of the rows.
TW_INLINE void tw_mma_f16_f16(float* upper, float* lower, const unsigned* a, const unsigned* b) {
#pragma unroll
  for (int half = 0; half < 2; ++half)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
                 " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
                 : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
}
#define TW_MMA_BYTES(name, types)                                                       \
  TW_INLINE void name(int* upper, int* lower, const unsigned* a, const unsigned* b) {   \
    _Pragma("unroll") for (int quarter = 0; quarter < 4; ++quarter) {                   \
      int* sums = quarter % 2 ? lower : upper;                                          \
      asm volatile("mma.sync.aligned.m8n8k16.row.col.s32." types ".s32"                 \
                   " {%0, %1}, {%2}, {%3}, {%0, %1};"                                   \
                   : "+r"(sums[0]), "+r"(sums[1]) : "r"(a[quarter]), "r"(b[quarter / 2])); \
    }                                                                                   \
  }
#endif
TW_MMA_BYTES(tw_mma_s8_s8, "s8.s8")
TW_MMA_BYTES(tw_mma_s8_u8, "s8.u8")
TW_MMA_BYTES(tw_mma_u8_s8, "u8.s8")
TW_MMA_BYTES(tw_mma_u8_u8, "u8.u8")
