/* A seat is where a team's leader hands a parallel loop to one other thread, its helper.
 *
 * The leader posts the loop. The helper enters, runs turns, and leaves. If the loop is finished
 * before the helper has entered, the leader takes the post back, so nobody waits for a helper that
 * is asleep or descheduled. A helper touches the leader's memory only while it has entered. */
#pragma once

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#include "../abi.h"

/* CPUs fetch cache lines in pairs, so fields that different threads write stay this far apart. */
enum { LINE_PAIR = 128 };
enum { MICROSECOND = 1000, MILLISECOND = 1000000 }; /* Times are in nanoseconds. */
/* So many spins take about a microsecond. A waiting thread reads the clock after each round. */
enum { SPINS = 48 };
/* An idle helper spins this long, which bridges the gap between two runs in a Python loop. */
enum { SLEEP_WHEN_IDLE_AFTER = MILLISECOND };
/* A waiting leader checks this often whether the helper is still running. */
enum { CHECK_EVERY = 20 * MICROSECOND };
/* After this long it naps between checks. A nap then adds little to the wait. */
enum { NAP_AFTER = 20 * MILLISECOND, NAP = 100 * MICROSECOND };

enum { IDLE, POSTED, ENTERED, CLOSED };

/* The CPU's instruction for a spinning thread. backends/llvm/support.py defines it. */
void spin_hint(void);

/* A parallel loop, as one thread of the team sees it. */
struct post {
  twi_turns *turns;
  const int64_t *args;
  char *scratch;
  struct seat *const *seats;
  int64_t offset; /* Added to the numbers of the turns in a seat's range. */
  uint32_t least; /* The fewest turns that are worth a claim. */
  uint16_t thread, threads;
};

struct seat {
  /* Handing over a loop moves only this cache line. */
  alignas(LINE_PAIR) _Atomic int state;
  _Atomic bool asleep;
  _Atomic bool crowded;   /* There are more threads than CPUs, so spinning only delays others. */
  _Atomic bool lent;      /* The helper is on the leader's CPU for the moment. */
  _Atomic uint64_t range; /* The turns that nobody has claimed: the first, and the end above it. */
  struct post post;

  alignas(LINE_PAIR) pthread_t helper;
  _Atomic int cpu; /* Where the helper ran last. */
  sem_t bell;
};

static int64_t read_clock(clockid_t clock) {
  struct timespec time = {0};
  clock_gettime(clock, &time);
  return time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

static int64_t now(void) { return read_clock(CLOCK_MONOTONIC); }

static int state_of(struct seat *seat) {
  return atomic_load_explicit(&seat->state, memory_order_acquire);
}

static bool change_state(struct seat *seat, int from, int to) {
  return atomic_compare_exchange_strong(&seat->state, &from, to);
}

/* Spins for one round, or until the state is no longer `state`. Returns whether it changed. */
static bool spin_while(struct seat *seat, int state) {
  for (int spin = 0; spin < SPINS; spin++) {
    if (state_of(seat) != state) return true;
    spin_hint();
  }
  if (seat->crowded || seat->lent) sched_yield();
  return false;
}

/* The helper waits for a post, or for the seat to close. */
static void await_post(struct seat *seat) {
  if (spin_while(seat, IDLE)) return;
  for (int64_t start = now(); now() - start < SLEEP_WHEN_IDLE_AFTER;)
    if (spin_while(seat, IDLE)) return;
  seat->asleep = true;
  if (seat->state == IDLE) sem_wait(&seat->bell);
  seat->asleep = false;
}

static void wake(struct seat *seat) {
  if (seat->asleep && atomic_exchange(&seat->asleep, false)) sem_post(&seat->bell);
}

/* Moves a thread to this thread's CPU, and returns that CPU, or else -1. `usual` gets its affinity. */
static int bring_here(pthread_t thread, cpu_set_t *usual) {
  int cpu = sched_getcpu();
  if (cpu < 0 || pthread_getaffinity_np(thread, sizeof *usual, usual)) return -1;
  cpu_set_t only;
  CPU_ZERO(&only);
  CPU_SET(cpu, &only);
  pthread_setaffinity_np(thread, sizeof only, &only);
  return cpu;
}

/* Excluding a CPU for a moment moves a thread off it at once. It then gets its usual affinity. */
static void send_away(pthread_t thread, int cpu, const cpu_set_t *usual) {
  cpu_set_t others = *usual;
  CPU_CLR(cpu, &others);
  pthread_setaffinity_np(thread, sizeof others, &others);
  pthread_setaffinity_np(thread, sizeof *usual, usual);
}

/* The helper holds turns but is not running, and may not run again for a whole time slice. The
 * leader has nothing else to do, so it lets the helper finish on the leader's own CPU. */
static void lend_cpu(struct seat *seat) {
  cpu_set_t usual;
  seat->lent = true;
  int cpu = bring_here(seat->helper, &usual);
  if (cpu >= 0) {
    for (int64_t start = now(); state_of(seat) == ENTERED && now() - start < NAP_AFTER;) sched_yield();
    send_away(seat->helper, cpu, &usual);
  }
  seat->lent = false;
}

/* The leader waits until the helper has left, or makes sure that it never enters. */
static void take_back(struct seat *seat) {
  if (state_of(seat) == POSTED && change_state(seat, POSTED, IDLE)) return;
  if (spin_while(seat, ENTERED)) return;
  clockid_t helpers_clock = CLOCK_MONOTONIC;
  pthread_getcpuclockid(seat->helper, &helpers_clock);
  for (int64_t start = now(), checked = start, used = -1; !spin_while(seat, ENTERED);) {
    if (now() - checked < CHECK_EVERY) continue;
    int64_t used_before = used;
    used = read_clock(helpers_clock);
    if (now() - start > NAP_AFTER)
      nanosleep(&(struct timespec){.tv_nsec = NAP}, NULL);
    else if (used == used_before && !seat->crowded)
      lend_cpu(seat);
    checked = now();
  }
}
