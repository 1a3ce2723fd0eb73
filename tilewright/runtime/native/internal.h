/* What the files of this folder share with each other, and with a model's generated tables.
 * Names that start with twi_ are hidden from other libraries. */
#ifndef TILEWRIGHT_INTERNAL_H
#define TILEWRIGHT_INTERNAL_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <stdatomic.h>
#include <stdbool.h>

#include "abi.h"
#include "tilewright.h"

/* The same as VERSION in files/problems.py. It covers every struct here and in abi.h.
 * Version 2 adds GPUs and several CPU levels. Version 3 adds states, and the team's `share`. */
#define TWI_VERSION 3

/* One library's allocator and thread pool: the four functions of support/. */
struct tw_pool {
  twi_get_pool *state;
  twi_launch *launch;
  twi_reserve *reserve;
  twi_release *release;
};

/* A model's tables, which tables.py writes. Each library exports them as tw_model_tables. */

struct twi_function {
  const char *name;
  twi_entry *run, *shapes;
  int32_t num_inputs, num_outputs;
  const tw_tensor_info *inputs, *outputs;
  const bool *written; /* For each input: does the function update it in place? */
};

/* A dimension of a new state: axis `n` of an input of the first run, or if `input` is -1, `n`. */
struct twi_first_size {
  int32_t input;
  int64_t n;
};

struct twi_state_info {
  tw_tensor_info tensor;
  int32_t axis;  /* The one that grows, or -1. */
  int32_t group; /* Equal for tensors that are appended to in place together, and -1 for others. */
  const struct twi_first_size *first;
};

struct twi_states {
  int32_t count;
  const struct twi_state_info *infos;
};

struct twi_weight {
  const char *name;
  int64_t offset;
};

struct twi_gpu_tables {
  int32_t architecture; /* 90 for sm_90. */
  const unsigned char *cubin, *ptx;
  twi_gpu_open *open;
  twi_gpu_close *close;
  twi_gpu_poll *poll;
};

struct twi_tables {
  int32_t version;
  const char *target;
  const char *const *features; /* Ends with NULL. */
  struct tw_pool pool;
  int32_t num_functions, num_weights, num_storages;
  const struct twi_function *functions;
  const char *const *const *messages; /* Each has the pieces around its numbers, then NULL. */
  const struct twi_weight *weights;
  const unsigned char *archive;
  int64_t weights_offset, weights_size; /* In the archive. The offset is -1 if they were removed. */
  uint32_t weights_crc;
  const struct twi_gpu_tables *gpu; /* Version 1 ends before this. With it, `pool` is empty. */

  /* For several CPU levels: each one's tables, the best first and then NULL. The tables that have
   * this describe only the stored weights. A level's own `weights` are not in the archive. */
  const struct twi_tables *const *levels;
  /* Of a level: for each weight, the index of a stored one, or ~n for output n of `packing`. */
  const int32_t *sources;
  const struct twi_tables *packing; /* Or NULL. It has one function, and reads stored weights. */

  const struct twi_states *states; /* One for each function. Version 2 ends before this. */
};

static inline bool twi_is_for_gpu(const struct twi_tables *tables) {
  return tables->version >= 2 && tables->gpu;
}

#pragma GCC visibility push(hidden)

/* A checked copy of an exported library, and the file that it came from. */
struct twi_library {
  const struct twi_tables *tables;
  void *handle;
  int copy, file; /* Descriptors, or -1. */
  int64_t archive_offset;
  uint32_t crc; /* Of its code. */
};

struct twi_mapping {
  unsigned char *start;
  size_t size;
};

struct tw_model {
  atomic_int references;
  /* Its `tables` are those of the level that runs. Nothing else is set for the linked model. */
  struct twi_library library;
  struct twi_mapping mapping; /* It holds the weights. */
  struct twi_device *devices; /* The GPUs that it has been put on. */
  void *weights[];
};

/* error.c. twi_fail replaces the thread's message and returns `status`; twi_explain adds to it. */
__attribute__((format(printf, 2, 3))) tw_status twi_fail(tw_status status, const char *format, ...);
__attribute__((format(printf, 1, 2))) void twi_explain(const char *format, ...);
/* For an entry that has returned TWI_FAILED. */
tw_status twi_fail_as_run(const struct twi_tables *tables, const struct twi_context *context,
                          const char *prefix);

/* crc32.c */
uint32_t twi_crc32(uint32_t crc, const unsigned char *data, size_t size);

/* cpu.c. The best level is the oldest if none can run, and `tables` itself if it has no levels. */
const struct twi_tables *twi_best_level(const struct twi_tables *tables);
tw_status twi_check_cpu(const struct twi_tables *tables);

/* cuda.c. A context's calls belong between twi_enter_device and twi_leave_device. Even if
 * twi_open_context fails, the context must be closed. */
tw_status twi_find_device(tw_model *model, int index, struct twi_device **device);
void twi_close_devices(tw_model *model);
tw_status twi_enter_device(const struct twi_device *device);
void twi_leave_device(void);
tw_status twi_open_context(const struct twi_tables *tables, struct twi_device *device,
                           struct twi_gpu_context *gpu);
void twi_close_context(const struct twi_tables *tables, const struct twi_device *device,
                       struct twi_gpu_context *gpu);
tw_status twi_wait_for_stream(const struct twi_device *device, void *stream);
twi_gpu_memory twi_device_memory;
bool twi_device_clear(const struct twi_storage *block);
bool twi_device_copy(void *target, const void *source, size_t size);

/* levels.c. Fills a level's weights from the stored ones. It fails only for lack of memory. */
bool twi_pack(const struct twi_tables *level, void *const *stored, void *const *packed);

/* library.c. After twi_library_open, even if it fails, the library must be closed. */
tw_status twi_library_open(const char *path, struct twi_library *library);
void twi_library_close(struct twi_library *library);
bool twi_read(int file, void *data, size_t size, int64_t offset);

/* model.c */
const struct twi_tables *twi_linked_tables(void);

/* threads.c. twi_pool returns the pool in use, which is `offer` if there was none. */
const struct tw_pool *twi_pool(const struct tw_pool *offer);
int twi_within_pool(long threads);
int twi_usable_cpus(void);
int twi_default_threads(void);

/* tensor.c. With no `device`, twi_bind looks only at the type and the shape. */
tw_status twi_bind(const char *role, const tw_tensor_info *info, const DLTensor *tensor,
                   const DLDevice *device, struct twi_tensor *bound);
DLTensor twi_describe(const tw_tensor_info *info, void *data, int64_t *shape);
void twi_explain_shape(const int64_t *shape, int32_t ndim);

static inline bool twi_overlap(const void *a, int64_t a_size, const void *b, int64_t b_size) {
  uintptr_t x = (uintptr_t)a, y = (uintptr_t)b;
  return a_size > 0 && b_size > 0 && x < y + (uint64_t)b_size && y < x + (uint64_t)a_size;
}

#pragma GCC visibility pop

#endif
