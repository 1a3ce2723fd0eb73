// Copies and fills. Each waits only where CUDA promises that it does.
#include "driver.h"

namespace sim {

// A larger copy from pageable memory waits for its stream, as CUDA allows, to save the staging.
constexpr size_t kMaxStagedBytes = 1 << 20;

enum class Side { host, device, either };

// Work looks its memory up again when it runs, since a graph can outlive an allocation.
struct Range {
  uintptr_t address;
  size_t size;
  bool pageable, on_device;

  Range(uintptr_t address, size_t size, Side side) : address(address), size(size) {
    const Allocation* allocation = find_allocation(address);
    pageable = !allocation;
    on_device = allocation && allocation->kind == Allocation::device;
    require(address, CUDA_ERROR_INVALID_VALUE, "a copy or fill names a null pointer");
    require(side != Side::device || allocation, CUDA_ERROR_INVALID_VALUE,
            "a copy or fill names device memory that is not allocated");
    require(side != Side::host || !on_device, CUDA_ERROR_INVALID_VALUE,
            "a copy names device memory as host memory");
    require(pageable || size <= allocation->address + allocation->size - address,
            CUDA_ERROR_INVALID_VALUE, "a copy or fill runs past the end of its allocation");
  }

  char* bytes() const {
    if (pageable) return reinterpret_cast<char*>(address);
    const Allocation* allocation = find_allocation(address);
    require(allocation, CUDA_ERROR_ILLEGAL_ADDRESS, "a copy or fill uses memory that was freed");
    return allocation->bytes + (address - allocation->address);
  }
};

static CUresult copy(uintptr_t to, Side to_side, uintptr_t from, Side from_side, size_t size,
                     CUstream handle, bool synchronous, const char* name = __builtin_FUNCTION()) {
  return api([&] {
    auto stream = find_stream(handle);
    if (size == 0) return;
    Range target(to, size, to_side), source(from, size, from_side);
    require(to + size <= from || from + size <= to, CUDA_ERROR_INVALID_VALUE,
            "the source and target of a copy overlap");
    if (synchronous) {
      check_legacy_stream_use(*stream->context);
      check_unsafe_call("a synchronous copy");
    }
    if (!stream->capture && source.pageable && target.on_device && size <= kMaxStagedBytes) {
      std::string staged(source.bytes(), size);
      return submit(handle, [=] { memcpy(target.bytes(), staged.data(), size); });
    }
    submit(handle, [=] { memcpy(target.bytes(), source.bytes(), size); });
    bool within_device = source.on_device && target.on_device;
    bool waits = source.pageable || target.pageable || (synchronous && !within_device);
    if (waits && !stream->capture) {
      finish(*stream);
      current_context();
    }
  }, name);
}

template <class T>
static CUresult fill(CUdeviceptr to, T value, size_t count, CUstream stream,
                     const char* name = __builtin_FUNCTION()) {
  return api([&] {
    find_stream(stream);
    if (count == 0) return;
    require(to % sizeof(T) == 0, CUDA_ERROR_INVALID_VALUE, "a fill is not aligned");
    Range target(to, count * sizeof(T), Side::device);
    submit(stream, [=] { std::fill_n(reinterpret_cast<T*>(target.bytes()), count, value); });
  }, name);
}

}  // namespace sim

using namespace sim;

#define COPIES(synchronous, asynchronous, To, to_side, From, from_side)                        \
  CUresult synchronous(To to, From from, size_t size) {                                        \
    return copy(uintptr_t(to), to_side, uintptr_t(from), from_side, size, nullptr, true);      \
  }                                                                                            \
  CUresult asynchronous(To to, From from, size_t size, CUstream stream) {                      \
    return copy(uintptr_t(to), to_side, uintptr_t(from), from_side, size, stream, false);      \
  }
COPIES(cuMemcpy, cuMemcpyAsync, CUdeviceptr, Side::either, CUdeviceptr, Side::either)
COPIES(cuMemcpyHtoD, cuMemcpyHtoDAsync, CUdeviceptr, Side::device, const void*, Side::host)
COPIES(cuMemcpyDtoH, cuMemcpyDtoHAsync, void*, Side::host, CUdeviceptr, Side::device)
COPIES(cuMemcpyDtoD, cuMemcpyDtoDAsync, CUdeviceptr, Side::device, CUdeviceptr, Side::device)

CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t size) {
  return cuMemcpyDtoD(to, from, size);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t size,
                           CUstream stream) {
  return cuMemcpyDtoDAsync(to, from, size, stream);
}

#define FILLS(synchronous, asynchronous, T)                                         \
  CUresult synchronous(CUdeviceptr to, T value, size_t count) {                     \
    return fill(to, value, count, nullptr);                                         \
  }                                                                                 \
  CUresult asynchronous(CUdeviceptr to, T value, size_t count, CUstream stream) {   \
    return fill(to, value, count, stream);                                          \
  }
FILLS(cuMemsetD8, cuMemsetD8Async, unsigned char)
FILLS(cuMemsetD16, cuMemsetD16Async, unsigned short)
FILLS(cuMemsetD32, cuMemsetD32Async, unsigned)
