/* Which pool runs the kernels, and on how many threads. */
#include "internal.h"

#include <dlfcn.h>
#include <limits.h>
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "cgroups.h"

/* Kernels from before version 3 need a pool of their own time, so there is one of each kind. */
static _Atomic(const struct tw_pool *) older, newer;

static _Atomic(const struct tw_pool *) *current(const struct tw_pool *like) {
  if (!like) return newer || !older ? &newer : &older;
  const char *tables = (const char *)like - offsetof(struct twi_tables, pool);
  return ((const struct twi_tables *)tables)->version < 3 ? &older : &newer;
}

/* Workers never exit, so the library that holds their code must never be unloaded. */
static void pin(const struct tw_pool *pool) {
  Dl_info info;
  if (dladdr(pool, &info)) dlopen(info.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
}

const struct tw_pool *twi_pool(const struct tw_pool *offer) {
  const struct tw_pool *pool = NULL;
  if (!atomic_compare_exchange_strong(current(offer), &pool, offer)) return pool;
  if (offer) pin(offer);
  return offer;
}

tw_status tw_get_pool(const tw_pool **pool) {
  if (!pool) return twi_fail(TW_ERROR_ARGUMENT, "tw_get_pool: the argument is NULL");
  const struct twi_tables *linked = twi_linked_tables();
  *pool = twi_pool(linked && !twi_is_for_gpu(linked) ? &linked->pool : NULL);
  return *pool ? TW_OK
               : twi_fail(TW_ERROR_ARGUMENT, "there is no pool yet; create an instance first");
}

tw_status tw_use_pool(const tw_pool *pool) {
  if (!pool) return twi_fail(TW_ERROR_ARGUMENT, "tw_use_pool: the pool is NULL");
  atomic_store(current(pool), pool);
  return TW_OK;
}

int twi_within_pool(long threads) { return (int)MIN(threads, TWI_MAX_THREADS); }

/* The positive number that a variable starts with, or 0. OMP_NUM_THREADS may be a list: "4,2". */
static int from_environment(const char *name) {
  const char *text = getenv(name);
  long count = text ? strtol(text, NULL, 10) : 0;
  return count > 0 ? twi_within_pool(count) : 0;
}

/* Rounds down, since Linux pauses all the threads once they exceed the quota. */
static long within_quota(long cpus, const char *folder, bool version_2) {
  long quota = 0, period = 0;
  if (version_2) {
    read_numbers(folder, "cpu.max", &quota, &period);
  } else {
    read_numbers(folder, "cpu.cfs_quota_us", &quota, NULL);
    read_numbers(folder, "cpu.cfs_period_us", &period, NULL);
  }
  if (quota <= 0 || period <= 0 || quota / period >= cpus) return cpus;
  return quota < period ? 1 : quota / period;
}

int twi_usable_cpus(void) {
  cpu_set_t allowed;
  long cpus = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                                   : sysconf(_SC_NPROCESSORS_ONLN);
  return twi_within_pool(within_cgroups(cpus, "cpu", within_quota));
}

/* Threads of one core share its arithmetic units, so a second adds little. */
static long physical_cores(void) {
  cpu_set_t allowed, cores;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return LONG_MAX;
  CPU_ZERO(&cores);
  for (long cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    char folder[64];
    long first_sibling = cpu;
    snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%ld", cpu);
    read_numbers(folder, "topology/thread_siblings_list", &first_sibling, NULL);
    CPU_SET(first_sibling, &cores);
  }
  return CPU_COUNT(&cores);
}

int twi_default_threads(void) {
  int asked = from_environment("TILEWRIGHT_NUM_THREADS");
  if (!asked) asked = from_environment("OMP_NUM_THREADS");
  if (asked) return asked;
  long cpus = twi_usable_cpus(), cores = physical_cores();
  return (int)MIN(cpus, cores);
}
