/* A model on a GPU: the device's primary context, the kernels and the weights there. */
#include "internal.h"

#include <pthread.h>
#include <stdlib.h>

#include "driver.h"

enum { WEIGHT_ALIGNMENT = 256 };

/* What the instances on one GPU share. It lasts as long as the model. */
struct twi_device {
  struct twi_device *next;
  int index, handle;
  void *context, *module, *block;
  void *weights[];
};

static struct twi_driver driver;
static const char *missing;
static pthread_once_t driver_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t devices_lock = PTHREAD_MUTEX_INITIALIZER;

static void find_driver(void) { missing = twi_find_driver(&driver); }

static tw_status checked(int error, const char *action) {
  if (!error) return TW_OK;
  return twi_fail(error == TWI_CU_OUT_OF_MEMORY ? TW_ERROR_MEMORY : TW_ERROR_DEVICE,
                  "the CUDA driver could not %s: %s; check nvidia-smi and CUDA_VISIBLE_DEVICES",
                  action, twi_error_name(&driver, error));
}

tw_status twi_enter_device(const struct twi_device *device) {
  return checked(driver.cuCtxPushCurrent(device->context), "make the GPU current");
}

void twi_leave_device(void) {
  void *context;
  driver.cuCtxPopCurrent(&context);
}

/* The cubin for its own generation of GPUs, and the PTX, which the driver compiles, for later ones. */
static tw_status load_kernels(const struct twi_gpu_tables *gpu, struct twi_device *device) {
  int major = 0, minor = 0;
  driver.cuDeviceGetAttribute(&major, TWI_CU_COMPUTE_CAPABILITY_MAJOR, device->handle);
  driver.cuDeviceGetAttribute(&minor, TWI_CU_COMPUTE_CAPABILITY_MINOR, device->handle);
  int own = 10 * major + minor, wanted = gpu->architecture;
  if (own < wanted) {
    twi_fail(TW_ERROR_MACHINE, "the code was compiled for sm_%d, but cuda:%d is sm_%d; ", wanted,
             device->index, own);
  } else {
    const void *image = major == wanted / 10 ? gpu->cubin : gpu->ptx;
    int error = driver.cuModuleLoadData(&device->module, image);
    if (error != TWI_CU_UNSUPPORTED_PTX_VERSION) return checked(error, "load the kernels");
    twi_fail(TW_ERROR_MACHINE,
             "the driver must compile this sm_%d code's PTX for cuda:%d, but the PTX is from a later "
             "CUDA than the driver; update the driver, or ",
             wanted, device->index);
  }
  twi_explain("compile it with the target 'cuda -arch=sm_%d'", own);
  return TW_ERROR_MACHINE;
}

static size_t weight_size(const struct twi_tables *tables, int32_t i) {
  int64_t end = i + 1 < tables->num_weights ? tables->weights[i + 1].offset : tables->weights_size;
  return (size_t)(end - tables->weights[i].offset);
}

static size_t padded(size_t size) { return size + -size % WEIGHT_ALIGNMENT; }

/* All in one block, since the driver rounds each large block up to megabytes. */
static tw_status upload_weights(const tw_model *model, struct twi_device *device) {
  const struct twi_tables *tables = model->library.tables;
  size_t total = 0;
  for (int32_t i = 0; i < tables->num_weights; i++) total += padded(weight_size(tables, i));
  if (total == 0) return TW_OK;
  int error = driver.cuMemAlloc(&device->block, total);
  char *place = device->block;
  for (int32_t i = 0; i < tables->num_weights && !error; i++) {
    size_t size = weight_size(tables, i);
    if (size) error = driver.cuMemcpyHtoDAsync(place, model->weights[i], size, NULL);
    device->weights[i] = place;
    place += padded(size);
  }
  return checked(error ? error : driver.cuStreamSynchronize(NULL), "upload the weights");
}

static void close_device(struct twi_device *device) {
  if (device->context && driver.cuCtxPushCurrent(device->context) == 0) {
    if (device->block) driver.cuMemFree(device->block);
    if (device->module) driver.cuModuleUnload(device->module);
    twi_leave_device();
  }
  if (device->context) driver.cuDevicePrimaryCtxRelease(device->handle);
  free(device);
}

static tw_status open_device(const tw_model *model, struct twi_device *device) {
  pthread_once(&driver_once, find_driver);
  if (missing)
    return twi_fail(TW_ERROR_DEVICE,
                    "the model was compiled for CUDA, but %s was not found; install NVIDIA's driver "
                    "for CUDA 13",
                    missing);
  tw_status status = checked(driver.cuInit(0), "start");
  if (!status) status = checked(driver.cuDeviceGet(&device->handle, device->index), "find that GPU");
  if (!status)
    status = checked(driver.cuDevicePrimaryCtxRetain(&device->context, device->handle), "open it");
  if (status || (status = twi_enter_device(device))) return status;
  status = load_kernels(model->library.tables->gpu, device);
  if (!status) status = upload_weights(model, device);
  twi_leave_device();
  return status;
}

tw_status twi_find_device(tw_model *model, int index, struct twi_device **result) {
  tw_status status = TW_OK;
  pthread_mutex_lock(&devices_lock);
  struct twi_device *device = model->devices;
  while (device && device->index != index) device = device->next;
  if (!device) {
    device = calloc(1, sizeof *device + (size_t)model->library.tables->num_weights * sizeof(void *));
    if (device) device->index = index;
    status = device ? open_device(model, device) : twi_fail(TW_ERROR_MEMORY, "no memory for a GPU");
    if (status == TW_OK) {
      device->next = model->devices;
      model->devices = device;
    } else if (device) {
      close_device(device);
    }
  }
  pthread_mutex_unlock(&devices_lock);
  *result = status == TW_OK ? device : NULL;
  return status;
}

void twi_close_devices(tw_model *model) {
  for (struct twi_device *device; (device = model->devices); close_device(device))
    model->devices = device->next;
}

void twi_device_memory(struct twi_storage *block) {
  if (block->data)
    driver.cuMemFree(block->data);
  else if (driver.cuMemAlloc(&block->data, (size_t)block->capacity) != 0)
    block->data = NULL;
}

/* This and the next queue their work on the default stream, as tw_run does. */
bool twi_device_clear(const struct twi_storage *block) {
  return !driver.cuMemsetD32Async(block->data, 0, (size_t)block->capacity / 4, NULL);
}

bool twi_device_copy(void *target, const void *source, size_t size) {
  return !driver.cuMemcpyDtoDAsync(target, source, size, NULL);
}

tw_status twi_open_context(const struct twi_tables *tables, struct twi_device *device,
                           struct twi_gpu_context *gpu) {
  gpu->host.weights = device->weights;
  gpu->memory = twi_device_memory;
  tw_status status = twi_enter_device(device);
  if (status != TW_OK) return status;
  if (tables->gpu->open(gpu, device->module) != TWI_OK)
    status = twi_fail(TW_ERROR_DEVICE, "cuda:%d failed: %s", device->index, gpu->message);
  twi_leave_device();
  return status;
}

/* Freeing device memory waits for the work that is still queued. */
void twi_close_context(const struct twi_tables *tables, const struct twi_device *device,
                       struct twi_gpu_context *gpu) {
  bool entered = driver.cuCtxPushCurrent(device->context) == 0;
  tables->gpu->close(gpu);
  for (int32_t i = 0; gpu->host.storages && i < tables->num_storages; i++)
    if (gpu->host.storages[i].data) twi_device_memory(&gpu->host.storages[i]);
  if (entered) twi_leave_device();
}

tw_status twi_wait_for_stream(const struct twi_device *device, void *stream) {
  tw_status status = twi_enter_device(device);
  if (status != TW_OK) return status;
  status = checked(driver.cuStreamSynchronize(stream), "finish the stream's work");
  twi_leave_device();
  return status;
}
