/* What the support code for a GPU keeps for one context. No caller sees it.
 *
 * Arrays in this folder are aligned to 16 bytes as x86-64 requires, so that AArch64 has the same IR. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../abi.h"
#include "../driver.h"

enum { RECORDINGS = 128 };

/* One launch in a batch. Its arguments follow it, and then the next launch. */
struct launch {
  int64_t kernel, blocks, count;
  int64_t arguments[];
};

/* A batch of launches that has been submitted before. */
struct recording {
  uint64_t hash;
  int64_t last_run; /* 0 if this entry is free. */
  /* These are set when a graph is made. If the driver refused to make it, `graph` stays NULL. */
  int64_t *words, size;
  void *graph;
};

/* A block that was outgrown, but that a graph of the caller's still uses. */
struct retired {
  struct twi_storage block;
  struct retired *next;
};

struct twi_gpu_state {
  struct twi_driver driver;
  /* The launches that have not been submitted yet. The size and capacity count words. */
  int64_t *batch, size, capacity, launches;
  struct recording recordings[RECORDINGS];
  int64_t uses_graphs, runs, draws;
  /* Whether the caller is capturing this run's stream, and whether it has captured any run. */
  int64_t capturing, captured;
  struct retired *retired;
  int64_t failed; /* In this run. `message` says why. */
  char message[512];
  void *functions[];
};

/* The host program defines this. */
extern const struct twi_gpu_program tw_gpu_program;

/* Keeps a run's first failure, and returns TWI_FAILED. */
#define FAIL(state, ...)                                                                  \
  ((state)->failed++ ? 0 : snprintf((state)->message, sizeof(state)->message, __VA_ARGS__), \
   TWI_FAILED)

/* Calls the driver, and returns TWI_OK or TWI_FAILED. */
#define CALL(state, function, ...) checked(state, #function, (state)->driver.function(__VA_ARGS__))

static int32_t checked(struct twi_gpu_state *state, const char *function, int error) {
  if (!error) return TWI_OK;
  return FAIL(state,
              "%s returned %s; after a fault in a kernel, or in a forked child, only a new "
              "process can use the GPU",
              function, twi_error_name(&state->driver, error));
}
