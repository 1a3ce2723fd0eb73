/* The memory of a state's tensors, on either device. state_memory.py explains the numbers. */
#include "state.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { ALIGNMENT = 64, SMALLEST_MAPPED = 16 << 10, ROOM_UNIT = 16, SMALLEST_CHECKED = 256 << 20 };
enum { PAGE = 4096, AMPLE = 8 };
static const int64_t MOST = INT64_MAX / 16;

int64_t twi_room_for(const struct twi_kept *state, int64_t length, int64_t step) {
  if (length <= 0 || length > MOST) return length;
  bool fills_a_page = step > 0 && length >= PAGE / step;
  int64_t ample = state->device ? length + length / 4 : length * (fills_a_page ? AMPLE : 2);
  return ((ample / ROOM_UNIT + 1) | 1) * ROOM_UNIT;
}

/* The pool's allocator refuses what Linux would grant without being able to supply it. */
bool twi_has_memory(const struct twi_kept *state, int64_t bytes) {
  if (!state->pool || bytes < SMALLEST_CHECKED) return true;
  struct twi_storage probe = {0};
  bool granted = state->pool->reserve(&probe, bytes, 0) != NULL;
  state->pool->release(&probe);
  return granted;
}

bool twi_new_block(const struct twi_kept *state, struct twi_storage *block, int64_t bytes,
                   bool zeroed) {
  *block = (struct twi_storage){0};
  if (bytes < 0 || bytes > MOST) return false;
  block->capacity = (bytes / ALIGNMENT + 1) * ALIGNMENT;
  size_t size = (size_t)block->capacity;
  if (state->device) {
    twi_device_memory(block);
    if (block->data && zeroed && !twi_device_clear(block)) twi_free_block(state, block);
  } else if (size < SMALLEST_MAPPED) {
    if ((block->data = aligned_alloc(ALIGNMENT, size)) && zeroed) memset(block->data, 0, size);
  } else {
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data != MAP_FAILED) madvise(block->data = data, size, MADV_NOHUGEPAGE);
  }
  return block->data != NULL;
}

void twi_free_block(const struct twi_kept *state, struct twi_storage *block) {
  if (block->data && state->device)
    twi_device_memory(block);
  else if (block->data && block->capacity >= SMALLEST_MAPPED)
    munmap(block->data, (size_t)block->capacity);
  else
    free(block->data);
  *block = (struct twi_storage){0};
}

/* Copies `length` positions of each row, from position `start` to position `to`. */
bool twi_copy_rows(const struct twi_kept *state, struct twi_rows target, int64_t to,
                   struct twi_rows source, int64_t start, int64_t length) {
  size_t size = (size_t)(length * target.step);
  for (int64_t row = 0; size && row < target.count; row++) {
    char *into = target.data + (row * target.room + to) * target.step;
    const char *from = source.data + (row * source.room + start) * source.step;
    if (!state->device)
      memcpy(into, from, size);
    else if (!twi_device_copy(into, from, size))
      return false;
  }
  return !state->device || twi_wait_for_stream(state->device, NULL) == TW_OK;
}
