/* The part of NVIDIA's driver API that we call. It is found with dlopen, so that building needs no
 * CUDA toolkit, and a library loads on a machine with no driver. Every handle is a `void *`. */
#ifndef TILEWRIGHT_DRIVER_H
#define TILEWRIGHT_DRIVER_H

#include <dlfcn.h>
#include <stddef.h>

enum {
  TWI_CU_OUT_OF_MEMORY = 2,
  TWI_CU_UNSUPPORTED_PTX_VERSION = 222,
  TWI_CU_STREAM_NON_BLOCKING = 1,
  TWI_CU_HOST_ALLOC_DEVICE_MAP = 2,
  TWI_CU_CAPTURE_MODE_RELAXED = 2,
  TWI_CU_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
  TWI_CU_COMPUTE_CAPABILITY_MAJOR = 75,
  TWI_CU_COMPUTE_CAPABILITY_MINOR = 76,
};

/* CUDA_KERNEL_NODE_PARAMS_v2 */
struct twi_kernel_node {
  void *function;
  unsigned grid[3], block[3], shared_bytes;
  void **arguments, **extra;
  void *kernel, *context;
};

/* Each function's name, the suffix of its symbol, and its parameters. All return a CUresult. */
#define TWI_DRIVER_FUNCTIONS(X)                                                                  \
  X(cuInit, , (unsigned flags))                                                                  \
  X(cuGetErrorName, , (int error, const char **name))                                            \
  X(cuDeviceGet, , (int *device, int index))                                                     \
  X(cuDeviceGetAttribute, , (int *value, int attribute, int device))                             \
  X(cuDevicePrimaryCtxRetain, , (void **context, int device))                                    \
  X(cuDevicePrimaryCtxRelease, _v2, (int device))                                                \
  X(cuCtxPushCurrent, _v2, (void *context))                                                      \
  X(cuCtxPopCurrent, _v2, (void **context))                                                      \
  X(cuModuleLoadData, , (void **module, const void *image))                                      \
  X(cuModuleUnload, , (void *module))                                                            \
  X(cuModuleGetFunction, , (void **function, void *module, const char *name))                    \
  X(cuFuncSetAttribute, , (void *function, int attribute, int value))                            \
  X(cuMemAlloc, _v2, (void **data, size_t bytes))                                                \
  X(cuMemFree, _v2, (void *data))                                                                \
  X(cuMemHostAlloc, , (void **data, size_t bytes, unsigned flags))                               \
  X(cuMemFreeHost, , (void *data))                                                               \
  X(cuMemcpyHtoDAsync, _v2, (void *to, const void *from, size_t bytes, void *stream))            \
  X(cuMemcpyDtoHAsync, _v2, (void *to, const void *from, size_t bytes, void *stream))            \
  X(cuMemcpyDtoDAsync, _v2, (void *to, const void *from, size_t bytes, void *stream))            \
  X(cuMemsetD32Async, , (void *to, unsigned value, size_t count, void *stream))                  \
  X(cuStreamCreate, , (void **stream, unsigned flags))                                           \
  X(cuStreamDestroy, _v2, (void *stream))                                                        \
  X(cuStreamSynchronize, , (void *stream))                                                       \
  X(cuStreamIsCapturing, , (void *stream, int *status))                                          \
  X(cuThreadExchangeStreamCaptureMode, , (int *mode))                                            \
  X(cuLaunchKernel, ,                                                                            \
    (void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,        \
     unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **arguments,  \
     void **extra))                                                                              \
  X(cuGraphCreate, , (void **graph, unsigned flags))                                             \
  X(cuGraphAddKernelNode, _v2,                                                                   \
    (void **node, void *graph, void *const *after, size_t count, const struct twi_kernel_node *)) \
  X(cuGraphInstantiateWithFlags, , (void **executable, void *graph, unsigned long long flags))   \
  X(cuGraphLaunch, , (void *executable, void *stream))                                           \
  X(cuGraphDestroy, , (void *graph))                                                             \
  X(cuGraphExecDestroy, , (void *executable))

struct twi_driver {
#define TWI_FIELD(name, suffix, parameters) int(*name) parameters;
  TWI_DRIVER_FUNCTIONS(TWI_FIELD)
#undef TWI_FIELD
};

/* Returns NULL, or else the name of what is missing. The driver is never unloaded. */
static inline const char *twi_find_driver(struct twi_driver *driver) {
#define TWI_SYMBOL(name, suffix, parameters) #name #suffix,
  _Alignas(16) static const char *const symbols[] = {TWI_DRIVER_FUNCTIONS(TWI_SYMBOL)};
#undef TWI_SYMBOL
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return "libcuda.so.1";
  for (size_t i = 0; i < sizeof symbols / sizeof *symbols; i++) {
    void *function = dlsym(library, symbols[i]);
    if (!function) return symbols[i];
    __builtin_memcpy((char *)driver + i * sizeof function, &function, sizeof function);
  }
  return NULL;
}

static inline const char *twi_error_name(const struct twi_driver *driver, int error) {
  const char *name = NULL;
  return driver->cuGetErrorName(error, &name) == 0 ? name : "an unknown error";
}

#endif
