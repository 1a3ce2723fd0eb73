// Device and page-locked memory.
//
// Two address ranges of equal size are reserved. The program gets addresses in one, which is never
// mapped, so host code that touches device memory crashes. The bytes are at the same offset in the
// other. No address is used twice, and unmapped pages lie on both sides of every allocation.
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"

namespace sim {

constexpr size_t kAlignment = 256;
constexpr size_t kGuardBytes = 1 << 20;
// Repeated, this is a NaN in every floating-point type and a huge index in the wider integers.
constexpr uint16_t kGarbage = 0x7ff9;

static auto& allocations = *new std::map<uintptr_t, Allocation>;

static char* reserve(void* at, size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  void* mapped = mmap(at, size, PROT_NONE, flags, -1, 0);
  return mapped == MAP_FAILED ? nullptr : static_cast<char*>(mapped);
}

struct Arena {
  size_t size = size_t(1) << 40, used = kGuardBytes;
  char *bytes, *addresses;

  Arena() {
    while (!(bytes = reserve(nullptr, 2 * size)) && size > kGuardBytes) size /= 2;
    addresses = bytes + size;
  }
};

static Arena& arena() {
  static Arena instance;
  return instance;
}

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static Span pages_of(const Allocation& allocation) {
  size_t size = round_up(allocation.size, getpagesize());
  return {allocation.bytes + round_up(allocation.size, kAlignment) - size, size};
}

void fill_with_garbage(char* bytes, size_t size) {
  static const std::vector<uint16_t>& pattern = *new std::vector<uint16_t>(2048, kGarbage);
  for (size_t done = 0; done < size; done += 4096)
    memcpy(bytes + done, pattern.data(), std::min<size_t>(4096, size - done));
}

// Alignment leaves some bytes between an allocation and its guard pages.
bool margins_intact(const Allocation& allocation) {
  if (allocation.kind == Allocation::registered) return true;
  alignas(2) static char untouched[1 << 16];
  if (!untouched[0]) fill_with_garbage(untouched, sizeof untouched);
  Span pages = pages_of(allocation);
  char* end = allocation.bytes + allocation.size;
  return !memcmp(pages.begin, untouched, allocation.bytes - pages.begin) &&
         !memcmp(end, untouched + allocation.size % 2, pages.begin + pages.size - end);
}

static size_t free_memory(CUdevice device) {
  size_t used = 0;
  for (auto& [address, allocation] : allocations)
    if (allocation.kind == Allocation::device && allocation.context->device == device)
      used += round_up(allocation.size, kAlignment);
  return total_memory() - std::min(used, total_memory());
}

static uintptr_t allocate(size_t size, bool on_device) {
  Context& context = current_context();
  require(size > 0, CUDA_ERROR_INVALID_VALUE, "an allocation of 0 bytes");
  require(size <= (on_device ? free_memory(context.device) : total_memory()),
          CUDA_ERROR_OUT_OF_MEMORY);
  Arena& from = arena();
  size_t mapped = round_up(size, getpagesize());
  require(from.used + mapped + kGuardBytes <= from.size &&
              !mprotect(from.bytes + from.used, mapped, PROT_READ | PROT_WRITE),
          CUDA_ERROR_OUT_OF_MEMORY, "the simulator's address range is used up");
  fill_with_garbage(from.bytes + from.used, mapped);
  size_t offset = from.used + mapped - round_up(size, kAlignment);
  from.used += mapped + kGuardBytes;
  auto address = reinterpret_cast<uintptr_t>((on_device ? from.addresses : from.bytes) + offset);
  auto kind = on_device ? Allocation::device : Allocation::pinned;
  allocations[address] = {address, size, from.bytes + offset, &context, kind};
  return address;
}

static void unmap(const Allocation& allocation) {
  if (allocation.kind == Allocation::registered) return;
  Span pages = pages_of(allocation);
  reserve(pages.begin, pages.size);
}

static void free_allocation(uintptr_t address, int kind, const char* call) {
  current_context();
  check_unsafe_call(call);
  if (!address) return;
  auto found = allocations.find(address);
  require(found != allocations.end() && found->second.kind == kind, CUDA_ERROR_INVALID_VALUE,
          "freeing what is not an allocation");
  finish_all(*found->second.context);
  unmap(found->second);
  allocations.erase(found);
}

void free_memory_of(const Context& context) {
  for (auto next = allocations.begin(); next != allocations.end();) {
    auto entry = next++;
    if (entry->second.context != &context) continue;
    unmap(entry->second);
    allocations.erase(entry);
  }
}

const Allocation* find_allocation(uintptr_t address) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  const Allocation& allocation = std::prev(after)->second;
  return address - allocation.address < allocation.size ? &allocation : nullptr;
}

// Any pointer may be passed to a kernel. One that the device could not use must fault when used.
char* kernel_pointer(uintptr_t address, const Context& context) {
  char* pointer = reinterpret_cast<char*>(address);
  const Allocation* allocation = find_allocation(address);
  if (!address || (allocation && allocation->kind != Allocation::device)) return pointer;
  bool foreign = allocation && allocation->context != &context;
  if (foreign || !Span{arena().addresses, arena().size}.holds(pointer, 1)) return arena().addresses;
  return pointer - arena().size;
}

const Allocation* allocation_behind(const char* pointer) {
  auto address = reinterpret_cast<uintptr_t>(pointer);
  const Allocation* allocation = find_allocation(address + arena().size);
  if (allocation && allocation->kind == Allocation::device) return allocation;
  allocation = find_allocation(address);
  return allocation && allocation->kind != Allocation::device ? allocation : nullptr;
}

static void pointer_attribute(void* data, CUpointer_attribute attribute, uintptr_t address) {
  const Allocation* found = find_allocation(address);
  bool on_host = found && found->kind != Allocation::device;
  auto put = [&](auto value) { memcpy(data, &value, sizeof value); };
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: return put(found ? found->context->handle : nullptr);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return put(unsigned(!found ? 0 : on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE));
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: return put(found ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER: return put(on_host ? address : 0);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return put(false);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return put(found ? found->context->device : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return put(found ? found->address : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return put(found ? found->size : 0);
    default: throw Error{CUDA_ERROR_NOT_SUPPORTED, "this pointer attribute is not simulated"};
  }
}

}  // namespace sim

using namespace sim;

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return api([&] {
    *free = free_memory(current_context().device);
    *total = total_memory();
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return api([&] {
    check_unsafe_call("cuMemAlloc");
    *address = allocate(size, true);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return api([&] { free_allocation(address, Allocation::device, "cuMemFree"); });
}

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned) {
  return api([&] {
    check_unsafe_call("cuMemHostAlloc");
    *pointer = reinterpret_cast<void*>(allocate(size, false));
  });
}

CUresult cuMemAllocHost(void** pointer, size_t size) { return cuMemHostAlloc(pointer, size, 0); }

CUresult cuMemFreeHost(void* pointer) {
  return api([&] { free_allocation(uintptr_t(pointer), Allocation::pinned, "cuMemFreeHost"); });
}

CUresult cuMemHostRegister(void* pointer, size_t size, unsigned) {
  return api([&] {
    check_unsafe_call("cuMemHostRegister");
    auto address = reinterpret_cast<uintptr_t>(pointer);
    require(pointer && size, CUDA_ERROR_INVALID_VALUE);
    require(!find_allocation(address), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    allocations[address] = {address, size, static_cast<char*>(pointer), &current_context(),
                            Allocation::registered};
  });
}

CUresult cuMemHostUnregister(void* pointer) {
  return api(
      [&] { free_allocation(uintptr_t(pointer), Allocation::registered, "cuMemHostUnregister"); });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned) {
  return api([&] {
    const Allocation* found = find_allocation(*address = uintptr_t(pointer));
    require(found && found->kind != Allocation::device, CUDA_ERROR_INVALID_VALUE);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  return api([&] {
    current_context();
    const Allocation* found = find_allocation(address);
    require(found, CUDA_ERROR_NOT_FOUND);
    if (base) *base = found->address;
    if (size) *size = found->size;
  });
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr address) {
  return api([&] {
    require(find_allocation(address), CUDA_ERROR_INVALID_VALUE);
    pointer_attribute(data, attribute, address);
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** data,
                                CUdeviceptr address) {
  return api([&] {
    for (unsigned i = 0; i < count; ++i) pointer_attribute(data[i], attributes[i], address);
  });
}
