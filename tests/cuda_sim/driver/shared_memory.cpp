// A block's shared memory: its addresses, its dynamic part, and asynchronous copies into it.
#include <sys/mman.h>

#include "../include/ptx.h"
#include "driver.h"

namespace sim {

// It ends at or just before a page that faults.
static Span dynamic_span() {
  constexpr size_t kRoom = 256 << 10, kAlignment = 128;
  static char* end = [] {
    void* pages = mmap(nullptr, 2 * kRoom, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages, kRoom, PROT_READ | PROT_WRITE);
    return static_cast<char*>(pages) + kRoom;
  }();
  size_t size = running_launch().dynamic_shared_bytes;
  return {end - (size + kAlignment - 1) / kAlignment * kAlignment, size};
}

void* dynamic_shared() { return dynamic_span().begin; }

// The running block's variables, each with its offset in the shared address space.
static auto& variables = *new std::vector<std::pair<size_t, Span>>;

std::optional<size_t> shared_offset(const char* address, size_t size) {
  for (const auto& [offset, variable] : variables)
    if (variable.holds(address, size)) return offset + (address - variable.begin);
  return std::nullopt;
}

unsigned shared_address(const void* pointer) {
  auto offset = shared_offset(static_cast<const char*>(pointer), 1);
  if (!offset) fault(Fault::illegal_address, "a pointer out of bounds of shared memory");
  return *offset;
}

char* at_shared_address(unsigned address, unsigned bytes) {
  if (address % bytes)
    fault(Fault::misaligned_address, "a shared address is not aligned to %u bytes", bytes);
  for (const auto& [offset, variable] : variables)
    if (address >= offset && variable.holds(variable.begin + (address - offset), bytes))
      return variable.begin + (address - offset);
  fault(Fault::illegal_address, "an address out of bounds of shared memory");
}

// A copy may land at any time until its wait. So its target holds garbage from the start, which
// spoils a read of the old contents, and gets the data only at the wait.
struct AsyncCopy {
  char* to;
  size_t offset;
  unsigned bytes;
  bool checked;
  uint64_t group;
  char data[16];
};

struct AsyncCopies {
  std::deque<AsyncCopy> pending;
  uint64_t groups = 0;
};

static auto& async_copies = *new std::vector<AsyncCopies>(kMaxThreads);
static size_t unfinished_copies = 0;

void copy_async(char* to, const void* from, unsigned bytes, unsigned source_bytes, bool checked) {
  if (source_bytes && reinterpret_cast<uintptr_t>(from) % bytes)
    fault(Fault::misaligned_address, "an asynchronous copy's source is not aligned to its size");
  if (source_bytes > bytes) fault(Fault::launch_failed, "an asynchronous copy reads too much");
  AsyncCopies& own = async_copies[now().thread];
  AsyncCopy copy{to, shared_address(to), bytes, checked && !is_counting(), own.groups, {}};
  memcpy(copy.data, from, source_bytes);
  fill_with_garbage(to, bytes);
  if (copy.checked) set_in_flight(copy.offset, bytes, true);
  own.pending.push_back(copy);
  ++unfinished_copies;
}

void commit_copies() { ++async_copies[now().thread].groups; }

void wait_for_copies(unsigned pending) {
  AsyncCopies& own = async_copies[now().thread];
  for (; !own.pending.empty() && own.pending[0].group + pending < own.groups; --unfinished_copies) {
    AsyncCopy copy = own.pending[0];
    memcpy(copy.to, copy.data, copy.bytes);
    // To other threads it is a store made now, which only a barrier lets them read.
    if (copy.checked) {
      set_in_flight(copy.offset, copy.bytes, false);
      check_shared(copy.offset, copy.bytes, true);
    }
    own.pending.pop_front();
  }
}

void reset_shared_memory() {
  for (size_t thread = 0; unfinished_copies && thread < kMaxThreads; ++thread) {
    for (const AsyncCopy& copy : async_copies[thread].pending)
      set_in_flight(copy.offset, copy.bytes, false);
    async_copies[thread].pending.clear();
  }
  unfinished_copies = 0;
  variables.clear();
  size_t offset = 0;
  auto add = [&](Span variable) {
    variables.push_back({offset, variable});
    fill_with_garbage(variable.begin, variable.size);
    offset += (variable.size + 15) / 16 * 16;  // Keeps each vector's alignment.
  };
  add(dynamic_span());
  for (Span variable : running_launch().kernel->shared) add(variable);
}

}  // namespace sim
