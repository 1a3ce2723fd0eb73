/* A model: a library's tables, and its weights in memory of their own. */
#include "internal.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif

enum { HUGE_PAGE = 2 << 20, CHUNK = 256 << 10, NAMES_SHOWN = 8 };

/* Weak, since a program that embeds the compiler is linked to no model. */
extern const struct twi_tables tw_model_tables __attribute__((weak));

/* Every caller of tw_model_linked gets the same model, for as long as any of them has it. */
static pthread_mutex_t linked_lock = PTHREAD_MUTEX_INITIALIZER;
static tw_model *linked;

const struct twi_tables *twi_linked_tables(void) { return &tw_model_tables; }

/* Copies from where the dynamic loader mapped the file. */
static bool read_mapped(unsigned char *target, const unsigned char *source, size_t size) {
  uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
  uintptr_t start = (uintptr_t)source & -page, end = (uintptr_t)source + size;
  /* This reports a truncated file, which memcpy would find by a bus error. */
  if (madvise((void *)start, end - start, MADV_POPULATE_READ) != 0 && errno == EFAULT) return false;
  memcpy(target, source, size);
  /* Drop the file's pages, or the weights would be in memory twice. Nothing else is on them. */
  madvise((void *)start, end - start, MADV_DONTNEED);
  return true;
}

static tw_status report_missing_weights(const struct twi_tables *tables, const char *name) {
  twi_fail(TW_ERROR_FILE, "cannot load %s: it was exported without its %d weights:", name,
           tables->num_weights);
  for (int32_t i = 0; i < tables->num_weights && i < NAMES_SHOWN; i++)
    twi_explain("%s '%s'", i ? "," : "", tables->weights[i].name);
  twi_explain("%s; export it without remove_params",
              tables->num_weights > NAMES_SHOWN ? ", ..." : "");
  return TW_ERROR_FILE;
}

/* Makes room for the weights of some tables, and sets the address of each. */
static tw_status map_weights(const struct twi_tables *tables, const char *name,
                             struct twi_mapping *mapping, void **weights) {
  size_t size = (size_t)tables->weights_size;
  void *start =
      mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED)
    return twi_fail(TW_ERROR_MEMORY, "no memory for the %zu bytes of weights of %s", size, name);
  *mapping = (struct twi_mapping){start, size + HUGE_PAGE};
  unsigned char *block = mapping->start + -(uintptr_t)start % HUGE_PAGE;
  madvise(block, size - size % HUGE_PAGE, MADV_HUGEPAGE);
  for (int32_t i = 0; i < tables->num_weights; i++) weights[i] = block + tables->weights[i].offset;
  return TW_OK;
}

/* A copy, because kernels stream weights faster from huge pages than from a mapped file. */
static tw_status load_weights(const struct twi_library *library, const char *name,
                              struct twi_mapping *mapping, void **weights) {
  const struct twi_tables *tables = library->tables;
  if (tables->num_weights == 0) return TW_OK;
  if (tables->weights_offset < 0) return report_missing_weights(tables, name);
  tw_status status = map_weights(tables, name, mapping, weights);
  if (status != TW_OK) return status;
  unsigned char *block = weights[0];
  size_t size = (size_t)tables->weights_size;

  uint32_t crc = 0;
  bool whole = true;
  for (size_t at = 0; at < size && whole; at += CHUNK) {
    size_t part = size - at < CHUNK ? size - at : CHUNK;
    int64_t offset = tables->weights_offset + (int64_t)at;
    whole = library->handle
                ? twi_read(library->file, block + at, part, library->archive_offset + offset)
                : read_mapped(block + at, tables->archive + offset, part);
    crc = twi_crc32(crc, block + at, part);
  }
  if (!whole || crc != tables->weights_crc)
    return twi_fail(TW_ERROR_FILE, "cannot load %s: its weights were %s; copy or export it again",
                    name, whole ? "altered" : "truncated");
  return TW_OK;
}

/* For one of several CPU levels. The stored weights are in memory only until they are packed. */
static tw_status load_and_pack(const struct twi_library *library, const char *name,
                               tw_model *model) {
  const struct twi_tables *level = model->library.tables;
  struct twi_mapping mapping = {0};
  void **stored = calloc((size_t)library->tables->num_weights + 1, sizeof *stored);
  if (!stored) return twi_fail(TW_ERROR_MEMORY, "no memory to load %s", name);
  tw_status status = load_weights(library, name, &mapping, stored);
  if (status == TW_OK) status = map_weights(level, name, &model->mapping, model->weights);
  if (status == TW_OK && !twi_pack(level, stored, model->weights))
    status = twi_fail(TW_ERROR_MEMORY, "no memory to pack the weights of %s", name);
  if (mapping.start) munmap(mapping.start, mapping.size);
  free(stored);
  return status;
}

static void free_model(tw_model *model) {
  twi_close_devices(model);
  if (model->mapping.start) munmap(model->mapping.start, model->mapping.size);
  twi_library_close(&model->library);
  free(model);
}

/* Takes over the library, and closes it if it fails. */
static tw_status make_model(struct twi_library library, const char *name, tw_model **result) {
  const struct twi_tables *level = twi_best_level(library.tables);
  tw_model *model = calloc(1, sizeof *model + (size_t)level->num_weights * sizeof(void *));
  if (!model) {
    twi_library_close(&library);
    return twi_fail(TW_ERROR_MEMORY, "no memory to load %s", name);
  }
  model->library = library;
  model->library.tables = level;
  atomic_init(&model->references, 1);
  tw_status status = twi_check_cpu(level);
  if (status == TW_OK)
    status = level == library.tables ? load_weights(&library, name, &model->mapping, model->weights)
                                     : load_and_pack(&library, name, model);
  if (status != TW_OK) {
    free_model(model);
    return status;
  }
  if (library.file >= 0) close(library.file);
  model->library.file = -1;
  *result = model;
  return TW_OK;
}

tw_status tw_model_open(const char *path, tw_model **model) {
  if (model) *model = NULL;
  if (!path || !model) return twi_fail(TW_ERROR_ARGUMENT, "tw_model_open: an argument is NULL");
  struct twi_library library;
  tw_status status = twi_library_open(path, &library);
  if (status == TW_OK) return make_model(library, path, model);
  twi_library_close(&library);
  return status;
}

tw_status tw_model_linked(tw_model **model) {
  if (!model) return twi_fail(TW_ERROR_ARGUMENT, "tw_model_linked: the argument is NULL");
  *model = NULL;
  struct twi_library library = {.tables = twi_linked_tables(), .copy = -1, .file = -1};
  if (!library.tables)
    return twi_fail(TW_ERROR_FILE, "this program is linked to no model; use tw_model_open");
  if (library.tables->version < 1 || library.tables->version > TWI_VERSION)
    return twi_fail(TW_ERROR_FILE,
                    "the linked model has format version %d, but this program reads up to %d; "
                    "build both with the same Tilewright",
                    library.tables->version, TWI_VERSION);
  tw_status status = TW_OK;
  pthread_mutex_lock(&linked_lock);
  if (linked)
    atomic_fetch_add(&linked->references, 1);
  else
    status = make_model(library, "the linked model", &linked);
  *model = linked;
  pthread_mutex_unlock(&linked_lock);
  return status;
}

const char *tw_model_target(const tw_model *model) {
  return model ? model->library.tables->target : "";
}

void tw_model_close(tw_model *model) {
  if (!model) return;
  pthread_mutex_lock(&linked_lock);
  bool last = atomic_fetch_sub(&model->references, 1) == 1;
  if (last && model == linked) linked = NULL;
  pthread_mutex_unlock(&linked_lock);
  if (last) free_model(model);
}
