/* A job is one launch: a list of kernel calls, which every thread of a team goes through. */
#pragma once

#include <sys/param.h>

#include "../abi.h"
#include "counter.h"

/* This is long because a thread that is woken in the middle of a job may land on the core of
 * another thread of its team. */
enum { SLEEP_AT_BARRIER_AFTER = 20 * MILLISECOND };

struct job {
  const struct twi_call *calls;
  int64_t count;
  const int64_t *frame;
  void *const *weights;
  char *scratch;
  int64_t scratch_stride; /* The bytes of each thread. */
  int64_t threads;
  int64_t arrivals;    /* The pool's count of arrivals at barriers, before this job. */
  int64_t yield_after; /* How long a waiting thread spins before it yields its core. */
};

/* One thread's view of its team. Threads count their arrivals at barriers in one shared counter,
 * which is never reset: a team of 4 that starts at 100 passes barriers at 104, 108 and so on. */
struct team {
  struct twi_team for_kernels;
  struct counter *arrivals;
  int64_t goal; /* The count at which the thread's latest barrier is passed. */
  int64_t threads;
  int64_t yield_after;
};

static bool has_parallel_call(const struct twi_call *calls, int64_t count) {
  for (int64_t i = 0; i < count; i++)
    if (calls[i].parallel) return true;
  return false;
}

/* The size is capped. Reserving that much fails, but multiplying it by the threads cannot overflow. */
static int64_t scratch_stride(int64_t bytes) {
  return roundup(MIN((uint64_t)bytes, 1ul << 50), LINE_PAIR);
}

/* Tells the others that this thread has reached the next barrier. True if it was the last. */
static bool arrive(struct team *team) {
  team->goal += team->threads;
  return counter_advance(team->arrivals, team->goal);
}

static void barrier(struct twi_team *for_kernels) {
  struct team *team = (struct team *)for_kernels;
  if (!arrive(team))
    counter_wait(team->arrivals, team->goal, team->yield_after, SLEEP_AT_BARRIER_AFTER);
}

static void no_barrier(struct twi_team *team) { (void)team; }

/* Each thread works out the arguments for itself, which is faster than sharing them. */
static void run_call(const struct job *job, const struct twi_call *call, int64_t thread,
                     int64_t threads, struct twi_team *team) {
  int64_t *values = __builtin_alloca(call->count * sizeof *values);
  for (int64_t i = 0; i < call->count; i++) {
    struct twi_arg arg = call->args[i];
    int64_t base = arg.slot >= 0 ? job->frame[arg.slot] : (int64_t)job->weights[~arg.slot];
    values[i] = (uint64_t)base + (uint64_t)arg.offset;
  }
  call->kernel(values, thread, threads, job->scratch + thread * job->scratch_stride, team);
}

/* One thread's part of a job. Unless `times` is NULL, each call's time is appended to `*times`. */
static void run_job(const struct job *job, int64_t thread, struct twi_team *team, int64_t **times) {
  struct twi_team alone = {no_barrier};
  int64_t mark = times ? now() : 0;
  for (int64_t i = 0; i < job->count; i++) {
    const struct twi_call *call = &job->calls[i];
    if (call->parallel)
      run_call(job, call, thread, job->threads, team);
    else if (thread == 0)
      run_call(job, call, 0, 1, &alone);

    bool last = i + 1 == job->count;
    if (last && thread != 0) {
      /* Only the caller waits for the end. Once a worker has arrived, the calls may be gone. */
      arrive((struct team *)team);
      return;
    }
    /* Two serial calls in a row need no barrier between them. */
    if (last || call->parallel || call[1].parallel) team->barrier(team);
    if (times) {
      int64_t start = mark;
      mark = now();
      *(*times)++ = mark - start;
    }
  }
}
