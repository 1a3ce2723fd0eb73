/* The thread pool. A launch, or job, runs a list of kernel calls on a team of threads (see job.h).
 * Its caller owns the pool meanwhile and is thread 0. The others are workers, started when needed.
 * Workers never exit, so this code must stay loaded. A launch reaches the pool only through its
 * context, so one library's tw_launch and tw_pool can serve the models of any other. */
#include "job.h"

/* A worker's stack. Just under 2 MB, so that Linux does not back it with a huge page. */
enum { STACK_BYTES = (2 << 20) - (64 << 10) };
/* An idle worker spins this long, which bridges the gap between two runs in a Python loop. */
enum { SLEEP_WHEN_IDLE_AFTER = MILLISECOND };
/* A waiting thread spins this long before it yields, which can cost its team a time slice. */
enum { YIELD_AFTER = MILLISECOND };

/* Each worker waits on a counter of its own, so a small team does not disturb the other workers. */
struct worker {
  struct counter jobs;

  /* Only the pool's owner uses these. */
  alignas(LINE_PAIR) int64_t jobs_given; /* Copies jobs.value, on another cache line. */
  pthread_t handle;
  int excluded_cpu; /* The CPU that the worker's affinity leaves out, or -1. */

  alignas(LINE_PAIR) struct pool *pool;
  int64_t thread;
  _Atomic int last_cpu; /* Where the worker finished its latest job. */
};

struct pool {
  struct counter arrivals; /* Counts the threads' arrivals at barriers. */
  struct job job;

  alignas(LINE_PAIR) _Atomic int64_t busy; /* 1 while a caller owns the pool. */
  int64_t started;                         /* The number of workers. */
  int64_t cpus;                            /* The number of CPUs that they may use. */

  struct worker workers[TWI_MAX_THREADS]; /* By thread number, so the first is unused. */
};

static struct pool the_pool;

/* After a fork the child has neither the workers nor the thread that may have owned the pool. */
static void reset_pool(void) {
  atomic_init(&the_pool.busy, 0);
  the_pool.started = 0;
  counter_reset(&the_pool.arrivals);
}

/* In place of pthread_atfork, which glibc has only in a static archive that a JIT cannot link. */
int __register_atfork(void (*before)(void), void (*parent)(void), void (*child)(void), void *dso);

static void prepare_pool(void) {
  counter_reset(&the_pool.arrivals);
  __register_atfork(NULL, NULL, reset_pool, NULL);
}

void *tw_pool(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, prepare_pool);
  return &the_pool;
}

/* Runs a thread's part of the pool's job, and returns the job's `yield_after`. */
static int64_t take_part(struct pool *pool, int64_t thread, int64_t **times) {
  struct job job = pool->job; /* A copy, since the next job may replace it before this returns. */
  struct team team = {{barrier}, &pool->arrivals, job.arrivals, job.threads, job.yield_after};
  run_job(&job, thread, &team.for_kernels, times);
  return job.yield_after;
}

static void *work(void *argument) {
  struct worker *worker = argument;
  for (int64_t job = 1, yield_after = 0;; job++) {
    counter_wait(&worker->jobs, job, yield_after, SLEEP_WHEN_IDLE_AFTER);
    yield_after = take_part(worker->pool, worker->thread, NULL);
    atomic_store_explicit(&worker->last_cpu, sched_getcpu(), memory_order_relaxed);
  }
}

/* Finds the CPUs that the caller may use, and notes their number, which is 0 if it is unknown. */
static void find_cpus(struct pool *pool, cpu_set_t *allowed) {
  CPU_ZERO(allowed);
  sched_getaffinity(0, sizeof *allowed, allowed);
  pool->cpus = CPU_COUNT(allowed);
}

static bool start_worker(struct pool *pool, int64_t thread) {
  cpu_set_t allowed;
  find_cpus(pool, &allowed);
  struct worker *worker = &pool->workers[thread];
  counter_reset(&worker->jobs);
  worker->jobs_given = 0;
  worker->excluded_cpu = -1;
  worker->pool = pool;
  worker->thread = thread;
  atomic_init(&worker->last_cpu, sched_getcpu()); /* A thread often starts on its creator's CPU. */

  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  int error = pthread_create(&worker->handle, &attributes, work, worker);
  pthread_attr_destroy(&attributes);
  return error == 0;
}

/* Lets a worker use all of the caller's CPUs but `cpu`, if there is a CPU for each thread. */
static void exclude_cpu(struct worker *worker, int cpu, int64_t threads) {
  worker->excluded_cpu = cpu;
  cpu_set_t allowed;
  find_cpus(worker->pool, &allowed);
  if (worker->pool->cpus < threads || cpu < 0 || cpu >= CPU_SETSIZE) return;
  CPU_CLR(cpu, &allowed);
  pthread_setaffinity_np(worker->handle, sizeof allowed, &allowed);
}

/* Linux tends to wake a thread on the CPU of the thread that wakes it, above all in a virtual
 * machine. The two then take turns for milliseconds while another core is idle. So a worker that
 * sleeps, or that last ran on the caller's CPU, is first excluded from that CPU. */
static void give_job(struct worker *worker, int cpu, int64_t threads) {
  if (worker->excluded_cpu != cpu &&
      (worker->jobs.sleepers ||
       atomic_load_explicit(&worker->last_cpu, memory_order_relaxed) == cpu))
    exclude_cpu(worker, cpu, threads);
  counter_advance(&worker->jobs, ++worker->jobs_given);
}

/* Runs a job on `wanted` threads, or as many as can be started. Returns false at once if another
 * caller owns the pool. This one then runs alone, rather than wait behind a long run. */
static bool try_to_run(struct pool *pool, const struct job *job, int64_t wanted, int64_t **times) {
  if (atomic_exchange_explicit(&pool->busy, 1, memory_order_acquire)) return false;
  while (pool->started + 1 < wanted && start_worker(pool, pool->started + 1)) pool->started++;
  int64_t threads = MIN(pool->started + 1, wanted);
  int64_t arrivals = atomic_load_explicit(&pool->arrivals.value, memory_order_relaxed);
  pool->job = *job;
  pool->job.threads = threads;
  pool->job.arrivals = arrivals;
  /* With more threads than CPUs, spinning only delays the thread that is awaited. */
  pool->job.yield_after = threads > pool->cpus ? 0 : YIELD_AFTER;

  int cpu = sched_getcpu();
  for (int64_t thread = 1; thread < threads; thread++)
    give_job(&pool->workers[thread], cpu, threads);
  take_part(pool, 0, times);
  atomic_store_explicit(&pool->busy, 0, memory_order_release);
  return true;
}

int32_t tw_launch(struct twi_context *context, const struct twi_call *calls, int64_t count,
                  const int64_t *frame, int64_t scratch_bytes) {
  if (count <= 0) return TWI_OK;
  bool parallel = has_parallel_call(calls, count);
  int64_t wanted = parallel ? MIN(MAX(context->threads, 1), TWI_MAX_THREADS) : 1;

  int64_t stride = scratch_stride(scratch_bytes);
  char *scratch = context->reserve(&context->scratch, stride * wanted, 0);
  if (!scratch) return TWI_NO_SCRATCH;

  struct job job = {calls, count, frame, context->weights, scratch, stride, .threads = 1};
  int64_t **times = context->times ? &context->times : NULL;
  if (wanted == 1 || !context->pool || !try_to_run(context->pool, &job, wanted, times))
    run_job(&job, 0, &(struct twi_team){no_barrier}, times);
  return TWI_OK;
}
