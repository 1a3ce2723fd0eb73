/* What this CPU can run. Features have LLVM's names. */
#include "internal.h"

#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
/* The bits of XCR0 which say that the operating system saves these registers. */
enum { YMM = 0x06, ZMM = 0xe6 };

static const struct feature {
  const char *name;
  unsigned leaf, subleaf, reg, bit, state;
} FEATURES[] = {
    {"sse2", 1, 0, EDX, 26, 0},         {"sse3", 1, 0, ECX, 0, 0},
    {"ssse3", 1, 0, ECX, 9, 0},         {"sse4.1", 1, 0, ECX, 19, 0},
    {"sse4.2", 1, 0, ECX, 20, 0},       {"popcnt", 1, 0, ECX, 23, 0},
    {"movbe", 1, 0, ECX, 22, 0},        {"lzcnt", 0x80000001, 0, ECX, 5, 0},
    {"bmi", 7, 0, EBX, 3, 0},           {"bmi2", 7, 0, EBX, 8, 0},
    {"gfni", 7, 0, ECX, 8, 0},          {"avx", 1, 0, ECX, 28, YMM},
    {"fma", 1, 0, ECX, 12, YMM},        {"f16c", 1, 0, ECX, 29, YMM},
    {"avx2", 7, 0, EBX, 5, YMM},        {"avxvnni", 7, 1, EAX, 4, YMM},
    {"avx512f", 7, 0, EBX, 16, ZMM},    {"avx512dq", 7, 0, EBX, 17, ZMM},
    {"avx512cd", 7, 0, EBX, 28, ZMM},   {"avx512bw", 7, 0, EBX, 30, ZMM},
    {"avx512vl", 7, 0, EBX, 31, ZMM},   {"avx512vbmi", 7, 0, ECX, 1, ZMM},
    {"avx512vbmi2", 7, 0, ECX, 6, ZMM}, {"avx512vnni", 7, 0, ECX, 11, ZMM},
    {"avx512bf16", 7, 1, EAX, 5, ZMM},  {"avx512fp16", 7, 0, EDX, 23, ZMM},
};

static bool cpuid_bit(unsigned leaf, unsigned subleaf, unsigned reg, unsigned bit) {
  unsigned r[4];
  return __get_cpuid_count(leaf, subleaf, &r[EAX], &r[EBX], &r[ECX], &r[EDX]) && r[reg] >> bit & 1;
}

static bool present(const struct feature *feature) {
  unsigned saved = 0, high;
  if (cpuid_bit(1, 0, ECX, 27)) /* OSXSAVE: without it xgetbv is itself illegal. */
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  return (saved & feature->state) == feature->state &&
         cpuid_bit(feature->leaf, feature->subleaf, feature->reg, feature->bit);
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

static const struct feature {
  const char *name;
  unsigned long word;
  unsigned bit;
} FEATURES[] = {
    {"neon", AT_HWCAP, 1},     {"lse", AT_HWCAP, 8},    {"fullfp16", AT_HWCAP, 10},
    {"dotprod", AT_HWCAP, 20}, {"i8mm", AT_HWCAP2, 13}, {"bf16", AT_HWCAP2, 14},
};

static bool present(const struct feature *feature) {
  return getauxval(feature->word) >> feature->bit & 1;
}

#else
#error "Tilewright runs on x86-64 and AArch64"
#endif

static bool has_feature(const char *name) {
  for (size_t i = 0; i < sizeof FEATURES / sizeof *FEATURES; i++)
    if (strcmp(FEATURES[i].name, name) == 0) return present(&FEATURES[i]);
  return false;
}

tw_status twi_check_cpu(const struct twi_tables *tables) {
  tw_status status = TW_OK;
  for (const char *const *name = tables->features; *name; name++) {
    if (has_feature(*name)) continue;
    if (status == TW_OK)
      status = twi_fail(TW_ERROR_MACHINE,
                        "the code was compiled for target '%s' and needs CPU features that this "
                        "machine lacks: %s",
                        tables->target, *name);
    else
      twi_explain(", %s", *name);
  }
  if (status != TW_OK) twi_explain("; compile it on this machine, or with an older -mcpu");
  return status;
}
