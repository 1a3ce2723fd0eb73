// The calls that g++'s -fsanitize puts into kernels. Its own run-time libraries know nothing of
// device allocations, barriers or fibers, so these stand in for them.
#include "driver.h"

namespace sim {

// Warps run one after another between barriers. So if any earlier read races with a write, the
// first or one of the last two threads to read does.
struct History {
  Moment write, first_read, previous_read, last_read;
  bool in_flight = false;
};

static bool races(const Moment& earlier, const Moment& later) {
  if (earlier.barriers != later.barriers || earlier.thread == later.thread) return false;
  bool same_warp = earlier.thread / kWarpSize == later.thread / kWarpSize;
  return !same_warp || earlier.warp_syncs == later.warp_syncs;
}

static History* histories_of(size_t offset, size_t size) {
  // By byte of a kernel's shared memory. Barriers are counted across launches, so none is stale.
  static auto& histories = *new std::vector<History>;
  if (histories.size() < offset + size) histories.resize(offset + size);
  return &histories[offset];
}

void set_in_flight(size_t offset, size_t size, bool in_flight) {
  for (History* history = histories_of(offset, size); size--; ++history)
    history->in_flight = in_flight;
}

void check_shared(size_t offset, size_t size, bool writes) {
  Moment moment = now();
  auto check = [&](const Moment& earlier, const char* did) {
    if (races(earlier, moment))
      fault(Fault::launch_failed, "a race: it %s shared memory that thread %d %s, with no barrier",
            writes ? "writes" : "reads", earlier.thread, did);
  };
  for (History* history = histories_of(offset, size); size--; ++history) {
    if (history->in_flight)
      fault(Fault::launch_failed, "it %s the target of thread %d's asynchronous copy before the wait",
            writes ? "writes" : "reads", history->write.thread);
    check(history->write, "wrote");
    if (writes) {
      for (const Moment* read : {&history->first_read, &history->previous_read, &history->last_read})
        check(*read, "read");
      history->write = moment;
    } else {
      if (history->first_read.barriers != moment.barriers) history->first_read = moment;
      if (history->last_read.thread != moment.thread) history->previous_read = history->last_read;
      history->last_read = moment;
    }
  }
}

static bool is_builtin_variable(const char* address, size_t size) {
  for (uint3* variable : {&threadIdx, &blockIdx, &blockDim, &gridDim})
    if (Span{reinterpret_cast<char*>(variable), sizeof(uint3)}.holds(address, size)) return true;
  return false;
}

static void check_access(const void* place, const char* address, size_t size, bool writes) {
  if (on_a_thread_stack(address) || is_builtin_variable(address, size)) return;
  if (is_counting()) return count_access(place, address, size, writes);
  const Launch& launch = running_launch();
  if (auto offset = shared_offset(address, size)) return check_shared(*offset, size, writes);
  const Allocation* allocation = allocation_behind(address);
  if (allocation && Span{allocation->bytes, allocation->size}.holds(address, size)) return;
  // A warp's collectives run on the host thread's stack, where this very frame is then.
  char* frame = static_cast<char*>(__builtin_frame_address(0));
  if (!on_a_thread_stack(frame) && Span{frame, 1 << 16}.holds(address, size)) return;
  Span slots{(char*)launch.slots.data(), launch.slots.size() * sizeof launch.slots[0]};
  if (!writes && (slots.holds(address, size) || launch.kernel->image.holds(address, size))) return;
  fault(Fault::illegal_address, "a %s of %zu bytes out of bounds", writes ? "store" : "load", size);
}

void modelled_access(const void* address, unsigned bytes, bool writes) {
  check_access(__builtin_return_address(0), static_cast<const char*>(address), bytes, writes);
}

// How the description of each of -fsanitize=undefined's checks begins.
struct Site {
  const char* file;
  unsigned line, column;
};

}  // namespace sim

using namespace sim;

extern "C" {

void __ubsan_handle_type_mismatch_v1_abort(const Site* site, void*) {
  fault(Fault::misaligned_address, "a misaligned access on line %u", site->line);
}

void __ubsan_handle_out_of_bounds_abort(const Site* site, void*) {
  fault(Fault::illegal_address, "an array index out of bounds on line %u", site->line);
}

void __tsan_init() {}
#define CHECK(size, writes) check_access(__builtin_return_address(0), address, size, writes)
void __tsan_read_range(const char* address, size_t size) { CHECK(size, false); }
void __tsan_write_range(const char* address, size_t size) { CHECK(size, true); }

#define ACCESSES(size)                                                  \
  void __tsan_read##size(const char* address) { CHECK(size, false); }   \
  void __tsan_write##size(const char* address) { CHECK(size, true); }
ACCESSES(1)
ACCESSES(2)
ACCESSES(4)
ACCESSES(8)
ACCESSES(16)
}
