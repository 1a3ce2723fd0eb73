// The PTX instructions that kernels may use inline. translate.py turns each into a call of the
// function here that has its name, and the driver does the work.
#pragma once

namespace sim {

// instructions.cpp

enum class Shape { m8n8k16, m16n8k8, m16n8k16, m16n8k32 };
enum class Type { f16, bf16, tf32, s8, u8 };
// `sums` has the bits of C, and gets those of D.
void mma(Shape shape, Type a_type, Type b_type, unsigned* sums, const unsigned* a, const unsigned* b);
void ldmatrix_x4(unsigned* result, const char* row, bool transposed);

// shared_memory.cpp

unsigned shared_address(const void* pointer);
char* at_shared_address(unsigned address, unsigned bytes);
void copy_async(char* to, const void* from, unsigned bytes, unsigned source_bytes, bool checked);
void commit_copies();
void wait_for_copies(unsigned pending);

// sanitizer.cpp

// The running thread's part in an instruction, to be checked or counted like a plain access.
void modelled_access(const void* address, unsigned bytes, bool writes);

}  // namespace sim

static inline unsigned long __cvta_generic_to_shared(const void* pointer) {
  return sim::shared_address(pointer);
}

namespace ptx {

#define SIM_MODEL static inline __attribute__((always_inline)) void

#ifdef __SANITIZE_THREAD__
constexpr bool kInstrumented = true;
#else
constexpr bool kInstrumented = false;
#endif

#define SIM_MMA(shape, D, A, B, Sum, sums, a_registers, b_registers)                       \
  SIM_MODEL mma_sync_aligned_##shape##_row_col_##D##_##A##_##B##_##D(                      \
      Sum* const(&d)[sums], const unsigned(&a)[a_registers],                               \
      const unsigned(&b)[b_registers], const Sum(&c)[sums]) {                              \
    unsigned bits[sums];                                                                   \
    __builtin_memcpy(bits, c, sizeof bits);                                                \
    sim::mma(sim::Shape::shape, sim::Type::A, sim::Type::B, bits, a, b);                   \
    for (int i = 0; i < sums; ++i) __builtin_memcpy(d[i], &bits[i], sizeof(Sum));          \
  }
#define SIM_MMA_BYTES(A, B) \
  SIM_MMA(m8n8k16, s32, A, B, int, 2, 1, 1) SIM_MMA(m16n8k32, s32, A, B, int, 4, 4, 2)
SIM_MMA(m16n8k8, f32, f16, f16, float, 4, 2, 1)
SIM_MMA(m16n8k8, f32, tf32, tf32, float, 4, 4, 2)
SIM_MMA(m16n8k16, f32, f16, f16, float, 4, 4, 2)
SIM_MMA(m16n8k16, f32, bf16, bf16, float, 4, 4, 2)
SIM_MMA_BYTES(s8, s8)
SIM_MMA_BYTES(s8, u8)
SIM_MMA_BYTES(u8, s8)
SIM_MMA_BYTES(u8, u8)

#define SIM_LDMATRIX(name, transposed)                             \
  SIM_MODEL name(unsigned* const(&d)[4], unsigned address) {       \
    const char* row = sim::at_shared_address(address, 16);         \
    if (kInstrumented) sim::modelled_access(row, 16, false);       \
    unsigned result[4];                                            \
    sim::ldmatrix_x4(result, row, transposed);                     \
    for (int i = 0; i < 4; ++i) *d[i] = result[i];                 \
  }
SIM_LDMATRIX(ldmatrix_sync_aligned_m8n8_x4_shared_b16, false)
SIM_LDMATRIX(ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16, true)

SIM_MODEL cp_async_ca_shared_global(unsigned address, const void* from, unsigned bytes,
                                    unsigned source_bytes) {
  char* to = sim::at_shared_address(address, bytes);
  if (kInstrumented && source_bytes) sim::modelled_access(from, source_bytes, false);
  if (kInstrumented) sim::modelled_access(to, bytes, true);
  sim::copy_async(to, from, bytes, source_bytes, kInstrumented);
}
// The two differ only in which caches keep the source.
SIM_MODEL cp_async_cg_shared_global(unsigned address, const void* from, unsigned bytes,
                                    unsigned source_bytes) {
  cp_async_ca_shared_global(address, from, bytes, source_bytes);
}
SIM_MODEL cp_async_commit_group() { sim::commit_copies(); }
SIM_MODEL cp_async_wait_group(unsigned pending) { sim::wait_for_copies(pending); }

// Keeps 10 bits of the mantissa, and rounds to nearest with ties away from zero.
SIM_MODEL cvt_rna_tf32_f32(unsigned* d, float x) {
  __builtin_memcpy(d, &x, sizeof x);
  *d = (x != x ? 0x7fffffffu : *d + 0x1000) & ~0x1fffu;
}

}  // namespace ptx
