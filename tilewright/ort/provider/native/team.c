/* Runs a part on ONNX Runtime's own thread pool, so that no second pool competes for the cores.
 *
 * That pool promises neither how many threads take a task nor when. So each thread that comes takes
 * a seat, and stays until the run ends. The first one leads: it runs the host program, and shares
 * each kernel with the others. They come a little later, so at first it also posts loops at empty
 * seats. Otherwise the first kernel, which is all that some parts have, would run on one thread. */
#include "provider.h"

#include "support/team.h"

/* Added to the count of threads at the end of a run, so that those that still come find no seat. */
enum { FULL = 1 << 30 };
/* Time enough to wake a sleeping thread. One that takes longer is busy, as with another run, and
 * gets a share only of the kernels that start after it has come. */
enum { EXPECT_FOR = 200 * MICROSECOND };
/* Time enough for the caller to hand out the pool's tasks, and start one itself. */
enum { WAIT_FOR_CALLER = 20 * MICROSECOND };

struct seats {
  alignas(LINE_PAIR) atomic_int taken;
  int count;
  struct seat **list; /* By thread number, so the first is the leader's. */
  struct place {
    struct seat seat;
    atomic_int *movers;   /* The helper's. */
    atomic_bool occupied; /* Whether that and the seat's `helper` are set. */
  } places[];
};

struct run {
  struct team team;
  struct seats *seats;
  twi_entry *entry;
  struct twi_context *context;
  const struct twi_tensor *inputs;
  struct twi_tensor *outputs;
  const volatile bool *terminate;
  pthread_t caller;
  int callers_cpu;
  int expected;  /* How many threads should come, or 0 once it is too late for them. */
  int64_t start; /* The time at which they were called. */
  int came;      /* How many did. */
  bool was_parallel;
  int32_t result;
};

/* The run that this thread leads. */
static _Thread_local struct run *led;
/* How many leaders are changing this thread's affinity. It takes no other seat meanwhile, since the
 * next leader would mistake that affinity for its usual one. */
static _Thread_local atomic_int movers;

void spin_hint(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  __asm__ volatile("isb");
#endif
}

struct seats *make_seats(int count) {
  size_t bytes = sizeof(struct seats) + count * (sizeof(struct place) + sizeof(struct seat *));
  struct seats *seats = aligned_alloc(LINE_PAIR, roundup(bytes, LINE_PAIR));
  if (!seats) return NULL;
  memset(seats, 0, bytes);
  seats->count = count;
  seats->list = (struct seat **)&seats->places[count];
  for (int i = 0; i < count; i++) {
    seats->list[i] = &seats->places[i].seat;
    sem_init(&seats->list[i]->bell, 0, 0);
  }
  return seats;
}

static int32_t welcome(struct team *team, bool parallel) {
  struct run *run = (struct run *)team;
  if (parallel) {
    int taken = atomic_load_explicit(&run->seats->taken, memory_order_relaxed);
    if (taken < run->expected && now() - run->start > EXPECT_FOR) run->expected = 0;
    team->for_kernels.threads = MAX(taken, run->expected);
    run->was_parallel = true;
  }
  return *run->terminate ? TWI_STOPPED : TWI_OK;
}

int32_t launch_on_team(struct twi_context *context, const struct twi_call *calls, int64_t count,
                       const int64_t *frame, int64_t scratch_bytes) {
  int most = has_parallel_call(calls, count) ? led->seats->count : 1;
  return lead(&led->team, most, context, calls, count, frame, scratch_bytes);
}

static int32_t should_stop(void) { return *led->terminate; }

/* ONNX Runtime waits for every helper to leave, which takes a descheduled one a whole time slice.
 * So a late one leaves on the leader's CPU, while the leader naps. A mere yield would not do, since
 * the helper goes on to spin in ONNX Runtime's pool, and would keep the CPU. */
static void see_off(struct place *place) {
  for (int64_t start = now(); now() - start < CHECK_EVERY;)
    if (spin_while(&place->seat, CLOSED)) return;
  if (!place->occupied) return;
  ++*place->movers;
  cpu_set_t usual;
  int cpu = place->occupied ? bring_here(place->seat.helper, &usual) : -1;
  if (cpu >= 0) {
    do nanosleep(&(struct timespec){.tv_nsec = MICROSECOND}, NULL);
    while (place->occupied);
    send_away(place->seat.helper, cpu, &usual);
  }
  --*place->movers;
}

static void run_entry(struct run *run) {
  led = run;
  run->context->should_stop = should_stop;
  run->context->error = TWI_STOPPABLE;
  run->result = run->entry(run->context, run->inputs, run->outputs);
  int count = run->came = atomic_fetch_add(&run->seats->taken, FULL);
  for (int thread = 1; thread < count; thread++) {
    run->seats->list[thread]->state = CLOSED;
    wake(run->seats->list[thread]);
  }
  for (int thread = 1; thread < count; thread++) see_off(&run->seats->places[thread]);
}

/* Linux tends to wake a thread on the CPU of the thread that wakes it, and the two then take turns
 * for milliseconds. */
static void step_aside(int cpu) {
  cpu_set_t usual;
  if (cpu >= 0 && sched_getcpu() == cpu && sched_getaffinity(0, sizeof usual, &usual) == 0)
    send_away(pthread_self(), cpu, &usual);
}

/* If the same thread leads each run, every thread has the same share of the data as last time, and
 * finds it in its own cache. The wait is bounded, since the caller may get no task at all. */
static void let_caller_lead(struct run *run) {
  while (!run->seats->taken && now() - run->start < WAIT_FOR_CALLER) spin_hint();
}

/* The pool calls this once for each seat, from whichever of its threads are free. */
static void come(void *argument, size_t task) {
  struct run *run = argument;
  while (movers) sched_yield();
  if (!pthread_equal(pthread_self(), run->caller)) {
    step_aside(run->callers_cpu);
    let_caller_lead(run);
  }
  int thread = atomic_fetch_add(&run->seats->taken, 1);
  if (thread == 0) {
    run_entry(run);
  } else if (thread < FULL) {
    struct place *place = &run->seats->places[thread];
    place->seat.helper = pthread_self();
    place->movers = &movers;
    place->occupied = true;
    serve(&place->seat);
    place->occupied = false;
    place->seat.state = IDLE;
  }
}

/* Calls the part's entry, whose status goes to `result`. */
OrtStatus *run_on_team(struct part *part, struct seats *seats, const OrtKernelContext *kernel,
                       struct twi_context *context, const struct twi_tensor *inputs,
                       struct twi_tensor *outputs, int32_t *result) {
  struct run run = {{.prepare = welcome, .seats = seats->list},
                    seats, part->function->run, context, inputs, outputs,
                    .terminate = terminate_flag(part->provider, kernel)};
  run.caller = pthread_self();
  run.callers_cpu = sched_getcpu();
  seats->taken = 0;
  if (part->runs_alone) {
    come(&run, 0);
  } else {
    /* ONNX Runtime does not tell the size of its pool, so that is learned from who comes. */
    atomic_int *largest = &part->provider->largest_team;
    run.expected = *largest ? *largest : seats->count;
    run.start = now();
    TRY(ort->KernelContext_ParallelFor(kernel, come, seats->count, 0, &run));
    if (run.came > *largest) *largest = run.came;
  }
  if (run.was_parallel) part->was_parallel = true;
  part->runs_alone = !part->was_parallel && run.result == TWI_OK;
  *result = run.result != TWI_OK && *run.terminate ? TWI_STOPPED : run.result;
  return NULL;
}
