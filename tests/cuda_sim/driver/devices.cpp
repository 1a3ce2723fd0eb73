// Initialization and device queries.
#include <utility>

#include "driver.h"

namespace sim {

long setting(const char* variable, long otherwise) {
  const char* text = getenv(variable);
  if (!text || !*text) return otherwise;
  char* end;
  long value = strtol(text, &end, 10);
  if (*end || value < 0)
    throw Error{CUDA_ERROR_INVALID_VALUE, std::string(variable) + " must be a whole number"};
  return value;
}

int compute_capability() { return setting("CUDA_SIM_ARCH", 80); }
size_t total_memory() { return size_t(setting("CUDA_SIM_MEMORY_MB", 8192)) << 20; }

static int device_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  bool hidden = visible && (!*visible || *visible == '-');
  return hidden ? 0 : setting("CUDA_SIM_DEVICES", 1);
}

void check_device(CUdevice device) {
  require(device >= 0 && device < device_count(), CUDA_ERROR_INVALID_DEVICE);
}

unsigned most_shared_bytes() {
  switch (compute_capability()) {
    case 75: return 64 << 10;
    case 80: case 87: return 163 << 10;
    case 90: case 100: return 227 << 10;
    default: return 99 << 10;
  }
}

// Where GPUs differ, these are an A100's.
static int device_attribute(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return compute_capability() / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return compute_capability() % 10;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return kMaxThreads;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X: return kMaxBlock[0];
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return kMaxBlock[1];
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return kMaxBlock[2];
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return kMaxGrid[0];
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: return kMaxGrid[1];
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return kMaxGrid[2];
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return kMaxSharedBytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return most_shared_bytes();
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return 164 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
    case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY: return 64 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 108;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 40 << 20;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return kWarpSize;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY: return 1;
    default:
      require(attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX, CUDA_ERROR_INVALID_VALUE);
      return 0;
  }
}

}  // namespace sim

using namespace sim;

CUresult cuInit(unsigned flags) {
  std::lock_guard<std::recursive_mutex> guard(lock);
  bool before = std::exchange(initialized, true);
  CUresult result = api([&] {
    require(flags == 0, CUDA_ERROR_INVALID_VALUE);
    require(device_count() > 0, CUDA_ERROR_NO_DEVICE);
  });
  initialized = before || result == CUDA_SUCCESS;
  return result;
}

CUresult cuDriverGetVersion(int* version) {
  *version = setting("CUDA_SIM_DRIVER", CUDA_VERSION);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return api([&] { *count = device_count(); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return api([&] {
    check_device(ordinal);
    *device = ordinal;
  });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return api([&] {
    check_device(device);
    snprintf(name, size, "Tilewright simulated GPU (sm_%d)", compute_capability());
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return api([&] {
    check_device(device);
    *bytes = total_memory();
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return api([&] {
    check_device(device);
    *value = device_attribute(attribute);
  });
}

CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice device) {
  return api([&] {
    check_device(device);
    *major = compute_capability() / 10;
    *minor = compute_capability() % 10;
  });
}

// NVRTC asks for the driver's private interfaces, and does without them, so this is no news.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}
