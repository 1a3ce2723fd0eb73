/* The thread pool. Each launch is run by a team (see team.h): its caller, and the workers that it
 * has hired. Callers that run at the same time divide the workers evenly among themselves.
 * Workers never exit, so this code must stay loaded. A launch reaches the pool only through its
 * context, so one library's tw_launch and tw_pool can serve the models of any other. */
#include <stdlib.h>

#include "team.h"

/* A worker's stack. Just under 2 MB, so that Linux does not back it with a huge page. */
enum { STACK_BYTES = (2 << 20) - (64 << 10) };

struct worker {
  struct seat seat;
  bool hired;
  int excluded_cpu; /* The CPU that the worker's affinity leaves out, or -1. */
};

struct pool {
  /* Goes up whenever a team may be due more or fewer workers. Leaders read it before each kernel. */
  alignas(LINE_PAIR) _Atomic int64_t changes;

  alignas(LINE_PAIR) int64_t limit; /* How many callers and workers may run at once. */
  int64_t cpus;                     /* How many CPUs they may use. */
  int64_t callers, hired, started;
  struct worker *workers[TWI_MAX_THREADS];
  pthread_mutex_t lock; /* For all of this, and for each worker's `hired`. */
};

struct pool_team {
  struct team team;
  struct pool *pool;
  int64_t wanted;  /* The most threads that it may have. */
  int64_t changes; /* The pool's, when the team was last adjusted. It is -1 before that. */
  int cpu;         /* The leader's, at that time. */
};

static struct pool the_pool;

/* After a fork the child has neither the workers nor the other callers. */
static void reset_pool(void) {
  pthread_mutex_init(&the_pool.lock, NULL);
  the_pool.callers = the_pool.hired = the_pool.started = 0;
}

/* In place of pthread_atfork, which glibc has only in a static archive that a JIT cannot link. */
int __register_atfork(void (*before)(void), void (*parent)(void), void (*child)(void), void *dso);

static void prepare_pool(void) {
  reset_pool();
  __register_atfork(NULL, NULL, reset_pool, NULL);
}

void *tw_pool(int64_t limit) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, prepare_pool);
  pthread_mutex_lock(&the_pool.lock);
  /* A library from before version 3 that was given this pool passes no argument. */
  if (1 <= limit && limit <= TWI_MAX_THREADS) the_pool.limit = limit;
  pthread_mutex_unlock(&the_pool.lock);
  return &the_pool;
}

static void *work(void *seat) {
  serve(seat);
  return NULL;
}

/* Finds the CPUs that the caller may use. Returns their number, which is 0 if it is unknown. */
static int find_cpus(cpu_set_t *allowed) {
  CPU_ZERO(allowed);
  sched_getaffinity(0, sizeof *allowed, allowed);
  return CPU_COUNT(allowed);
}

static bool start_worker(struct pool *pool) {
  cpu_set_t allowed;
  pool->cpus = find_cpus(&allowed);
  struct worker *worker = aligned_alloc(LINE_PAIR, sizeof *worker);
  if (!worker) return false;
  /* A thread often starts on its creator's CPU. */
  *worker = (struct worker){.seat.cpu = sched_getcpu(), .excluded_cpu = -1};
  sem_init(&worker->seat.bell, 0, 0);

  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  int error = pthread_create(&worker->seat.helper, &attributes, work, &worker->seat);
  pthread_attr_destroy(&attributes);
  if (error)
    free(worker);
  else
    pool->workers[pool->started++] = worker;
  return !error;
}

/* Linux tends to wake a thread on the CPU of the thread that wakes it, above all in a virtual
 * machine. The two then take turns for milliseconds while another core is idle. So a worker that
 * sleeps, or that last ran on the leader's CPU, may use all of the leader's CPUs but that one. */
static void keep_off(struct worker *worker, int cpu) {
  struct seat *seat = &worker->seat;
  if (worker->excluded_cpu == cpu || seat->crowded || cpu < 0) return;
  if (!seat->asleep && seat->cpu != cpu) return;
  worker->excluded_cpu = cpu;
  cpu_set_t allowed;
  find_cpus(&allowed);
  CPU_CLR(cpu, &allowed);
  pthread_setaffinity_np(seat->helper, sizeof allowed, &allowed);
}

/* These two need the pool's lock. */

static void dismiss(struct pool_team *own, int64_t kept) {
  int64_t *threads = &own->team.for_kernels.threads;
  for (; *threads > kept; own->pool->hired--, own->pool->changes++)
    ((struct worker *)own->team.seats[--*threads])->hired = false;
}

static void adjust(struct pool_team *own) {
  struct pool *pool = own->pool;
  int64_t *threads = &own->team.for_kernels.threads;
  int64_t limit = MAX(pool->limit, own->wanted), room = MAX(limit - pool->callers, 0);
  /* Every team is due the same number of workers. Those left over go to whoever asks first. */
  int64_t due = room / pool->callers, most = MIN(1 + howmany(room, pool->callers), own->wanted);
  dismiss(own, MIN(most, MAX(1 + due, *threads + room - pool->hired)));
  /* Hiring in order gives a lone caller the same worker for each part of its data every time. */
  for (int64_t i = 0; *threads < most && pool->hired < room; i++) {
    if (i == pool->started && !start_worker(pool)) break;
    if (pool->workers[i]->hired) continue;
    pool->workers[i]->hired = true;
    pool->hired++;
    own->team.seats[(*threads)++] = &pool->workers[i]->seat;
  }
  /* The caller's affinity may have changed. Beside waking a worker, a look costs little. */
  if (*threads > 1 && own->team.seats[1]->asleep) pool->cpus = find_cpus(&(cpu_set_t){0});
  for (int64_t thread = 1; thread < *threads; thread++)
    if (own->team.seats[thread]->crowded != (limit > pool->cpus))
      own->team.seats[thread]->crowded = limit > pool->cpus;
  own->changes = pool->changes;
}

static int32_t staff(struct team *team, bool parallel) {
  struct pool_team *own = (struct pool_team *)team;
  struct pool *pool = own->pool;
  if (!parallel || own->wanted == 1) return TWI_OK;
  int cpu = sched_getcpu();
  if (own->changes != atomic_load_explicit(&pool->changes, memory_order_relaxed)) {
    pthread_mutex_lock(&pool->lock);
    if (own->changes < 0) pool->callers++, pool->changes++;
    adjust(own);
    pthread_mutex_unlock(&pool->lock);
  } else if (cpu == own->cpu) {
    return TWI_OK;
  }
  own->cpu = cpu;
  for (int64_t thread = 1; thread < team->for_kernels.threads; thread++)
    keep_off((struct worker *)team->seats[thread], cpu);
  return TWI_OK;
}

int32_t tw_launch(struct twi_context *context, const struct twi_call *calls, int64_t count,
                  const int64_t *frame, int64_t scratch_bytes) {
  if (count <= 0) return TWI_OK;
  struct pool *pool = context->pool;
  bool parallel = pool && has_parallel_call(calls, count);
  int64_t wanted = parallel ? MIN(MAX(context->threads, 1), TWI_MAX_THREADS) : 1;
  struct pool_team own = {{.prepare = staff}, pool, wanted, .changes = -1};
  own.team.seats = __builtin_alloca(wanted * sizeof *own.team.seats);
  int32_t status = lead(&own.team, wanted, context, calls, count, frame, scratch_bytes);
  if (own.changes >= 0) {
    pthread_mutex_lock(&pool->lock);
    dismiss(&own, 1);
    pool->callers--, pool->changes++;
    pthread_mutex_unlock(&pool->lock);
  }
  return status;
}
