/* A compiled part of a graph, and how ONNX Runtime runs it on its own buffers. */
#include "provider.h"

#include <fcntl.h>
#include <unistd.h>

/* The working memory of one run. A part has as many as it has had runs at once. */
struct instance {
  struct instance *next;
  struct twi_context context;
  struct seats *seats;
  struct twi_tensor *inputs, *outputs;
  void **buffers; /* ONNX Runtime's memory for each output. */
  bool *asked;    /* Whether it has been asked for that memory yet. */
  /* Three lists of dimensions in one block: the outputs' shapes; what `predict_shapes` last found
   * for them; and the inputs' shapes from which it found that, if `has_predicted`. */
  int64_t *dims, *predicted, *predicted_from;
  bool has_predicted;
};

static void free_instance(const struct part *part, struct instance *instance) {
  const struct twi_tables *tables = part->model->library.tables;
  for (int32_t i = 0; instance->context.storages && i < tables->num_storages; i++)
    tables->pool.release(&instance->context.storages[i]);
  tables->pool.release(&instance->context.scratch);
  void *arrays[] = {instance->context.storages, instance->seats, instance->inputs,
                    instance->buffers,          instance->asked, instance->dims};
  for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++) free(arrays[i]);
  free(instance);
}

static struct instance *make_instance(const struct part *part) {
  const struct twi_tables *tables = part->model->library.tables;
  const struct twi_function *function = part->function;
  size_t outputs = function->num_outputs, dims = 0, input_dims = 0;
  for (size_t i = 0; i < outputs; i++) dims += function->outputs[i].ndim;
  for (int32_t i = 0; i < function->num_inputs; i++) input_dims += function->inputs[i].ndim;
  struct instance *instance = malloc(sizeof *instance);
  if (!instance) return NULL;
  *instance = (struct instance){
      .context = {.weights = part->model->weights,
                  .storages = calloc(tables->num_storages + 1, sizeof(struct twi_storage)),
                  .reserve = tables->pool.reserve,
                  .launch = launch_on_team},
      .seats = make_seats(part->provider->most_threads),
      .inputs = calloc(function->num_inputs + outputs, sizeof(struct twi_tensor)),
      .buffers = calloc(outputs, sizeof(void *)),
      .asked = calloc(outputs, sizeof(bool)),
      .dims = calloc(2 * dims + input_dims + 1, sizeof(int64_t)),
  };
  if (!instance->context.storages || !instance->seats || !instance->inputs || !instance->buffers ||
      !instance->asked || !instance->dims) {
    free_instance(part, instance);
    return NULL;
  }
  instance->outputs = instance->inputs + function->num_inputs;
  instance->predicted = instance->dims + dims;
  instance->predicted_from = instance->predicted + dims;
  for (size_t i = 0, at = 0; i < outputs; at += function->outputs[i++].ndim)
    instance->outputs[i].shape = instance->dims + at;
  return instance;
}

/* The number of bytes, or -1 if a dimension is not known yet. */
static int64_t count_bytes(const tw_tensor_info *info, const int64_t *shape) {
  int64_t bytes = info->dtype.bits / 8;
  for (int32_t axis = 0; axis < info->ndim; axis++) {
    if (shape[axis] == TWI_ABSENT) continue;
    if (shape[axis] < 0 || __builtin_mul_overflow(bytes, shape[axis], &bytes)) return -1;
  }
  return bytes;
}

/* `is_misfit` is set for an input that does not fit this code, but that other code might take. */
static OrtStatus *bind_input(const tw_tensor_info *info, const OrtValue *value,
                             struct twi_tensor *bound, bool *is_misfit) {
  ONNXTensorElementDataType type;
  const int64_t *shape;
  size_t ndim, bytes;
  if (!value) return fail(ORT_INVALID_ARGUMENT, "the input '%s' is missing", info->name);
  TRY(ort->GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &ndim));
  bool fits = ndim == (size_t)info->ndim;
  for (size_t axis = 0; fits && axis < ndim; axis++)
    fits = info->shape[axis] < 0 || info->shape[axis] == shape[axis];
  if (!fits) {
    *is_misfit = true;
    twi_fail(TW_ERROR_RUN, "'%s' has the shape ", info->name);
    twi_explain_shape(shape, (int32_t)ndim);
    twi_explain(", but the model or the option input_shapes says ");
    twi_explain_shape(info->shape, info->ndim);
    return fail(ORT_EP_FAIL, "%s; correct that one", tw_last_error());
  }
  TRY(ort->GetTensorSizeInBytes(value, &bytes));
  *bound = (struct twi_tensor){NULL, (int64_t *)shape, count_bytes(info, shape)};
  if ((int64_t)bytes != bound->capacity)
    return fail(ORT_INVALID_GRAPH, "'%s' has another type than it was compiled for", info->name);
  return ort->GetTensorData(value, (const void **)&bound->data);
}

/* From Python, ONNX Runtime answers ORT_EP_FAIL by running the session without the provider. That
 * suits a run that only we cannot finish, but one bad input should not slow all later runs. */
static OrtStatus *report(const struct part *part, const struct twi_context *context, int32_t code) {
  if (code == TWI_OK) return NULL;
  if (code == TWI_STOPPED) return terminated();
  if (code != TWI_FAILED) return no_memory();
  twi_fail_as_run(part->model->library.tables, context, "");
  bool is_ours = strstr(tw_last_error(), "; that is a limit of Tilewright");
  return fail(is_ours ? ORT_EP_FAIL : ORT_INVALID_ARGUMENT, "%s", tw_last_error());
}

/* Checks the inputs' shapes, and sets the outputs' as far as they follow from those. A large model
 * has much code for that, so the answer is kept for as long as the inputs' shapes stay the same. */
static OrtStatus *predict_shapes(const struct part *part, struct instance *instance) {
  const struct twi_function *function = part->function;
  int64_t *last = instance->predicted_from;
  for (int32_t i = 0; i < function->num_inputs; i++)
    for (int32_t axis = 0; axis < function->inputs[i].ndim; axis++, last++) {
      instance->has_predicted &= *last == instance->inputs[i].shape[axis];
      *last = instance->inputs[i].shape[axis];
    }
  size_t bytes = (instance->predicted - instance->dims) * sizeof *instance->dims;
  if (instance->has_predicted) {
    memcpy(instance->dims, instance->predicted, bytes);
    return NULL;
  }
  for (int32_t i = 0; i < function->num_outputs; i++) {
    const tw_tensor_info *info = &function->outputs[i];
    memcpy(instance->outputs[i].shape, info->shape, info->ndim * sizeof *info->shape);
  }
  struct twi_context *context = &instance->context;
  TRY(report(part, context, function->shapes(context, instance->inputs, instance->outputs)));
  memcpy(instance->predicted, instance->dims, bytes);
  instance->has_predicted = true;
  return NULL;
}

/* Has ONNX Runtime provide the memory of an output whose shape is known. */
static OrtStatus *ask_for_buffer(const struct part *part, struct instance *instance, int32_t index,
                                 OrtKernelContext *kernel) {
  const tw_tensor_info *info = &part->function->outputs[index];
  int64_t shape[info->ndim + 1];
  memcpy(shape, instance->outputs[index].shape, info->ndim * sizeof *shape);
  int64_t wanted = count_bytes(info, shape);
  size_t ndim = twi_describe(info, NULL, shape).ndim, bytes;
  OrtValue *value;
  TRY(ort->KernelContext_GetOutput(kernel, part->output_at[index], shape, ndim, &value));
  TRY(ort->GetTensorSizeInBytes(value, &bytes));
  if ((int64_t)bytes != wanted)
    return fail(ORT_INVALID_GRAPH, "'%s' has another type than it was compiled for", info->name);
  instance->asked[index] = true;
  return ort->GetTensorMutableData(value, &instance->buffers[index]);
}

/* Kernels write straight into ONNX Runtime's buffer, except where the output's size depends on the
 * data, or the caller has bound the same memory as an input. Those are copied after the run. */
static OrtStatus *bind_output(const struct part *part, struct instance *instance, int32_t index,
                              OrtKernelContext *kernel) {
  struct twi_tensor *output = &instance->outputs[index];
  int64_t bytes = count_bytes(&part->function->outputs[index], output->shape);
  if (bytes < 0) return NULL;
  TRY(ask_for_buffer(part, instance, index, kernel));
  for (const struct twi_tensor *other = instance->inputs; other < output; other++)
    if (twi_overlap(instance->buffers[index], bytes, other->data, other->capacity)) return NULL;
  *output = (struct twi_tensor){instance->buffers[index], output->shape, bytes};
  return NULL;
}

static OrtStatus *run(struct part *part, struct instance *instance, OrtKernelContext *kernel,
                      bool *is_misfit) {
  const struct twi_function *function = part->function;
  struct twi_context *context = &instance->context;
  struct twi_tensor *inputs = instance->inputs, *outputs = instance->outputs;
  for (int32_t i = 0; i < function->num_inputs; i++) {
    const OrtValue *value;
    TRY(ort->KernelContext_GetInput(kernel, part->input_at[i], &value));
    TRY(bind_input(&function->inputs[i], value, &inputs[i], is_misfit));
  }
  for (int32_t i = 0; i < function->num_outputs; i++) {
    outputs[i] = (struct twi_tensor){.shape = outputs[i].shape};
    instance->asked[i] = false;
  }
  TRY(predict_shapes(part, instance));
  for (int32_t i = 0; i < function->num_outputs; i++) TRY(bind_output(part, instance, i, kernel));

  int32_t code;
  TRY(run_on_team(part, instance->seats, kernel, context, inputs, outputs, &code));
  TRY(report(part, context, code));

  for (int32_t i = 0; i < function->num_outputs; i++) {
    if (!instance->asked[i]) TRY(ask_for_buffer(part, instance, i, kernel));
    int64_t bytes = count_bytes(&function->outputs[i], outputs[i].shape);
    if (bytes > 0 && outputs[i].data != instance->buffers[i])
      memcpy(instance->buffers[i], outputs[i].data, bytes);
  }
  return NULL;
}

static OrtStatus *run_on_idle_instance(struct part *part, OrtKernelContext *kernel,
                                       bool *is_misfit) {
  pthread_mutex_lock(&part->lock);
  struct instance *instance = part->idle;
  if (instance) part->idle = instance->next;
  pthread_mutex_unlock(&part->lock);
  if (!instance && !(instance = make_instance(part))) return no_memory();

  OrtStatus *status = run(part, instance, kernel, is_misfit);

  pthread_mutex_lock(&part->lock);
  instance->next = part->idle;
  part->idle = instance;
  pthread_mutex_unlock(&part->lock);
  return status;
}

static OrtStatus *compute(OrtNodeComputeInfo *table, void *state, OrtKernelContext *kernel) {
  struct part *part = (struct part *)table, *variant;
  bool is_misfit = false;
  OrtStatus *misfit = run_on_idle_instance(part, kernel, &is_misfit);
  if (!is_misfit || !part->original) return misfit;
  OrtStatus *status = find_variant(part, kernel, ort->GetErrorMessage(misfit), &variant);
  ort->ReleaseStatus(misfit);
  return status ? status : run_on_idle_instance(variant, kernel, &is_misfit);
}

static OrtStatus *no_state(OrtNodeComputeInfo *table, OrtNodeComputeContext *node, void **state) {
  *state = NULL;
  return NULL;
}

static void release_no_state(OrtNodeComputeInfo *table, void *state) {}

/* Loads a library that worker.py made. */
OrtStatus *open_part(struct provider *provider, const char *path, struct part **result) {
  struct part *part = calloc(1, sizeof *part);
  if (!part) return no_memory();
  part->provider = provider;
  part->file = writes_context(provider) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
  pthread_mutex_init(&part->lock, NULL);
  if (tw_model_open(path, &part->model) != TW_OK) {
    close_part(part);
    return fail(ORT_INVALID_GRAPH, "%s", tw_last_error());
  }
  if (twi_is_for_gpu(part->model->library.tables)) {
    close_part(part);
    return fail(ORT_INVALID_GRAPH, "%s was compiled for a GPU", path);
  }
  part->function = &part->model->library.tables->functions[0];
  part->input_at = calloc(part->function->num_inputs + part->function->num_outputs, sizeof(size_t));
  if (!part->input_at) {
    close_part(part);
    return no_memory();
  }
  part->output_at = part->input_at + part->function->num_inputs;
  part->table.ort_version_supported = ORT_API_VERSION;
  part->table.CreateState = no_state;
  part->table.Compute = compute;
  part->table.ReleaseState = release_no_state;
  *result = part;
  return NULL;
}

void close_part(struct part *part) {
  for (struct instance *instance; (instance = part->idle);) {
    part->idle = instance->next;
    free_instance(part, instance);
  }
  close_variants(part);
  free(part->nodes);
  if (part->file >= 0) close(part->file);
  tw_model_close(part->model);
  for (size_t i = 0; i < part->num_kept; i++) free(part->kept[i]);
  free(part->kept);
  free(part->input_at);
  free(part);
}
