// Contexts, and each host thread's stack of them.
#include "driver.h"

namespace sim {

static Table<Context, CUcontext> contexts;
static auto& primary_contexts = *new std::map<CUdevice, Context*>;

// An array, since a vector would be destroyed before the last calls that a thread makes.
static thread_local struct {
  Context* entries[256];
  int depth;
} context_stack;

static Context& top_context() {
  require(context_stack.depth > 0, CUDA_ERROR_INVALID_CONTEXT);
  return *context_stack.entries[context_stack.depth - 1];
}

Context& current_context() {
  Context& context = top_context();
  require(context.references > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  require(context.fault.code == CUDA_SUCCESS, context.fault.code);
  return context;
}

static Context* new_context(CUdevice device) {
  check_device(device);
  auto context = std::make_shared<Context>();
  context->device = device;
  context->handle = contexts.add(context);
  return context.get();
}

static Context& primary_context(CUdevice device) {
  if (!primary_contexts.count(device)) primary_contexts[device] = new_context(device);
  return *primary_contexts[device];
}

static void push_context(CUcontext handle) {
  Context* context = contexts.at(handle, CUDA_ERROR_INVALID_CONTEXT).get();
  require(context_stack.depth < 256, CUDA_ERROR_OUT_OF_MEMORY, "contexts are pushed, not popped");
  context_stack.entries[context_stack.depth++] = context;
}

static void release(Context& context) {
  require(context.references > 0, CUDA_ERROR_INVALID_CONTEXT);
  if (--context.references > 0) return;
  finish_all(context);
  free_memory_of(context);
  context.legacy_stream = nullptr;
  context.fault = {CUDA_SUCCESS, ""};
  ++context.generation;
}

}  // namespace sim

using namespace sim;

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return api([&] {
    Context& context = primary_context(device);
    ++context.references;
    *handle = context.handle;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return api([&] { release(primary_context(device)); });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return api([&] {
    *flags = 0;
    *active = primary_context(device).references > 0;
  });
}

CUresult cuCtxCreate(CUcontext* handle, CUctxCreateParams*, unsigned, CUdevice device) {
  return api([&] {
    Context* context = new_context(device);
    context->references = 1;
    push_context(*handle = context->handle);
  });
}

CUresult cuCtxDestroy(CUcontext handle) {
  return api([&] {
    Context& context = *contexts.at(handle, CUDA_ERROR_INVALID_CONTEXT);
    release(context);
    if (context_stack.depth > 0 && &top_context() == &context) --context_stack.depth;
  });
}

CUresult cuCtxDetach(CUcontext handle) { return cuCtxDestroy(handle); }

CUresult cuCtxPushCurrent(CUcontext handle) {
  return api([&] { push_context(handle); });
}

CUresult cuCtxPopCurrent(CUcontext* handle) {
  return api([&] {
    CUcontext popped = top_context().handle;
    --context_stack.depth;
    if (handle) *handle = popped;
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return api([&] {
    if (context_stack.depth > 0) --context_stack.depth;
    if (handle) push_context(handle);
  });
}

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return api([&] { *handle = context_stack.depth > 0 ? top_context().handle : nullptr; });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return api([&] { *device = top_context().device; });
}

CUresult cuCtxSynchronize() {
  return api([&] {
    check_context_wait(current_context());
    finish_all(current_context());
    current_context();
  });
}

// Not part of CUDA. Finishes all work, then returns a kernel's fault and forgets it, so that one
// bad kernel fails one test. A real context would be lost.
extern "C" const char* cuda_sim_take_fault() {
  std::lock_guard<std::recursive_mutex> guard(lock);
  static std::string reason;
  reason.clear();
  for (auto& [handle, context] : contexts.live) {
    finish_all(*context);
    reason += context->fault.reason;
    context->fault = {CUDA_SUCCESS, ""};
  }
  return reason.c_str();
}

// Not part of CUDA. The names of the calls since this was last called, which starts the log.
extern "C" const char* cuda_sim_take_calls() {
  std::lock_guard<std::recursive_mutex> guard(lock);
  static auto& taken = *new std::string;
  if (!calls) calls = new std::string;
  taken.clear();
  taken.swap(*calls);
  return taken.c_str();
}
