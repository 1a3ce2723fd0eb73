// cuLaunchKernel: the limits of a launch, and its arguments.
#include "driver.h"

namespace sim {

static void check_limits(const Launch& launch) {
  auto within = [](uint3 size, const unsigned* limit) {
    return size.x && size.y && size.z && size.x <= limit[0] && size.y <= limit[1] &&
           size.z <= limit[2];
  };
  auto check = [&](bool condition, const char* reason) {
    if (!condition) throw Error{CUDA_ERROR_INVALID_VALUE, launch.kernel->name + ": " + reason};
  };
  check(within(launch.grid, kMaxGrid), "the grid is empty or too large");
  check(within(launch.block, kMaxBlock), "the block is empty or too large");
  check(launch.block.x * launch.block.y * launch.block.z <= launch.kernel->max_threads,
        "the block has more threads than the device or __launch_bounds__ allows");
  unsigned by_default = kMaxSharedBytes - launch.kernel->shared_bytes;
  check(launch.dynamic_shared_bytes <= launch.kernel->most_dynamic_bytes.value_or(by_default),
        "the block needs more shared memory than 48 KB, or than cuFuncSetAttribute has allowed");
}

static Order thread_order() {
  const char* chosen = getenv("CUDA_SIM_ORDER");
  std::string name = chosen && *chosen ? chosen : "mixed";
  if (name == "forward") return Order::forward;
  if (name == "reverse") return Order::reverse;
  require(name == "mixed", CUDA_ERROR_INVALID_VALUE,
          "CUDA_SIM_ORDER must be forward, reverse or mixed");
  return Order::mixed;
}

// Arguments come as an array of pointers, or packed into one buffer that `extra` names.
static std::vector<unsigned long long> read_arguments(const char* signature, void** pointers,
                                                      void** extra) {
  require(!pointers || !extra, CUDA_ERROR_INVALID_VALUE, "arguments are given in both ways");
  const char* buffer = nullptr;
  size_t buffer_size = 0, offset = 0;
  for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = static_cast<char*>(extra[1]);
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) buffer_size = *static_cast<size_t*>(extra[1]);
  }
  std::vector<unsigned long long> slots(strlen(signature));
  for (size_t i = 0; i < slots.size(); ++i) {
    size_t size = signature[i] == 'p' ? 8 : signature[i] - '0';
    offset = (offset + size - 1) / size * size;
    require(pointers || (buffer && offset + size <= buffer_size), CUDA_ERROR_INVALID_VALUE,
            "the kernel is given too few arguments");
    memcpy(&slots[i], pointers ? pointers[i] : buffer + offset, size);
    offset += size;
  }
  require(buffer_size <= offset, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
          "the kernel is given too many arguments");
  return slots;
}

static void execute(Launch launch) {
  const Kernel& kernel = *launch.kernel;
  require(!kernel.unloaded, CUDA_ERROR_LAUNCH_FAILED, "a graph outlived its kernels' module");
  if (setting("CUDA_SIM_SKIP_KERNELS", 0)) return;
  std::map<size_t, const Allocation*> arguments;
  for (size_t i = 0; i < launch.slots.size(); ++i) {
    if (kernel.entry.signature[i] != 'p') continue;
    if (auto allocation = find_allocation(launch.slots[i])) arguments[i] = allocation;
    launch.slots[i] = reinterpret_cast<uintptr_t>(kernel_pointer(launch.slots[i], *kernel.context));
  }
  run_grid(launch);
  for (auto [index, allocation] : arguments)
    if (!margins_intact(*allocation))
      throw Error{CUDA_ERROR_ILLEGAL_ADDRESS, kernel.name + ": a store out of bounds of the " +
                                                  "allocation of argument " + std::to_string(index)};
}

}  // namespace sim

using namespace sim;

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z,
                        unsigned dynamic_shared_bytes, CUstream stream, void** pointers,
                        void** extra) {
  return api([&] {
    Launch launch{find_kernel(function), {grid_x, grid_y, grid_z}, {block_x, block_y, block_z},
                  thread_order(), dynamic_shared_bytes};
    Context* context = launch.kernel->context;
    require(context == &current_context() && context == find_stream(stream)->context,
            CUDA_ERROR_INVALID_HANDLE, "the kernel or the stream is from another context");
    check_limits(launch);
    launch.slots = read_arguments(launch.kernel->entry.signature, pointers, extra);
    submit(stream, [launch] { execute(launch); }, function);
  });
}
