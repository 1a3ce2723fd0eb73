/* Runs a part on ONNX Runtime's own thread pool, so that no second pool competes for the cores.
 *
 * Kernels need threads that all run at once and meet at barriers, but that pool promises neither
 * how many threads take a task nor when. So each thread that comes takes a seat, and stays until
 * the run ends. The first one leads: it runs the host program, and gives each kernel to those that
 * are seated by then. A thread that comes late joins at a later kernel. */
#include "provider.h"

#include "support/job.h"

/* The leader waits this long for the threads that usually come. After the time that waking one
 * takes, it also yields, since that one may be waiting for the leader's own CPU. */
enum { WAIT_FOR_TEAM = MILLISECOND, WAKING = MILLISECOND / 20 };
/* A seated thread spins this long before it yields. */
enum { YIELD_AFTER = MILLISECOND };
/* A full team gets this many kernels at once. Between two such jobs the run can be terminated. */
enum { CALLS_IN_A_JOB = 8 };
/* Added to the count of threads at the end of a run, so that those that still come find no seat. */
enum { CLOSED = 1 << 30 };

struct seat {
  struct counter jobs;
  alignas(LINE_PAIR) int64_t jobs_given; /* Only the leader uses this. */
};

struct seats {
  struct counter arrivals; /* At barriers. */
  struct job job;          /* With no threads, it ends the run. */
  alignas(LINE_PAIR) atomic_int taken;
  int count;
  struct seat seat[]; /* By thread number, so the first is unused. */
};

struct run {
  struct seats *seats;
  twi_entry *entry;
  struct twi_context *context;
  const struct twi_tensor *inputs;
  struct twi_tensor *outputs;
  const volatile bool *terminate;
  pthread_t caller;
  int callers_cpu, usual_threads, threads;
  bool waits, was_parallel;
  int32_t result;
};

/* The run that this thread leads. */
static _Thread_local struct run *led;

void spin_hint(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  __asm__ volatile("isb");
#endif
}

struct seats *make_seats(int count) {
  struct seats *seats = aligned_alloc(LINE_PAIR, sizeof *seats + count * sizeof(struct seat));
  if (!seats) return NULL;
  seats->count = count;
  counter_reset(&seats->arrivals);
  for (int i = 0; i < count; i++) counter_reset(&seats->seat[i].jobs);
  return seats;
}

static void take_part(struct seats *seats, int64_t thread) {
  struct job job = seats->job; /* A copy, since the next job may replace it before this returns. */
  struct team team = {{barrier}, &seats->arrivals, job.arrivals, job.threads, YIELD_AFTER};
  run_job(&job, thread, &team.for_kernels, NULL);
}

static void give_job(struct seats *seats, struct job job, int threads) {
  seats->job = job;
  for (int thread = 1; thread < threads; thread++)
    counter_advance(&seats->seat[thread].jobs, ++seats->seat[thread].jobs_given);
}

static void wait_for_team(struct run *run) {
  run->waits = false;
  for (int64_t start = now(); run->seats->taken < run->usual_threads; spin_hint()) {
    int64_t waited = now() - start;
    if (waited > WAIT_FOR_TEAM) return;
    if (waited > WAKING) sched_yield();
  }
}

int32_t launch_on_team(struct twi_context *context, const struct twi_call *calls, int64_t count,
                       const int64_t *frame, int64_t scratch_bytes) {
  struct run *run = led;
  struct seats *seats = run->seats;
  struct job job = {.frame = frame, .weights = context->weights};
  job.scratch_stride = scratch_stride(scratch_bytes);
  for (int64_t done = 0; done < count; done += job.count) {
    if (*run->terminate) return TWI_STOPPED;
    job.calls = calls + done;
    job.count = MIN(count - done, CALLS_IN_A_JOB);
    bool parallel = has_parallel_call(job.calls, job.count);
    run->was_parallel |= parallel;
    if (parallel && run->waits) wait_for_team(run);
    job.threads = parallel ? seats->taken : 1;
    if (parallel && job.threads < run->usual_threads) job.count = 1;
    job.scratch = context->reserve(&context->scratch, job.scratch_stride * job.threads, 0);
    if (!job.scratch) return TWI_NO_SCRATCH;
    if (job.threads == 1) {
      run_job(&job, 0, &(struct twi_team){no_barrier}, NULL);
    } else {
      job.arrivals = seats->arrivals.value;
      give_job(seats, job, job.threads);
      take_part(seats, 0);
    }
  }
  return TWI_OK;
}

static int32_t should_stop(void) { return *led->terminate; }

static void lead(struct run *run) {
  led = run;
  run->context->should_stop = should_stop;
  run->context->error = TWI_STOPPABLE;
  run->result = run->entry(run->context, run->inputs, run->outputs);
  run->threads = atomic_fetch_add(&run->seats->taken, CLOSED);
  give_job(run->seats, (struct job){0}, run->threads);
}

static void follow(struct seats *seats, int thread) {
  for (int64_t job = 1;; job++) {
    counter_wait(&seats->seat[thread].jobs, job, YIELD_AFTER, SLEEP_AT_BARRIER_AFTER);
    if (seats->job.threads == 0) return;
    take_part(seats, thread);
  }
}

/* Linux tends to wake a thread on the CPU of the thread that wakes it, and the two then take turns
 * for milliseconds. Excluding that CPU for a moment moves this thread to another at once. */
static void step_aside(int cpu) {
  cpu_set_t allowed, others;
  if (cpu < 0 || sched_getcpu() != cpu || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  others = allowed;
  CPU_CLR(cpu, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}

/* The pool calls this once for each seat, from whichever of its threads are free. */
static void come(void *argument, size_t task) {
  struct run *run = argument;
  if (!pthread_equal(pthread_self(), run->caller)) step_aside(run->callers_cpu);
  int thread = atomic_fetch_add(&run->seats->taken, 1);
  if (thread == 0)
    lead(run);
  else if (thread < CLOSED)
    follow(run->seats, thread);
}

/* Calls the part's entry, whose status goes to `result`. */
OrtStatus *run_on_team(struct part *part, struct seats *seats, const OrtKernelContext *kernel,
                       struct twi_context *context, const struct twi_tensor *inputs,
                       struct twi_tensor *outputs, int32_t *result) {
  struct provider *provider = part->provider;
  struct run run = {seats, part->function->run, context, inputs, outputs,
                    .terminate = terminate_flag(provider)};
  run.caller = pthread_self();
  run.callers_cpu = sched_getcpu();
  seats->taken = 0;
  if (part->runs_alone) {
    come(&run, 0);
  } else {
    for (int i = 1; i < seats->count; i++) seats->seat[i].jobs.value = seats->seat[i].jobs_given = 0;
    /* Another run may hold the pool's threads for long, so there is no point in waiting then. */
    bool only_team = run.waits = atomic_fetch_add(&provider->teams, 1) == 0;
    run.usual_threads = provider->usual_threads;
    OrtStatus *status = ort->KernelContext_ParallelFor(kernel, come, seats->count, 0, &run);
    only_team &= atomic_fetch_sub(&provider->teams, 1) == 1;
    TRY(status);
    if (only_team && run.was_parallel) provider->usual_threads = run.threads;
  }
  if (run.was_parallel) part->was_parallel = true;
  part->runs_alone = !part->was_parallel && run.result == TWI_OK;
  *result = run.result != TWI_OK && *run.terminate ? TWI_STOPPED : run.result;
  return NULL;
}
