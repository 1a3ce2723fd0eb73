/* A context on a GPU, and what a host program does there besides launching kernels.
 * The caller makes the GPU's CUDA context current before it calls anything here. */
#include <unistd.h>

#include "batch.c"

/* The flag's first word is 0, or one more than a message's index. The message's numbers follow. */
enum { FLAG_BYTES = 8 + sizeof((struct twi_context *)0)->error_values };

int32_t tw_gpu_open(struct twi_gpu_context *gpu, void *module) {
  int64_t count = tw_gpu_program.count;
  struct twi_gpu_state *state = gpu->state = calloc(1, sizeof *state + count * sizeof(void *));
  gpu->message = state ? state->message : "the host has no memory for a context; free some";
  if (!state) return TWI_GPU_FAILED;
  const char *missing = twi_find_driver(&state->driver), *graphs = getenv("TILEWRIGHT_CUDA_GRAPHS");
  if (missing) (void)FAIL(state, "%s was not found; install NVIDIA's driver for CUDA 13", missing);
  state->uses_graphs = !graphs || strcmp(graphs, "off") != 0;
  for (int64_t n = 0; n < count && !state->failed; n++) {
    const struct twi_gpu_kernel *kernel = &tw_gpu_program.kernels[n];
    if (!CALL(state, cuModuleGetFunction, &state->functions[n], module, kernel->symbol) &&
        kernel->shared_bytes &&
        state->driver.cuFuncSetAttribute(state->functions[n], TWI_CU_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                         kernel->shared_bytes))
      (void)FAIL(state,
                 "kernel '%.300s' needs %ld bytes of shared memory, which is more than this GPU "
                 "has; compile with its own -arch",
                 kernel->name, kernel->shared_bytes);
  }
  void *flag;
  if (tw_gpu_program.has_flag && !state->failed &&
      !CALL(state, cuMemHostAlloc, &flag, FLAG_BYTES, TWI_CU_HOST_ALLOC_DEVICE_MAP))
    gpu->flag = memset(flag, 0, FLAG_BYTES);
  return state->failed ? TWI_GPU_FAILED : TWI_OK;
}

void tw_gpu_close(struct twi_gpu_context *gpu) {
  struct twi_gpu_state *state = gpu->state;
  if (!state) return;
  for (int i = 0; i < RECORDINGS; i++) forget(state, &state->recordings[i]);
  for (struct retired *each; (each = state->retired); free(each)) {
    state->retired = each->next;
    if (gpu->memory) gpu->memory(&each->block);
  }
  if (gpu->flag) state->driver.cuMemFreeHost(gpu->flag);
  free(state->batch);
  free(state);
  gpu->state = NULL;
  gpu->flag = NULL;
}

int32_t tw_gpu_poll(struct twi_gpu_context *gpu) {
  int64_t raised = gpu->flag ? __atomic_load_n(gpu->flag, __ATOMIC_ACQUIRE) : 0;
  if (!raised) return TWI_OK;
  gpu->host.error = raised - 1;
  memcpy(gpu->host.error_values, gpu->flag + 1, sizeof gpu->host.error_values);
  __atomic_store_n(gpu->flag, 0, __ATOMIC_RELEASE);
  return TWI_FAILED;
}

/* Every entry of a host program for a GPU passes its body to this. */
int32_t tw_gpu_run(struct twi_gpu_context *gpu, const struct twi_tensor *inputs,
                   struct twi_tensor *outputs, twi_entry *body) {
  struct twi_gpu_state *state = gpu->state;
  int capturing = 0, mode = TWI_CU_CAPTURE_MODE_RELAXED;
  state->failed = 0;
  state->runs++;
  if (!gpu->waits && CALL(state, cuStreamIsCapturing, gpu->stream, &capturing))
    return TWI_GPU_FAILED;
  state->captured |= state->capturing = capturing != 0;
  /* A capture forbids allocating memory, unless the thread asks for the relaxed rules. */
  if (capturing) state->driver.cuThreadExchangeStreamCaptureMode(&mode);
  int32_t status = body(&gpu->host, inputs, outputs);
  submit(gpu);
  if (capturing) state->driver.cuThreadExchangeStreamCaptureMode(&mode);
  /* A check on the device that failed came before whatever else ended the run. */
  if (gpu->waits && !CALL(state, cuStreamSynchronize, gpu->stream) && tw_gpu_poll(gpu))
    return TWI_FAILED;
  return state->failed ? TWI_GPU_FAILED : status;
}

static int32_t refuse_capture(struct twi_gpu_state *state, const char *because) {
  if (!state->capturing) return TWI_OK;
  return FAIL(state, "this model cannot be captured in a CUDA graph, since %s; run it outside the "
                     "capture", because);
}

int32_t tw_gpu_copy(struct twi_gpu_context *gpu, void *target, const void *source, int64_t bytes) {
  if (bytes <= 0 || target == source) return TWI_OK;
  return submit(gpu) || CALL(gpu->state, cuMemcpyDtoDAsync, target, source, bytes, gpu->stream);
}

/* It fails if a check has, since a loop might never end on values that were computed after that. */
int32_t tw_gpu_read(struct twi_gpu_context *gpu, int64_t *target, const void *source,
                    int64_t count) {
  struct twi_gpu_state *state = gpu->state;
  return refuse_capture(state, "a size or a branch in it depends on the data") || submit(gpu) ||
         CALL(state, cuMemcpyDtoHAsync, target, source, 8 * count, gpu->stream) ||
         CALL(state, cuStreamSynchronize, gpu->stream) || tw_gpu_poll(gpu);
}

/* Lets the work so far finish, so that the caller may move a state's memory. */
int32_t tw_gpu_wait(struct twi_gpu_context *gpu) {
  return submit(gpu) || CALL(gpu->state, cuStreamSynchronize, gpu->stream) || tw_gpu_poll(gpu);
}

/* Writes the number of earlier draws and new random bits. Fills need no memory to copy from. */
int32_t tw_gpu_draw(struct twi_gpu_context *gpu, uint32_t *target) {
  struct twi_gpu_state *state = gpu->state;
  if (refuse_capture(state, "every replay would draw the same random numbers") || submit(gpu))
    return TWI_FAILED;
  /* The address stays if the system has no random bits to give. */
  alignas(16) uint64_t words[2] = {state->draws++, (uintptr_t)state};
  getentropy(&words[1], 8);
  for (int half = 0; half < 4; half++) {
    unsigned value = words[half / 2] >> half % 2 * 32;
    if (CALL(state, cuMemsetD32Async, target + half, value, 1, gpu->stream)) return TWI_FAILED;
  }
  return TWI_OK;
}

/* Frees a storage's block once the work that uses it has run. */
static int32_t give_up(struct twi_gpu_context *gpu, struct twi_storage *storage) {
  struct twi_gpu_state *state = gpu->state;
  if (!storage->data) return TWI_OK;
  if (state->captured) {
    struct retired *retired = malloc(sizeof *retired);
    if (!retired) return TWI_FAILED;
    *retired = (struct retired){*storage, state->retired};
    state->retired = retired;
  } else {
    if (submit(gpu) || CALL(state, cuStreamSynchronize, gpu->stream)) return TWI_FAILED;
    gpu->memory(storage);
  }
  *storage = (struct twi_storage){0};
  return TWI_OK;
}

/* On a stream of its own, since a capture of the run's stream would only record the fill. */
static int32_t clear(struct twi_gpu_state *state, const struct twi_storage *block) {
  void *stream;
  if (CALL(state, cuStreamCreate, &stream, TWI_CU_STREAM_NON_BLOCKING)) return TWI_FAILED;
  int32_t status = CALL(state, cuMemsetD32Async, block->data, 0, block->capacity / 4, stream) ||
                   CALL(state, cuStreamSynchronize, stream);
  state->driver.cuStreamDestroy(stream);
  return status;
}

static void allocate(struct twi_gpu_context *gpu, struct twi_storage *block, int64_t bytes) {
  *block = (struct twi_storage){NULL, bytes ? (bytes + 255) / 256 * 256 : 256};
  gpu->memory(block);
}

/* As tw_reserve on the CPU. With `zeroed`, a new block is filled with zeros. */
void *tw_gpu_reserve(struct twi_gpu_context *gpu, struct twi_storage *storage, int64_t bytes,
                     int64_t keep, int64_t zeroed) {
  if (bytes < 0 || bytes > INT64_MAX / 2) return NULL;
  if (storage->data && bytes <= storage->capacity) return storage->data;
  /* What has grown once tends to grow again, with a sequence or with each turn of a loop. */
  int64_t spare = storage->data ? bytes / 4 : 0;
  /* The old block goes first if it can, so that both need not fit. */
  if (!keep && give_up(gpu, storage)) return NULL;
  struct twi_storage block;
  allocate(gpu, &block, bytes + spare);
  if (!block.data && spare) allocate(gpu, &block, bytes);
  if (!block.data) return NULL;
  if ((zeroed && clear(gpu->state, &block)) ||
      tw_gpu_copy(gpu, block.data, storage->data, storage->capacity) || give_up(gpu, storage)) {
    gpu->memory(&block);
    return NULL;
  }
  *storage = block;
  return block.data;
}
