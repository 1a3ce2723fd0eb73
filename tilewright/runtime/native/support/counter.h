/* A counter that only goes up, and that threads can wait on. It is the pool's only way to
 * synchronize. Its atomic operations are sequentially consistent. */
#pragma once

#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

/* CPUs fetch cache lines in pairs, so fields that different threads write stay this far apart. */
enum { LINE_PAIR = 128 };
enum { MILLISECOND = 1000000 }; /* Times are in nanoseconds. */
/* So many spins take about a microsecond. A waiting thread reads the clock after each round. */
enum { SPINS = 48 };

/* The CPU's instruction for a spinning thread. backends/llvm/support.py defines it. */
void spin_hint(void);

struct counter {
  _Atomic int64_t value;
  _Atomic int64_t sleepers; /* On the value's cache line, so that reading it costs nothing more. */
  alignas(LINE_PAIR) pthread_mutex_t mutex;
  alignas(64) pthread_cond_t condition;
};

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

/* The counter may be in any state, as it is after a fork. */
static void counter_reset(struct counter *counter) {
  atomic_init(&counter->value, 0);
  atomic_init(&counter->sleepers, 0);
  pthread_mutex_init(&counter->mutex, NULL);
  pthread_cond_init(&counter->condition, NULL);
}

/* Adds one. If that reaches `goal`, it wakes the sleepers and returns true.
 *
 * No wake-up is lost: this thread writes `value` and then reads `sleepers`, and a sleeper does the
 * reverse, so at least one of the two sees the other's write. */
static bool counter_advance(struct counter *counter, int64_t goal) {
  bool reached = ++counter->value == goal;
  if (counter->sleepers && reached) {
    /* A sleeper holds the mutex from its last look at the value until it is asleep. */
    pthread_mutex_lock(&counter->mutex);
    pthread_mutex_unlock(&counter->mutex);
    pthread_cond_broadcast(&counter->condition);
  }
  return reached;
}

static void counter_sleep(struct counter *counter, int64_t goal) {
  pthread_mutex_lock(&counter->mutex);
  counter->sleepers++;
  while (counter->value < goal) pthread_cond_wait(&counter->condition, &counter->mutex);
  counter->sleepers--;
  pthread_mutex_unlock(&counter->mutex);
}

static bool counter_spin(struct counter *counter, int64_t goal) {
  for (int spin = 0; spin < SPINS; spin++) {
    if (counter->value >= goal) return true;
    spin_hint();
  }
  return false;
}

/* Waits until the value reaches `goal`. The thread spins at first. After `yield_after` it also
 * yields its core, which the awaited thread may need, and after `sleep_after` it sleeps. */
static void counter_wait(struct counter *counter, int64_t goal, int64_t yield_after,
                         int64_t sleep_after) {
  if (counter_spin(counter, goal)) return;
  for (int64_t start = now(), waited = 0; waited < sleep_after; waited = now() - start) {
    if (waited >= yield_after) sched_yield();
    if (counter_spin(counter, goal)) return;
  }
  counter_sleep(counter, goal);
}
