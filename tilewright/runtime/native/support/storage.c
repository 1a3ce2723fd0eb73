/* The allocator. A block is either smaller than a huge page and from malloc, or a whole number of
 * huge pages and from mmap. Its capacity therefore tells how to free it. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "../abi.h"
#include "../cgroups.h"

enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20 };
/* A block of half a huge page or more is rounded up to whole ones. */
enum { SMALLEST_MAPPED = HUGE_PAGE / 2 };
/* From this size on, reading a few files takes no time compared with touching the block. */
enum { SMALLEST_CHECKED = 256 << 20 };
/* More than a process can address. */
static const uint64_t UNLIMITED = 1ul << 48;

static long within_memory_limit(long bytes, const char *folder, bool version_2) {
  long limit = bytes;
  read_numbers(folder, version_2 ? "memory.max" : "memory.limit_in_bytes", &limit, NULL);
  return MIN(bytes, limit);
}

/* Linux grants more memory than it has, and then kills the process that touches it. So a large
 * block must fit in the free memory, and under the limits of the process's cgroups. */
static bool is_available(uint64_t bytes) {
  if (bytes < SMALLEST_CHECKED) return true;
  long kilobytes = UNLIMITED;
  FILE *file = fopen("/proc/meminfo", "re");
  if (file) {
    if (fscanf(file, "MemTotal:%*s kB MemFree:%*s kB MemAvailable:%ld", &kilobytes) != 1)
      kilobytes = UNLIMITED;
    fclose(file);
  }
  return (long)bytes <= within_cgroups(kilobytes * 1024, "memory", within_memory_limit);
}

/* Maps one huge page too many, and trims both ends so that the block starts on a huge page. */
static void *map_huge_pages(uint64_t bytes) {
  if (!is_available(bytes)) return NULL;
  char *mapping =
      mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return NULL;
  uint64_t head = -(uintptr_t)mapping % HUGE_PAGE;
  char *block = mapping + head;
  munmap(mapping, head); /* This fails, harmlessly, if `head` is 0. */
  munmap(block + bytes, HUGE_PAGE - head);
  madvise(block, bytes, MADV_HUGEPAGE);
  return block;
}

/* Sets `block` to a new one of at least `bytes`. False if there is no memory. */
static bool allocate(struct twi_storage *block, uint64_t bytes) {
  if (bytes >= SMALLEST_MAPPED) {
    block->capacity = roundup(bytes, HUGE_PAGE);
    block->data = map_huge_pages(block->capacity);
    return block->data != NULL;
  }
  block->capacity = roundup(MAX(bytes, 1), CACHE_LINE);
  return posix_memalign(&block->data, CACHE_LINE, block->capacity) == 0;
}

void tw_release(struct twi_storage *storage) {
  struct twi_storage block = *storage;
  *storage = (struct twi_storage){0};
  if (block.capacity >= HUGE_PAGE)
    munmap(block.data, block.capacity);
  else
    free(block.data);
}

/* Returns NULL only if there is no memory, and then leaves the storage as it was. */
void *tw_reserve(struct twi_storage *storage, int64_t size, int64_t keep) {
  uint64_t bytes = size; /* A negative size becomes too large. */
  if (storage->data && bytes <= (uint64_t)storage->capacity) return storage->data;
  if (bytes > UNLIMITED) return NULL;
  uint64_t kept = keep ? storage->capacity : 0;
  /* Doubling lets a loop append to a storage in linear time. */
  struct twi_storage block;
  if (!allocate(&block, MAX(bytes, 2 * kept)) && !allocate(&block, bytes)) return NULL;
  if (kept) memcpy(block.data, storage->data, kept);
  tw_release(storage);
  *storage = block;
  return block.data;
}
