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
#define X86_64(name, cpuinfo_name, ...) {name, __VA_ARGS__},
#define AARCH64(...)
#include "cpu_features.h"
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
#define X86_64(...)
#define AARCH64(name, cpuinfo_name, ...) {name, __VA_ARGS__},
#include "cpu_features.h"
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

static bool can_run(const struct twi_tables *tables) {
  for (const char *const *name = tables->features; *name; name++)
    if (!has_feature(*name)) return false;
  return true;
}

const struct twi_tables *twi_best_level(const struct twi_tables *tables) {
  if (tables->version < 2 || !tables->levels) return tables;
  const struct twi_tables *const *level = tables->levels;
  while (level[1] && !can_run(*level)) level++;
  return *level;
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
