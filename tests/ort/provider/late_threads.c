/* Runs the provider's team.c on a pool whose second thread comes only once the first kernel has
 * begun, or in the last run before the caller. For each run, it prints how many threads each of its
 * two kernels was shared among. It fails unless the caller leads. */
#include "team.c"

#include <unistd.h>

enum { SEATS = 4, TURNS = 64, PATIENCE_S = 60 };

static bool pool_is_busy; /* The second thread then never comes. */
static bool second_is_early;
static atomic_bool begun, helped, second_read_clock;
static pthread_t leader;

/* Time passes only in a kernel, so nothing depends on the machine's speed. */
static atomic_long seconds;
int clock_gettime(clockid_t clock, struct timespec *time) {
  if (!pthread_equal(pthread_self(), leader)) second_read_clock = true;
  *time = (struct timespec){.tv_sec = seconds};
  return 0;
}

/* The leader stays in its first turns until the second thread has run some. */
static void turns(const int64_t *args, int64_t first, int64_t end, void *scratch) {
  begun = true;
  if (!pthread_equal(pthread_self(), leader)) helped = true;
  while (!helped && !pool_is_busy) sched_yield();
}

static void kernel(const int64_t *args, int64_t thread, int64_t threads, void *scratch,
                   struct twi_team *team) {
  printf("%d ", (int)team->threads);
  team->share(team, turns, args, TURNS, LEAST_CLAIM);
  seconds++;
}

static int32_t entry(struct twi_context *context, const struct twi_tensor *inputs,
                     struct twi_tensor *outputs) {
  if (!pthread_equal(pthread_self(), leader)) _exit(1);
  struct twi_call calls[] = {{kernel, .parallel = true}, {kernel, .parallel = true}};
  return launch_on_team(context, calls, 2, NULL, 0);
}

static void *come_second(void *run) {
  while (!begun && !second_is_early) sched_yield();
  if (!pool_is_busy) come(run, 1);
  return NULL;
}

static OrtStatus *parallel_for(const OrtKernelContext *context, void (*task)(void *, size_t),
                               size_t count, size_t batches, void *run) {
  pthread_t second;
  leader = pthread_self();
  begun = helped = second_read_clock = false;
  pthread_create(&second, NULL, come_second, run);
  while (second_is_early && !second_read_clock) sched_yield();
  task(run, 0);
  pthread_join(second, NULL);
  return NULL;
}

const OrtApi *ort = &(OrtApi){.KernelContext_ParallelFor = parallel_for};

const volatile bool *terminate_flag(struct provider *provider, const OrtKernelContext *kernel) {
  static const bool never;
  return &never;
}

static void *reserve(struct twi_storage *storage, int64_t bytes, int64_t keep) { return storage; }

int main(void) {
  alarm(PATIENCE_S);
  struct part part = {.provider = &(struct provider){0},
                      .function = &(struct twi_function){.run = entry}};
  struct seats *seats = make_seats(SEATS);
  for (int run = 0; run < 5; run++) {
    int32_t result;
    pool_is_busy = run == 2;
    second_is_early = run == 4;
    run_on_team(&part, seats, NULL, &(struct twi_context){.reserve = reserve}, NULL, NULL, &result);
    if (result != TWI_OK) return 1;
    puts("");
  }
}
