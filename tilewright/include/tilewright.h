/* Run compiled Tilewright models on the CPU or an NVIDIA GPU, from C or C++, with no Python.
 *
 * Every exported .so implements this header, so a program can simply link to its model. A program
 * that has no model until it runs is built with the output of `tilewright c-flags` instead.
 *
 * Any number of threads may call these functions, as long as no two use one instance at once.
 */
#ifndef TILEWRIGHT_H
#define TILEWRIGHT_H

#include <stddef.h>
#include <stdint.h>

/* The real DLPack header is used when there is one, so that it may also be included later. */
#if !defined(DLPACK_DLPACK_H_) && defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

#ifndef DLPACK_DLPACK_H_
/* As much of DLPack as this header needs, with the same layout. */
typedef enum { kDLCPU = 1, kDLCUDA = 2 } DLDeviceType;
typedef enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLBool = 6 } DLDataTypeCode;

typedef struct {
  DLDeviceType device_type;
  int32_t device_id;
} DLDevice;

typedef struct {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} DLDataType;

typedef struct {
  void *data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t *shape;
  int64_t *strides; /* In elements. NULL means row-major, the only layout that models take. */
  uint64_t byte_offset;
} DLTensor;
#endif

/* Errors */

typedef enum {
  TW_OK = 0,
  TW_ERROR_ARGUMENT = 1, /* A null pointer, or a tensor of the wrong type, rank or layout. */
  TW_ERROR_RUN = 2,      /* The model refused: a wrong dimension, an index out of range. */
  TW_ERROR_MEMORY = 3,
  TW_ERROR_FILE = 4,     /* Unreadable, truncated, altered, too new, or without its weights. */
  TW_ERROR_MACHINE = 5,  /* Compiled for another architecture, or for features this CPU lacks. */
  TW_ERROR_COMPILE = 6,
  TW_ERROR_DEVICE = 7,   /* There is no CUDA driver or no such GPU, or the driver refused. */
} tw_status;

/* Why this thread's latest failing call failed. Never NULL. */
const char *tw_last_error(void);

/* Models: code, and one copy of the weights */

typedef struct tw_model tw_model;

/* The model in the library that the program is linked to. */
tw_status tw_model_linked(tw_model **model);

/* Checks an exported .so, and then loads it. The file may be replaced or removed afterwards. */
tw_status tw_model_open(const char *path, tw_model **model);

typedef struct {
  const char *name;
  int32_t ndim;
  const int64_t *shape; /* -1 leaves a dimension open. */
} tw_input_shape;

/* Compiles ONNX bytes by running `tilewright` (from PATH, or the program that the environment
 * variable TILEWRIGHT_COMMAND names), and loads the result. A NULL target means "llvm". The
 * host program is compiled along with the kernels, so `host_target` is NULL, "llvm", or the
 * same as `target`. Inputs that `shapes` does not name keep the model's own shapes. */
tw_status tw_compile(const void *onnx, size_t onnx_size, const char *target,
                     const char *host_target, int opt_level, const tw_input_shape *shapes,
                     int num_shapes, tw_model **model);

/* What its code is for. Of several CPU levels, the one that was chosen for this machine. */
const char *tw_model_target(const tw_model *model);

/* The model is freed once its instances are destroyed too. NULL is ignored. */
void tw_model_close(tw_model *model);

/* Instances: a function of a model, with working memory of its own */

typedef struct tw_instance tw_instance;

/* A NULL function means "main". A model for CUDA runs on the first GPU. */
tw_status tw_create(tw_model *model, const char *function, tw_instance **instance);

/* For another GPU. The first instance on a GPU loads the kernels and copies the weights there. */
tw_status tw_create_on(tw_model *model, const char *function, DLDevice device,
                       tw_instance **instance);

/* Where the instance's tensors must be. */
DLDevice tw_device(const tw_instance *instance);

/* NULL is ignored. */
void tw_destroy(tw_instance *instance);

/* Its pointers are valid as long as the instance is. */
typedef struct {
  const char *name; /* UTF-8, as the model spells it. */
  DLDataType dtype;
  int32_t ndim;
  const int64_t *shape; /* -1 for a dimension that is known only at run time. */
} tw_tensor_info;

int tw_num_inputs(const tw_instance *instance);
int tw_num_outputs(const tw_instance *instance);
tw_status tw_input_info(const tw_instance *instance, int index, tw_tensor_info *info);
tw_status tw_output_info(const tw_instance *instance, int index, tw_tensor_info *info);

/* Describes the outputs that these inputs would give, without reading the inputs' data. Every
 * field of `outputs` is filled in: `data` is NULL, and `shape` belongs to the instance until the
 * next call of this function. A dimension is -1 if the output's size depends on the data. */
tw_status tw_output_shapes(tw_instance *instance, const DLTensor *inputs, int num_inputs,
                           DLTensor *outputs, int num_outputs);

/* Runs on the caller's memory, which must be row-major and aligned to its element, or on a GPU to
 * 16 bytes. There it uses the default stream, and returns when the GPU has finished.
 *
 * An output with `data` must have the result's type and shape, and overlap no other tensor. An
 * output whose `data` is NULL is filled in with memory that the instance owns until its next run;
 * passing that tensor back as the same output is like passing NULL data again. */
tw_status tw_run(tw_instance *instance, const DLTensor *inputs, int num_inputs, DLTensor *outputs,
                 int num_outputs);

/* As tw_run, but queues the work on a cudaStream_t or CUstream of the GPU's primary context, and
 * returns. The stream may be capturing. An instance's runs share memory, so they must not overlap.
 *
 * An index out of range is found when the work runs. The instance's next call after that fails. */
tw_status tw_enqueue(tw_instance *instance, void *stream, const DLTensor *inputs, int num_inputs,
                     DLTensor *outputs, int num_outputs);

/* Waits for a stream, and fails if a queued run of the instance has. */
tw_status tw_synchronize(tw_instance *instance, void *stream);

/* States: a model that was compiled with some has one in each instance, which tw_run updates unless
 * it fails. They are not among the inputs and outputs. tw_enqueue refuses such a model. */

int tw_num_states(const tw_instance *instance);

/* Unless it is NULL, `axis` is set to the axis along which the tensor grows, or to -1. */
tw_status tw_state_info(const tw_instance *instance, int index, tw_tensor_info *info, int *axis);

/* The size of the longest growing axis. */
int64_t tw_state_length(const tw_instance *instance);

/* Keeps the first `length` positions of each growing axis. Other tensors do not change. */
tw_status tw_truncate_state(tw_instance *instance, int64_t length);

/* Makes it as a new instance's: a tensor that grows is empty, and any other is zeros. */
tw_status tw_reset_state(tw_instance *instance);

/* Both must be instances of one model, on one device. */
tw_status tw_copy_state(tw_instance *target, const tw_instance *source);

/* Copies one tensor to `value`, which is on the instance's device. If its `data` is NULL, this only
 * fills in the other fields. Then `shape` belongs to the instance, until the state next changes. */
tw_status tw_get_state(const tw_instance *instance, int index, DLTensor *value);

/* Copies all the tensors from the instance's device. The next run checks their dimensions. */
tw_status tw_set_state(tw_instance *instance, const DLTensor *values, int count);

/* Threads */

/* The default, which 0 restores, follows TILEWRIGHT_NUM_THREADS, then OMP_NUM_THREADS, and then
 * the CPUs that the process may use. */
tw_status tw_set_num_threads(tw_instance *instance, int threads);
int tw_num_threads(const tw_instance *instance);

/* All models that are loaded through one copy of this interface share one thread pool. A process
 * has several copies if it calls dlopen and dlsym on several libraries itself. It can then give
 * one copy's pool to the others, which use it for the instances that they create from then on.
 * The library that a pool came from stays loaded until the process exits. */
typedef struct tw_pool tw_pool;
tw_status tw_get_pool(const tw_pool **pool);
tw_status tw_use_pool(const tw_pool *pool);

#ifdef __cplusplus
}
#endif
#endif
