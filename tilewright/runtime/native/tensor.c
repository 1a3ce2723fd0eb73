/* Between the caller's DLTensors and the tensors of the native interface. */
#include "internal.h"

#include <inttypes.h>

enum { GPU_ALIGNMENT = 16 }; /* A GPU's kernels read so many bytes at a time. */

static void explain_dtype(DLDataType dtype) {
  static const char *const kinds[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
  if (dtype.code < sizeof kinds / sizeof *kinds)
    twi_explain("%s%d", kinds[dtype.code], dtype.bits);
  else if (dtype.code == kDLBool && dtype.bits == 8)
    twi_explain("bool");
  else
    twi_explain("(code %d, %d bits)", dtype.code, dtype.bits);
  if (dtype.lanes != 1) twi_explain(" with %d lanes", dtype.lanes);
}

void twi_explain_shape(const int64_t *shape, int32_t ndim) {
  twi_explain("(");
  for (int32_t axis = 0; axis < ndim; axis++)
    twi_explain("%s%" PRId64, axis ? ", " : "", shape[axis]);
  twi_explain(")");
}

/* -1 if a dimension is negative, or the size overflows. */
static int64_t count_bytes(const DLTensor *tensor) {
  int64_t bytes = tensor->dtype.bits / 8;
  for (int32_t axis = 0; axis < tensor->ndim; axis++)
    if (tensor->shape[axis] < 0 || __builtin_mul_overflow(bytes, tensor->shape[axis], &bytes))
      return -1;
  return bytes;
}

static bool is_row_major(const DLTensor *tensor) {
  int64_t stride = 1;
  for (int32_t axis = tensor->ndim - 1; tensor->strides && axis >= 0; axis--) {
    /* Frameworks put any stride on an axis of one element. */
    if (tensor->shape[axis] != 1 && tensor->strides[axis] != stride) return false;
    stride *= tensor->shape[axis];
  }
  return true;
}

/* Checks a tensor's type, rank, device and layout. The generated code checks its dimensions. */
tw_status twi_bind(const char *role, const tw_tensor_info *info, const DLTensor *tensor,
                   const DLDevice *device, struct twi_tensor *bound) {
  const tw_status bad = TW_ERROR_ARGUMENT;
  const char *name = info->name;
  DLDataType got = tensor->dtype, want = info->dtype;
  if (got.code != want.code || got.bits != want.bits || got.lanes != want.lanes) {
    twi_fail(bad, "%s '%s' must have the element type ", role, name);
    explain_dtype(want);
    twi_explain(", not ");
    explain_dtype(got);
    return bad;
  }
  if (tensor->ndim != info->ndim)
    return twi_fail(bad, "%s '%s' must have %d dimensions, not %d", role, name, info->ndim,
                    tensor->ndim);
  if (tensor->ndim > 0 && !tensor->shape)
    return twi_fail(bad, "the shape of %s '%s' is NULL", role, name);
  int64_t bytes = count_bytes(tensor);
  if (bytes < 0) {
    twi_fail(bad, "%s '%s' has the impossible shape ", role, name);
    twi_explain_shape(tensor->shape, tensor->ndim);
    return bad;
  }
  uintptr_t address = (uintptr_t)tensor->data + tensor->byte_offset;
  *bound = (struct twi_tensor){(void *)address, tensor->shape, bytes};
  if (!device || bytes == 0) return TW_OK;
  bool on_gpu = device->device_type == kDLCUDA;
  int type = (int)tensor->device.device_type;
  if (!on_gpu && type != kDLCPU)
    return twi_fail(bad, "%s '%s' is on device type %d; it must be on kDLCPU", role, name, type);
  if (on_gpu && (type != kDLCUDA || tensor->device.device_id != device->device_id))
    return twi_fail(bad, "%s '%s' is on device %d of type %d; it must be on device %d of kDLCUDA",
                    role, name, tensor->device.device_id, type, device->device_id);
  if (!tensor->data) return twi_fail(bad, "the data of %s '%s' is NULL", role, name);
  if (!is_row_major(tensor))
    return twi_fail(bad, "%s '%s' has strides that are not row-major; pass a contiguous copy", role,
                    name);
  unsigned alignment = on_gpu ? GPU_ALIGNMENT : want.bits / 8u;
  if (address % alignment != 0)
    return twi_fail(bad, "the data of %s '%s' must be aligned to %u bytes", role, name, alignment);
  return TW_OK;
}

/* Removes the absent axes from `shape`, which an entry has just written. */
DLTensor twi_describe(const tw_tensor_info *info, void *data, int64_t *shape) {
  int32_t ndim = 0;
  for (int32_t axis = 0; axis < info->ndim; axis++)
    if (shape[axis] != TWI_ABSENT) shape[ndim++] = shape[axis];
  return (DLTensor){data, {kDLCPU, 0}, ndim, info->dtype, shape, NULL, 0};
}
