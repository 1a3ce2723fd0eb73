/* The native interface: how generated code, the support code and their callers pass data.
 * docs/native-interface.md explains it. Exported files depend on every layout here.
 *
 * This is the only definition. abi.py reads it for Python and the LLVM backend, and understands
 * one field in each declaration, of these types: pointers, int32_t, int64_t and earlier structs. */
#ifndef TILEWRIGHT_ABI_H
#define TILEWRIGHT_ABI_H

#include <stdint.h>

/* What an entry returns. A launch returns TWI_OK or TWI_NO_SCRATCH. */
enum { TWI_OK = 0, TWI_FAILED = 1, TWI_NO_SCRATCH = 2, TWI_STOPPED = 3 };
/* The context's `message` says what a GPU or its driver refused. */
enum { TWI_GPU_FAILED = 4 };
/* A caller puts this in the context's `error` to have loops call `should_stop`. */
enum { TWI_STOPPABLE = -1 };
/* An entry writes this in an output's shape for an axis that the output lacks in this run. */
enum { TWI_ABSENT = -2 };
enum { TWI_MAX_THREADS = 1024 };

struct twi_context;
struct twi_team;
struct twi_call;

struct twi_tensor {
  void *data;
  int64_t *shape;
  int64_t capacity; /* In bytes. */
};

/* A block of memory that only grows. All zeros means that it is empty. */
struct twi_storage {
  void *data;
  int64_t capacity;
};

typedef int32_t twi_entry(struct twi_context *context, const struct twi_tensor *inputs,
                          struct twi_tensor *outputs);
typedef void twi_kernel(const int64_t *args, int64_t thread, int64_t threads, void *scratch,
                        struct twi_team *team);
/* Runs the turns of a parallel loop from `first` to before `end`. */
typedef void twi_turns(const int64_t *args, int64_t first, int64_t end, void *scratch);
typedef void twi_share(struct twi_team *team, twi_turns *turns, const int64_t *args, int64_t count,
                       int64_t instructions_per_turn);
typedef void twi_barrier(struct twi_team *team);
typedef int32_t twi_should_stop(void);

/* The support code's four functions. With `keep`, growing preserves a storage's contents. */
typedef void *twi_reserve(struct twi_storage *storage, int64_t bytes, int64_t keep);
typedef void twi_release(struct twi_storage *storage);
typedef int32_t twi_launch(struct twi_context *context, const struct twi_call *calls, int64_t count,
                           const int64_t *frame, int64_t scratch_bytes_per_thread);
typedef void *twi_get_pool(int64_t limit);

/* What a kernel sees of the threads that run it. */
struct twi_team {
  twi_barrier *barrier; /* Before version 3, a kernel used only this, `thread` and `threads`. */
  twi_share *share;
  int64_t threads;
};

/* A kernel's argument. Its value is offset + (slot >= 0 ? frame[slot] : weights[~slot]). */
struct twi_arg {
  int64_t slot;
  int64_t offset;
};

struct twi_call {
  twi_kernel *kernel;
  const struct twi_arg *args;
  int64_t count;
  int64_t parallel; /* If 0, the kernel has no parallel loop. */
};

/* All the state of one run. */
struct twi_context {
  void **weights;               /* The address of each weight of the program. */
  struct twi_storage *storages; /* The memory of intermediate tensors. */
  twi_reserve *reserve;
  twi_launch *launch;
  void *pool; /* From the same library as `launch`. */
  int64_t threads;
  struct twi_storage scratch;
  int64_t *times; /* Unless NULL, a launch writes each call's nanoseconds here and advances it. */
  int64_t error;  /* After TWI_FAILED, the index of one of the program's messages. */
  int64_t error_values[8]; /* The numbers that go into that message. */
  twi_should_stop *should_stop;
};

/* A function with states takes one more input, whose `data` is a twi_state. From format version 3. */

struct twi_state;

/* One tensor of a state. */
struct twi_held {
  void *data;
  int64_t *shape;
  int64_t room; /* If runs append to it in place, its memory has so many positions on that axis. */
};

/* The caller's part, which sets `granted` if it succeeds. If runs append to tensor `index` in place,
 * it gives that tensor, and those that grow with it, room for `size` positions. It also saves their
 * present positions from `kept` to `size`, to put them back if the run fails. For any other tensor,
 * it makes the block that does not hold the present value at least `size` bytes long. */
typedef void twi_make_room(struct twi_state *state);

/* A run reads `now`, and writes the data and shapes of `next`. If it succeeds, the caller swaps them. */
struct twi_state {
  struct twi_held *now;
  struct twi_held *next;
  struct twi_storage *blocks; /* Two for each tensor. */
  twi_make_room *make_room;
  /* The entry sets the rest before it calls that function. */
  int64_t index;
  int64_t kept;
  int64_t size;
  int64_t granted;
};

/* The rest is for a host program that launches its kernels on a GPU. It is from format version 2. */

struct twi_gpu_state;
struct twi_gpu_context;

/* The caller's allocator of device memory. If the block has `data`, it frees that. Otherwise it
 * sets `data` to `capacity` new bytes, or leaves it NULL if there are none. */
typedef void twi_gpu_memory(struct twi_storage *block);

/* tw_gpu_open readies a context for the CUmodule with the program's kernels. Even if that fails,
 * tw_gpu_close must follow, after which the caller frees the storages. tw_gpu_poll returns
 * TWI_FAILED, once, if a check has failed on the device. */
typedef int32_t twi_gpu_open(struct twi_gpu_context *context, void *module);
typedef void twi_gpu_close(struct twi_gpu_context *context);
typedef int32_t twi_gpu_poll(struct twi_gpu_context *context);

/* One `__global__` function. */
struct twi_gpu_kernel {
  const char *symbol;
  const char *name;
  int64_t threads;
  int64_t shared_bytes;
};

struct twi_gpu_program {
  const struct twi_gpu_kernel *kernels;
  int64_t count;
  int64_t has_flag;
};

/* Launches of consecutive functions. After the `count` arguments comes each one's grid size. */
struct twi_gpu_call {
  const struct twi_arg *args;
  int64_t count;
  int64_t first;
  int64_t launches;
};

/* An entry takes a pointer to `host`, whose addresses are then the device's. */
struct twi_gpu_context {
  struct twi_context host;
  twi_gpu_memory *memory;
  void *stream;
  int64_t waits; /* If 0, an entry returns once its work is queued. */
  int64_t eager; /* Unless 0, launches become a CUDA graph at once, and not when they recur. */
  /* The support code sets the rest. */
  int64_t captures; /* How many graphs it has made. */
  const char *message;
  int64_t *flag; /* Host memory, which a kernel writes to when a check fails. */
  struct twi_gpu_state *state;
};

#endif
