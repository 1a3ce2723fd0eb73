// Runs a grid, one thread at a time.
//
// A thread runs until it waits or exits, and a warp until all of it is at a barrier. That puts
// threads as far apart as CUDA allows, so a missing barrier shows in one order or the other.
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

#include <cstdarg>

#include "driver.h"
#include "fibers.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace sim {

// CUDA gives a thread up to 512 KB of local memory.
constexpr size_t kStackBytes = 640 << 10, kStackGuardBytes = 64 << 10;

struct Thread {
  enum State { unstarted, ready, at_barrier, at_collective, exited } state;
  uint3 index;
  void* stack;
  int line;
  unsigned mask;
  bool orders_memory;
  Resolve resolve;
  void* operand;
};

static struct {
  const Launch* launch;
  Thread threads[kMaxThreads];
  int count, step;
  Thread* running;
  void* scheduler;
  char* stacks;
  uint64_t barriers;
  uint32_t warp_syncs;
  sigjmp_buf escape;
  pthread_t host_thread;
  Fault fault;
  char reason[512];
} grid;

const Launch& running_launch() { return *grid.launch; }
Moment now() { return {grid.barriers, grid.warp_syncs, int(grid.running - grid.threads)}; }

bool on_a_thread_stack(const char* address) {
  return Span{grid.stacks, kMaxThreads * kStackBytes}.holds(address, 1);
}

void fault(Fault kind, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(grid.reason, sizeof grid.reason, format, values);
  va_end(values);
  grid.fault = kind;
  siglongjmp(grid.escape, 1);
}

static void enter(Thread& thread) {
  grid.running = &thread;
  threadIdx = thread.index;
}

static void suspend(Thread::State state) {
  grid.running->state = state;
  switch_stack(&grid.running->stack, grid.scheduler);
}

void barrier(int line) {
  grid.running->line = line;
  suspend(Thread::at_barrier);
}

// A thread may reach the next barrier before another has left this one, so two rounds are kept.
int barrier_with_votes(int line, int vote) {
  static uint64_t voted[2];
  uint64_t round = grid.barriers;
  if (vote) voted[round % 2] = round;
  barrier(line);
  return voted[round % 2] == round;
}

void collective(unsigned mask, Resolve resolve, void* operand, bool orders_memory) {
  Thread& thread = *grid.running;
  if (!(mask >> now().thread % kWarpSize & 1))
    fault(Fault::launch_failed, "a lane is missing from its own mask");
  thread.mask = mask;
  thread.resolve = resolve;
  thread.operand = operand;
  thread.orders_memory = orders_memory;
  suspend(Thread::at_collective);
}

// A thread that exits hands its stack to the next, so a warp that never waits needs one switch.
static void thread_body() {
  for (;;) {
    grid.launch->kernel->entry.run(grid.launch->slots.data());
    int id = now().thread, next = id + grid.step;
    if (next < 0 || next >= grid.count || next / kWarpSize != id / kWarpSize ||
        grid.threads[next].state != Thread::unstarted)
      suspend(Thread::exited);
    grid.running->state = Thread::exited;
    enter(grid.threads[next]);
  }
}

static void resume(Thread& thread) {
  if (thread.state == Thread::unstarted) {
    size_t id = &thread - grid.threads;
    // Staggered, or the tops of all stacks would share a few cache sets.
    char* top = grid.stacks + (id + 1) * kStackBytes - id % 61 * 576;
    thread.stack = prepare_stack(top, thread_body);
  }
  enter(thread);
  switch_stack(&grid.scheduler, thread.stack);
}

// Completes the collective at which `leader` waits, if all of its lanes have come.
static bool complete(Thread* warp, int lanes, Thread& leader) {
  void* operands[kWarpSize] = {};
  for (int lane = 0; lane < lanes; ++lane) {
    const Thread& thread = warp[lane];
    if (!(leader.mask >> lane & 1) || thread.state == Thread::exited) continue;
    if (thread.state != Thread::at_collective || thread.mask != leader.mask ||
        thread.resolve != leader.resolve)
      return false;
    operands[lane] = thread.operand;
  }
  enter(leader);
  leader.resolve(operands);
  grid.warp_syncs += leader.orders_memory;
  for (int lane = 0; lane < lanes; ++lane)
    if (operands[lane]) warp[lane].state = Thread::ready;
  return true;
}

static void run_warp(Thread* warp, int lanes) {
  for (;;) {
    for (int i = 0; i < lanes; ++i) {
      Thread& thread = warp[grid.step > 0 ? i : lanes - 1 - i];
      if (thread.state == Thread::unstarted || thread.state == Thread::ready) resume(thread);
    }
    Thread* stuck = nullptr;
    bool progress = false;
    for (Thread* thread = warp; thread < warp + lanes; ++thread) {
      if (thread->state != Thread::at_collective) continue;
      if (complete(warp, lanes, *thread)) progress = true;
      else stuck = thread;
    }
    if (progress) continue;
    if (!stuck) return;
    enter(*stuck);
    fault(Fault::launch_failed, "warp divergence: not all lanes of the mask reach this operation");
  }
}

// Returns false when every thread has exited.
static bool pass_barrier() {
  Thread *begin = grid.threads, *end = begin + grid.count, *first = begin;
  while (first < end && first->state == Thread::exited) ++first;
  if (first == end) return false;
  for (Thread* thread = begin; thread < end; ++thread) {
    if (thread->state == Thread::exited || thread->line != first->line) {
      enter(*thread);
      fault(Fault::launch_failed, "barrier divergence: it misses the __syncthreads() on line %d",
            first->line);
    }
    thread->state = Thread::ready;
  }
  return true;
}

static void run_block() {
  reset_shared_memory();
  for (int id = 0; id < grid.count; ++id) grid.threads[id].state = Thread::unstarted;
  int warps = (grid.count + kWarpSize - 1) / kWarpSize;
  do {
    ++grid.barriers;
    for (int i = 0; i < warps; ++i) {
      int first = (grid.step > 0 ? i : warps - 1 - i) * kWarpSize;
      run_warp(grid.threads + first, std::min(kWarpSize, grid.count - first));
      if (is_counting()) count_warp();
    }
  } while (pass_barrier());
}

static uint3 unflatten(uint64_t id, uint3 size) {
  return {unsigned(id % size.x), unsigned(id / size.x % size.y), unsigned(id / size.x / size.y)};
}

static void run_blocks(const Launch& launch) {
  gridDim = launch.grid;
  blockDim = launch.block;
  grid.count = blockDim.x * blockDim.y * blockDim.z;
  for (int id = 0; id < grid.count; ++id) grid.threads[id].index = unflatten(id, blockDim);
  uint64_t blocks = uint64_t(gridDim.x) * gridDim.y * gridDim.z;
  Launch counted = launch;
  counted.kernel = launch.kernel->counted;
  begin_counting(launch);
  for (uint64_t i = 0; i < blocks; ++i) {
    grid.launch = choose_for_counting(launch, i, blocks) ? &counted : &launch;
    bool reverse = launch.order == Order::reverse || (launch.order == Order::mixed && i % 2);
    grid.step = reverse ? -1 : 1;
    blockIdx = unflatten(launch.order == Order::reverse ? blocks - 1 - i : i, gridDim);
    run_block();
  }
  end_counting(launch);
}

// Turns the signals that a kernel raises into faults, for as long as it lives.
class SignalTrap {
 public:
  SignalTrap() {
    static char handler_stack[1 << 17];
    stack_t own{handler_stack, 0, sizeof handler_stack};
    sigaltstack(&own, &previous_stack);
    struct sigaction action {};
    action.sa_sigaction = handle;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    for (int signal : kSignals) sigaction(signal, &action, &previous[signal]);
  }

  ~SignalTrap() {
    for (int signal : kSignals) sigaction(signal, &previous[signal], nullptr);
    sigaltstack(&previous_stack, nullptr);
  }

 private:
  static void handle(int signal, siginfo_t* info, void*) {
    if (!pthread_equal(pthread_self(), grid.host_thread)) {
      // Not a kernel's doing. The instruction will fault again, under the program's own handler.
      sigaction(signal, &previous[signal], nullptr);
      return;
    }
    if (signal == SIGFPE) fault(Fault::launch_failed, "an integer division by zero or overflow");
    fault(Fault::illegal_address, "an access out of bounds, at %p", info->si_addr);
  }

  static constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE};
  static inline struct sigaction previous[NSIG];
  stack_t previous_stack;
};

static char* map_stacks() {
  void* mapped = mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(mapped != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY, "no room for the threads' stacks");
  char* stacks = static_cast<char*>(mapped);
  for (size_t id = 0; id < kMaxThreads; ++id)
    mprotect(stacks + id * kStackBytes, kStackGuardBytes, PROT_NONE);
  return stacks;
}

void run_grid(const Launch& launch) {
  if (!grid.stacks) grid.stacks = map_stacks();
  grid.launch = &launch;
  grid.host_thread = pthread_self();
  SignalTrap trap;
  if (sigsetjmp(grid.escape, 0) == 0) return run_blocks(launch);
  char where[128];
  snprintf(where, sizeof where, ", block (%u, %u, %u), thread (%u, %u, %u): ", blockIdx.x,
           blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z);
  throw Error{CUresult(grid.fault), launch.kernel->name + where + grid.reason};
}

}  // namespace sim
