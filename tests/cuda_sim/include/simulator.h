// What a kernel built by g++ and the stand-in driver know of each other.
#pragma once

struct uint3 {
  unsigned x, y, z;
};

// One simulated thread runs at a time, so the scheduler simply sets these.
extern "C" uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace sim {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffffu;

// The values are those of CUresult, which kernels do not include.
enum class Fault { illegal_address = 700, misaligned_address = 716, launch_failed = 719 };

// A kernel, which takes each argument from a slot of 64 bits.
struct Entry {
  void (*run)(const unsigned long long* slots);
  // A letter for each parameter: 'p' for a pointer, or else its size in bytes as a digit.
  const char* signature;
};

// Ends the launch, and reports the running thread.
[[noreturn]] void fault(Fault kind, const char* format, ...) __attribute__((format(printf, 2, 3)));

void barrier(int line);
// A barrier that also tells whether any thread of the block gave a vote that is not 0.
int barrier_with_votes(int line, int vote);

// Waits for the lanes in `mask`, and has `resolve` called once with the operand of each. A lane
// that has exited or does not exist has a null operand.
using Resolve = void (*)(void* const* operands);
void collective(unsigned mask, Resolve resolve, void* operand, bool orders_memory);

// The shared memory that the launch asked for, which an `extern __shared__` array names.
void* dynamic_shared();

}  // namespace sim
