/* Launches. They collect in a batch, which is submitted when something needs their results.
 *
 * A batch holds every grid and argument, so two equal batches do the same work. One that recurs
 * becomes a CUDA graph, and from then on takes one driver call. */
#include "state.h"

/* A longer batch is cut, which bounds its memory and how long a loop takes to stop. */
enum { MAX_LAUNCHES = 4096 };
enum { MAX_BLOCKS = 0x7fffffff, MAX_ARGUMENTS = 4096 };

static struct launch *after(struct launch *launch) {
  return (struct launch *)(launch->arguments + launch->count);
}

/* Launches each kernel of the batch on the stream, or with a `graph` adds it there as a node. */
static int issue(struct twi_gpu_context *gpu, void *graph) {
  struct twi_gpu_state *state = gpu->state;
  struct launch *launch = (struct launch *)state->batch;
  alignas(16) void *arguments[MAX_ARGUMENTS];
  void *node = NULL;
  int error = 0;
  for (int64_t n = 0; n < state->launches && !error; n++, launch = after(launch)) {
    const struct twi_gpu_kernel *kernel = &tw_gpu_program.kernels[launch->kernel];
    void *function = state->functions[launch->kernel], *previous = node;
    unsigned blocks = launch->blocks, threads = kernel->threads, shared = kernel->shared_bytes;
    for (int64_t i = 0; i < launch->count; i++) arguments[i] = &launch->arguments[i];
    if (graph) {
      struct twi_kernel_node params = {.function = function,
                                       .grid = {blocks, 1, 1},
                                       .block = {threads, 1, 1},
                                       .shared_bytes = shared,
                                       .arguments = arguments};
      error = state->driver.cuGraphAddKernelNode(&node, graph, n ? &previous : NULL, n > 0, &params);
    } else {
      error = state->driver.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared,
                                           gpu->stream, arguments, NULL);
    }
  }
  return error;
}

/* The graph is built node by node. A stream capture would make other threads' calls fail. */
static void record(struct twi_gpu_context *gpu, struct recording *recording) {
  struct twi_gpu_state *state = gpu->state;
  void *graph, *executable;
  if (!(recording->words = malloc(8 * state->size))) return;
  memcpy(recording->words, state->batch, 8 * state->size);
  recording->size = state->size;
  if (state->driver.cuGraphCreate(&graph, 0)) return;
  if (!issue(gpu, graph) && !state->driver.cuGraphInstantiateWithFlags(&executable, graph, 0)) {
    recording->graph = executable;
    gpu->captures++;
  }
  state->driver.cuGraphDestroy(graph);
}

/* The driver lets a graph that is still running finish. */
static void forget(struct twi_gpu_state *state, struct recording *recording) {
  if (recording->graph) state->driver.cuGraphExecDestroy(recording->graph);
  free(recording->words);
  *recording = (struct recording){0};
}

static uint64_t hash_of(const int64_t *words, int64_t size) {
  uint64_t hash = 0;
  for (int64_t i = 0; i < size; i++) hash = ((hash ^ hash >> 32) + words[i]) * 0x9e3779b97f4a7c15;
  return hash;
}

/* The graph that equals the batch, or NULL if the kernels are to be launched one by one. */
static void *find_graph(struct twi_gpu_context *gpu) {
  struct twi_gpu_state *state = gpu->state;
  uint64_t hash = hash_of(state->batch, state->size);
  struct recording *found = NULL, *oldest = state->recordings;
  for (struct recording *each = oldest; each < state->recordings + RECORDINGS; each++) {
    if (each->last_run && each->hash == hash) found = each;
    if (each->last_run < oldest->last_run) oldest = each;
  }
  int recurs = found != NULL;
  if (!found) {
    /* A run with more batches than there are entries keeps its first ones. */
    if (oldest->last_run == state->runs) return NULL;
    forget(state, found = oldest);
    found->hash = hash;
  }
  found->last_run = state->runs;
  if (!found->words && (recurs || gpu->eager)) record(gpu, found);
  int equal = found->size == state->size && !memcmp(found->words, state->batch, 8 * state->size);
  return equal ? found->graph : NULL;
}

static int32_t submit(struct twi_gpu_context *gpu) {
  struct twi_gpu_state *state = gpu->state;
  /* A graph of one launch saves no call. The caller's own capture wants the plain launches. */
  int suits = state->launches > !gpu->eager && !state->capturing;
  void *graph = suits && (state->uses_graphs || gpu->eager) ? find_graph(gpu) : NULL;
  int32_t status = graph ? CALL(state, cuGraphLaunch, graph, gpu->stream)
                         : checked(state, "cuLaunchKernel", issue(gpu, NULL));
  state->size = state->launches = 0;
  return status;
}

/* Room for one more launch at the batch's end, or NULL after a failure. */
static struct launch *append(struct twi_gpu_context *gpu, int64_t arguments) {
  struct twi_gpu_state *state = gpu->state;
  if (state->launches == MAX_LAUNCHES) {
    /* A loop that can be stopped must not get far ahead of the GPU. */
    if (gpu->host.error == TWI_STOPPABLE && gpu->waits &&
        CALL(state, cuStreamSynchronize, gpu->stream))
      return NULL;
    if (submit(gpu)) return NULL;
  }
  int64_t start = state->size, end = start + (int64_t)sizeof(struct launch) / 8 + arguments;
  if (end > state->capacity) {
    int64_t *grown = realloc(state->batch, 16 * end);
    if (!grown) {
      (void)FAIL(state, "the host has no memory for a list of launches; free some");
      return NULL;
    }
    state->batch = grown;
    state->capacity = 2 * end;
  }
  state->size = end;
  state->launches++;
  return (struct launch *)(state->batch + start);
}

static int64_t value_of(const struct twi_gpu_context *gpu, struct twi_arg arg,
                        const int64_t *frame) {
  return arg.offset + (arg.slot >= 0 ? frame[arg.slot] : (int64_t)gpu->host.weights[~arg.slot]);
}

int32_t tw_gpu_launch(struct twi_gpu_context *gpu, const struct twi_gpu_call *calls, int64_t count,
                      const int64_t *frame) {
  for (const struct twi_gpu_call *call = calls; call < calls + count; call++) {
    for (int64_t n = 0; n < call->launches; n++) {
      int64_t blocks = value_of(gpu, call->args[call->count + n], frame);
      if (blocks <= 0) continue;
      if (blocks > MAX_BLOCKS)
        return FAIL(gpu->state,
                    "kernel '%.300s' needs a grid of %ld blocks, but a GPU allows %d; use smaller "
                    "inputs",
                    tw_gpu_program.kernels[call->first + n].name, blocks, MAX_BLOCKS);
      struct launch *launch = append(gpu, call->count);
      if (!launch) return TWI_FAILED;
      *launch = (struct launch){call->first + n, blocks, call->count};
      for (int64_t i = 0; i < call->count; i++)
        launch->arguments[i] = value_of(gpu, call->args[i], frame);
    }
  }
  return TWI_OK;
}
