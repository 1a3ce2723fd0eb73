/* A team runs one launch. Its leader, the calling thread, goes through the kernels, and shares out
 * the turns of each parallel loop.
 *
 * Each thread gets a range of turns, the same part of every loop, so it mostly reads what it wrote
 * itself. It claims that range from the front, half of what is left at a time. Then it claims from
 * the backs of other threads' ranges. So a slow thread runs fewer turns, and an absent one none. */
#pragma once

#include <sys/param.h>

#include "seat.h"

/* Work is counted in instructions. Handing a loop to any helper costs the time of half of
 * LEAST_SHARED, and each further helper adds that of WORK_PER_SEAT. */
enum { LEAST_SHARED = 4096, WORK_PER_SEAT = 256 };
/* A claim of less work than this would cost more than evening out the threads gains. */
enum { LEAST_CLAIM = 8192 };
/* A range has 32 bits for each end, so a longer loop is shared out in pieces. */
enum { MOST_TURNS = INT32_MAX };

struct team {
  struct twi_team for_kernels;
  /* Called before each kernel, it may change the number of threads. Any status but TWI_OK ends
   * the launch. */
  int32_t (*prepare)(struct team *team, bool parallel);
  struct seat **seats; /* By thread number. The first is the leader's own, which holds its range. */
  char *scratch;
  int64_t scratch_stride; /* The bytes of each thread. */
};

static bool has_parallel_call(const struct twi_call *calls, int64_t count) {
  for (int64_t i = 0; i < count; i++)
    if (calls[i].parallel) return true;
  return false;
}

/* Runs some turns of a seat's range. Returns false if there are none left. */
static bool run_some(const struct post *post, struct seat *seat, bool is_own) {
  uint64_t range = atomic_load_explicit(&seat->range, memory_order_relaxed), rest;
  uint32_t first, count;
  do {
    uint32_t start = (uint32_t)range, end = range >> 32, left = end - start;
    if (left == 0) return false;
    count = left / 2 >= post->least ? left / 2 : left;
    first = is_own ? start : end - count;
    rest = is_own ? range + count : range - ((uint64_t)count << 32);
  } while (!atomic_compare_exchange_weak_explicit(&seat->range, &range, rest, memory_order_relaxed,
                                                  memory_order_relaxed));
  post->turns(post->args, post->offset + first, post->offset + first + count, post->scratch);
  return rest >> 32 != (uint32_t)rest;
}

/* A helper looks at the seats that are 1, 2, 4 and so on after its own, so that few threads meet
 * at any one. The leader looks at all of them. */
static void take_turns(struct seat *seat) {
  const struct post *post = &seat->post;
  bool was_split = false;
  while (run_some(post, seat, true)) was_split = true;
  if (post->thread && !was_split) return; /* In so short a loop, a look costs more than it gains. */
  for (int ahead = 1; ahead < post->threads; ahead += post->thread ? ahead : 1)
    while (run_some(post, post->seats[(post->thread + ahead) % post->threads], false)) continue;
}

/* A helper's whole life at a seat. */
static void serve(struct seat *seat) {
  for (int state; (state = state_of(seat)) != CLOSED;) {
    if (state == POSTED && change_state(seat, POSTED, ENTERED)) {
      take_turns(seat);
      atomic_store_explicit(&seat->state, IDLE, memory_order_release);
      atomic_store_explicit(&seat->cpu, sched_getcpu(), memory_order_relaxed);
    } else {
      await_post(seat);
    }
  }
}

/* n threads take work / n + n * WORK_PER_SEAT, which is least at the root of their ratio. */
static int64_t threads_that_pay(int64_t most, uint64_t work) {
  uint64_t threads = 1;
  if (work < LEAST_SHARED) return 1;
  while (threads < (uint64_t)most && (threads + 1) * (threads + 1) * WORK_PER_SEAT <= work) threads++;
  return threads;
}

static void share(struct twi_team *for_kernels, twi_turns *turns, const int64_t *args,
                  int64_t total, int64_t work_per_turn) {
  struct team *team = (struct team *)for_kernels;
  uint64_t each = MIN(MAX((uint64_t)work_per_turn, 1), UINT32_MAX);
  for (int64_t offset = 0, count; (count = MIN(total - offset, MOST_TURNS)) > 0; offset += count) {
    int64_t threads = threads_that_pay(MIN(for_kernels->threads, count), count * each);
    if (threads == 1) {
      turns(args, offset, offset + count, team->scratch);
      continue;
    }
    uint32_t least = (LEAST_CLAIM + each - 1) / each;
    for (int64_t thread = 0; thread < threads; thread++) {
      struct seat *seat = team->seats[thread];
      char *scratch = team->scratch + thread * team->scratch_stride;
      seat->post = (struct post){turns, args, scratch, team->seats, offset, least, thread, threads};
      uint64_t first = count * thread / threads, end = count * (thread + 1) / threads;
      atomic_store_explicit(&seat->range, first | end << 32, memory_order_relaxed);
      atomic_store_explicit(&seat->state, POSTED, memory_order_release);
    }
    /* A helper that falls asleep just now may miss this loop, which only costs its share. */
    for (int64_t thread = 1; thread < threads; thread++) wake(team->seats[thread]);
    take_turns(team->seats[0]);
    for (int64_t thread = 1; thread < threads; thread++) take_back(team->seats[thread]);
  }
}

static void no_barrier(struct twi_team *team) { (void)team; }

static void run_call(const struct twi_context *context, const struct twi_call *call,
                     const int64_t *frame, struct team *team) {
  int64_t *values = __builtin_alloca(call->count * sizeof *values);
  for (int64_t i = 0; i < call->count; i++) {
    struct twi_arg arg = call->args[i];
    int64_t base = arg.slot >= 0 ? frame[arg.slot] : (int64_t)context->weights[~arg.slot];
    values[i] = (uint64_t)base + (uint64_t)arg.offset;
  }
  call->kernel(values, 0, 1, team->scratch, &team->for_kernels);
}

/* Runs a launch on at most `most` threads. The team needs only `prepare` and `seats` beforehand. */
static int32_t lead(struct team *team, int64_t most, struct twi_context *context,
                    const struct twi_call *calls, int64_t count, const int64_t *frame,
                    int64_t scratch_bytes) {
  struct seat own;
  team->seats[0] = &own;
  team->for_kernels = (struct twi_team){no_barrier, share, 1};
  /* The size is capped. Reserving that much fails, but multiplying it cannot overflow. */
  team->scratch_stride = roundup(MIN((uint64_t)scratch_bytes, 1ul << 50), LINE_PAIR);
  team->scratch = context->reserve(&context->scratch, team->scratch_stride * most, 0);
  if (!team->scratch) return TWI_NO_SCRATCH;

  int64_t mark = context->times ? now() : 0;
  for (int64_t i = 0; i < count; i++) {
    int32_t status = team->prepare(team, calls[i].parallel);
    if (status != TWI_OK) return status;
    run_call(context, &calls[i], frame, team);
    if (context->times) {
      int64_t start = mark;
      mark = now();
      *context->times++ = mark - start;
    }
  }
  return TWI_OK;
}
