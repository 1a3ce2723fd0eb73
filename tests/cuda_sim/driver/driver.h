// The state of the stand-in driver. One lock guards all of it.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "../include/simulator.h"

namespace sim {

// Errors

struct Error {
  CUresult code;
  // Printed, since a code alone does not say which rule was broken. Empty for a failure that a
  // correct program can meet.
  std::string reason;
};

inline void require(bool condition, CUresult code, const char* reason = "") {
  if (!condition) throw Error{code, reason};
}

inline std::recursive_mutex lock;
inline bool initialized = false;

// The names of the API's calls, a line each, from the first cuda_sim_take_calls on.
inline std::string* calls = nullptr;
inline int call_depth = 0;

// Runs the body of an API function.
template <class Body>
CUresult api(Body body, const char* name = __builtin_FUNCTION()) {
  std::lock_guard<std::recursive_mutex> guard(lock);
  if (calls && !call_depth) calls->append(name).push_back('\n');
  struct Nested {
    Nested() { ++call_depth; }
    ~Nested() { --call_depth; }
  } nested;
  try {
    require(initialized, CUDA_ERROR_NOT_INITIALIZED);
    body();
    return CUDA_SUCCESS;
  } catch (const Error& error) {
    if (!error.reason.empty()) fprintf(stderr, "cuda-sim: %s\n", error.reason.c_str());
    return error.code;
  }
}

// The live objects of one kind. A handle is never used twice, so a stale one is always noticed.
template <class T, class Handle>
struct Table {
  // Never destroyed, since Python frees objects after static destructors have run.
  std::map<Handle, std::shared_ptr<T>>& live = *new std::map<Handle, std::shared_ptr<T>>;
  uintptr_t last = 0x1000;

  Handle add(std::shared_ptr<T> object) {
    Handle handle = reinterpret_cast<Handle>(last += 16);
    live[handle] = std::move(object);
    return handle;
  }

  std::shared_ptr<T> at(Handle handle, CUresult otherwise = CUDA_ERROR_INVALID_HANDLE) {
    auto found = live.find(handle);
    require(found != live.end(), otherwise);
    return found->second;
  }

  void remove(Handle handle) { require(live.erase(handle), CUDA_ERROR_INVALID_HANDLE); }
};

// devices.cpp

constexpr unsigned kMaxThreads = 1024;
constexpr unsigned kMaxBlock[3] = {1024, 1024, 64};
constexpr unsigned kMaxGrid[3] = {0x7fffffff, 65535, 65535};
constexpr unsigned kMaxSharedBytes = 48 << 10;

long setting(const char* variable, long otherwise);
int compute_capability();
// The most that a block can have, once its kernel has opted in to more than kMaxSharedBytes.
unsigned most_shared_bytes();
size_t total_memory();
void check_device(CUdevice device);

// contexts.cpp

struct Stream;

struct Context {
  CUcontext handle;
  CUdevice device;
  int references = 0;
  // Counts resets. What an earlier generation created no longer exists.
  int generation = 0;
  std::shared_ptr<Stream> legacy_stream;
  // A kernel's fault, which every later call returns.
  Error fault{CUDA_SUCCESS, ""};
};

Context& current_context();

// The base of whatever a context owns.
struct Owned {
  Context* context = &current_context();
  int generation = context->generation;

  void check_alive() const {
    require(generation == context->generation, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  }
};

// memory.cpp

struct Allocation {
  // What the program sees. For device memory this is not where the bytes are.
  uintptr_t address;
  size_t size;
  char* bytes;
  Context* context;
  enum { device, pinned, registered } kind;
};

const Allocation* find_allocation(uintptr_t address);
char* kernel_pointer(uintptr_t address, const Context& context);
const Allocation* allocation_behind(const char* pointer);
bool margins_intact(const Allocation& allocation);
void fill_with_garbage(char* bytes, size_t size);
void free_memory_of(const Context& context);

// streams.cpp

using Work = std::function<void()>;
struct Capture;

struct Node {
  Work work;
  CUfunction function;  // Null unless the work is a launch.
};

struct Stream : Owned {
  unsigned flags = 0;
  std::deque<Work> pending;
  uint64_t submitted = 0, started = 0;
  std::shared_ptr<Capture> capture;
  // The nodes of the capture that come before this stream's next one.
  std::set<size_t> follows;
};

std::shared_ptr<Stream> find_stream(CUstream handle);
void submit(CUstream handle, Work work, CUfunction function = nullptr);
void finish(Stream& stream);
void finish_all(Context& context);

// graphs.cpp

struct Capture {
  Stream* origin;
  CUstreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  std::vector<Node> nodes;
  cuuint64_t id = 0;
  std::vector<std::shared_ptr<Stream>> streams;
  bool invalidated = false, ended = false;

  [[noreturn]] void invalidate(CUresult code, const std::string& reason) {
    invalidated = true;
    throw Error{code, reason};
  }
};

// Each throws if a capture in progress forbids the call.
void check_unsafe_call(const char* name);
void check_context_wait(const Context& context);
void check_legacy_stream_use(const Context& context, bool invalidate = true);

// modules.cpp

struct Span {
  char* begin;
  size_t size;

  bool holds(const char* at, size_t bytes) const {
    return at >= begin && at + bytes <= begin + size;
  }
};

struct Kernel : Owned {
  std::string name;
  Entry entry;
  unsigned max_threads, shared_bytes;
  // What cuFuncSetAttribute has allowed, if it was called.
  std::optional<unsigned> most_dynamic_bytes;
  std::vector<Span> shared;
  // The library's image, which holds the kernel's constants.
  Span image;
  bool unloaded = false;
  CUmodule module = nullptr;
  // Under CUDA_SIM_COUNT, a second build that reports its accesses and loops.
  std::shared_ptr<Kernel> counted;
};

std::shared_ptr<Kernel> find_kernel(CUfunction handle);

// threads.cpp

enum class Order { forward, reverse, mixed };

struct Launch {
  std::shared_ptr<Kernel> kernel;
  uint3 grid, block;
  Order order;
  unsigned dynamic_shared_bytes;
  std::vector<unsigned long long> slots;
};

// Where the running thread is in the order that barriers give.
struct Moment {
  uint64_t barriers = 0;
  uint32_t warp_syncs = 0;
  int thread = -1;
};

void run_grid(const Launch& launch);
const Launch& running_launch();
Moment now();
bool on_a_thread_stack(const char* address);

// shared_memory.cpp

// Where an access lies in the running kernel's shared memory, if it does.
std::optional<size_t> shared_offset(const char* address, size_t size);
// Fills a new block's shared memory with garbage, and drops the last block's unfinished copies.
void reset_shared_memory();

// sanitizer.cpp

// Marks bytes of shared memory as the target of an unfinished asynchronous copy, or no longer so.
void set_in_flight(size_t offset, size_t size, bool in_flight);
void check_shared(size_t offset, size_t size, bool writes);

// counters.cpp

void begin_counting(const Launch& launch);
// Whether the block that runs next is counted.
bool choose_for_counting(const Launch& launch, uint64_t block, uint64_t blocks);
bool is_counting();
void count_access(const void* place, const void* address, size_t bytes, bool writes);
// Adds up the accesses of the warp that has just reached a barrier or its end.
void count_warp();
void end_counting(const Launch& launch);

}  // namespace sim
