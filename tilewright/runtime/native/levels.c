/* The weights of a library for several CPU levels. cpu/packing.py does the same in Python. */
#include "internal.h"

#include <stdlib.h>
#include <string.h>

/* With its padding. */
static int64_t weight_size(const struct twi_tables *level, int32_t i) {
  int64_t end = i + 1 < level->num_weights ? level->weights[i + 1].offset : level->weights_size;
  return end - level->weights[i].offset;
}

/* It runs on the calling thread alone, since loading a model must not start the pool. */
static bool run_packing(const struct twi_tables *packing, void *const *stored,
                        struct twi_tensor *outputs) {
  const struct twi_function *function = &packing->functions[0];
  int32_t most_axes = 0;
  for (int32_t i = 0; i < function->num_outputs; i++)
    if (function->outputs[i].ndim > most_axes) most_axes = function->outputs[i].ndim;
  int64_t ignored_shape[most_axes + 1];
  for (int32_t i = 0; i < function->num_outputs; i++) outputs[i].shape = ignored_shape;

  struct twi_context context = {
      .weights = calloc((size_t)packing->num_weights + 1, sizeof(void *)),
      .storages = calloc((size_t)packing->num_storages + 1, sizeof(struct twi_storage)),
      .reserve = packing->pool.reserve,
      .launch = packing->pool.launch,
      .threads = 1,
  };
  bool done = false;
  if (context.weights && context.storages) {
    for (int32_t i = 0; i < packing->num_weights; i++)
      context.weights[i] = stored[packing->sources[i]];
    done = function->run(&context, NULL, outputs) == TWI_OK;
    for (int32_t i = 0; i < packing->num_storages; i++) packing->pool.release(&context.storages[i]);
    packing->pool.release(&context.scratch);
  }
  free(context.weights);
  free(context.storages);
  return done;
}

bool twi_pack(const struct twi_tables *level, void *const *stored, void *const *packed) {
  struct twi_tensor *outputs = calloc((size_t)level->num_weights + 1, sizeof *outputs);
  if (!outputs) return false;
  for (int32_t i = 0; i < level->num_weights; i++) {
    int32_t source = level->sources[i];
    if (source < 0)
      outputs[~source] = (struct twi_tensor){.data = packed[i], .capacity = weight_size(level, i)};
    else
      memcpy(packed[i], stored[source], (size_t)weight_size(level, i));
  }
  bool done = !level->packing || run_packing(level->packing, stored, outputs);
  free(outputs);
  return done;
}
