/* An instance: one function of a model, and the context that it runs in. */
#include "state.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct output {
  int64_t *shape;     /* What the latest run wrote. */
  int64_t *predicted; /* What tw_output_shapes wrote. */
  void *lent;         /* The instance's memory that was last handed out for it. */
};

struct tw_instance {
  tw_model *model;
  const struct twi_tables *tables;
  const struct twi_function *named;    /* The one that the caller asked for. */
  const struct twi_function *function; /* That, or its twin for the latest inputs' ranks. */
  twi_release *release;
  DLDevice place;
  struct twi_device *device; /* NULL on the CPU. */
  union {
    struct twi_context context;
    struct twi_gpu_context gpu; /* It starts with `context`. */
  };
  struct twi_tensor *inputs, *outputs;
  struct output *results;
  struct twi_kept *state; /* NULL if the function has none. */
};

static tw_status null_argument(const char *function) {
  return twi_fail(TW_ERROR_ARGUMENT, "%s: an argument is NULL", function);
}

/* Allocates one spare element, since calloc may return NULL for a count of 0. Among the inputs, that
 * element passes the state. */
static void *zeros(int32_t count, size_t size) { return calloc((size_t)count + 1, size); }

static const struct twi_function *find_function(const struct twi_tables *tables, const char *name) {
  for (int32_t i = 0; i < tables->num_functions; i++)
    if (strcmp(tables->functions[i].name, name) == 0) return &tables->functions[i];
  twi_fail(TW_ERROR_ARGUMENT, "the model has no function '%s'; it has", name);
  for (int32_t i = 0; i < tables->num_functions; i++)
    twi_explain("%s '%s'", i ? "," : "", tables->functions[i].name);
  return NULL;
}

/* If inputs declare no rank, a function such as "main_ranks_3" stands in for "main". */
static bool stands_in(const struct twi_function *twin, const struct twi_function *named) {
  static const char mark[] = "_ranks_";
  size_t length = strlen(named->name);
  return twin->num_inputs == named->num_inputs && twin->num_outputs == named->num_outputs &&
         strncmp(twin->name, named->name, length) == 0 &&
         strncmp(twin->name + length, mark, sizeof mark - 1) == 0;
}

static const struct twi_function *for_ranks(const tw_instance *instance, const DLTensor *inputs) {
  for (int32_t i = 0; i < instance->tables->num_functions; i++) {
    const struct twi_function *twin = &instance->tables->functions[i];
    bool fits = twin != instance->named && stands_in(twin, instance->named);
    for (int32_t j = 0; fits && j < twin->num_inputs; j++)
      fits = inputs[j].ndim == twin->inputs[j].ndim;
    if (fits) return twin;
  }
  return instance->named;
}

static int32_t highest_rank(const tw_instance *instance, int32_t output) {
  int32_t rank = instance->named->outputs[output].ndim;
  for (int32_t i = 0; i < instance->tables->num_functions; i++) {
    const struct twi_function *twin = &instance->tables->functions[i];
    if (stands_in(twin, instance->named) && twin->outputs[output].ndim > rank)
      rank = twin->outputs[output].ndim;
  }
  return rank;
}

static bool allocate_arrays(tw_instance *instance) {
  const struct twi_function *function = instance->function;
  instance->context.storages = zeros(instance->tables->num_storages, sizeof(struct twi_storage));
  instance->inputs = zeros(function->num_inputs, sizeof(struct twi_tensor));
  instance->outputs = zeros(function->num_outputs, sizeof(struct twi_tensor));
  instance->results = zeros(function->num_outputs, sizeof(struct output));
  bool all = instance->context.storages && instance->inputs && instance->outputs;
  for (int32_t i = 0; instance->results && i < function->num_outputs; i++) {
    struct output *result = &instance->results[i];
    result->shape = zeros(highest_rank(instance, i), sizeof(int64_t));
    result->predicted = zeros(highest_rank(instance, i), sizeof(int64_t));
    all = all && result->shape && result->predicted;
  }
  return all && instance->results;
}

static void use_pool(tw_instance *instance) {
  const struct tw_pool *pool = twi_pool(&instance->tables->pool);
  struct twi_context *context = &instance->context;
  instance->release = pool->release;
  context->weights = instance->model->weights;
  context->reserve = pool->reserve;
  context->launch = pool->launch;
  context->pool = pool->state(twi_default_threads());
}

static bool create_state(tw_instance *instance) {
  const struct twi_tables *tables = instance->tables;
  if (tables->version < 3) return true;
  struct twi_states table = tables->states[instance->named - tables->functions];
  if (!table.count) return true;
  const struct tw_pool *pool = instance->device ? NULL : twi_pool(&tables->pool);
  instance->state = twi_new_state(table, instance->place, instance->device, pool);
  instance->inputs[instance->named->num_inputs].data = instance->state;
  return instance->state != NULL;
}

struct twi_kept *twi_state_of(const tw_instance *instance) { return instance->state; }

static DLDevice default_device(const tw_model *model) {
  return (DLDevice){model && twi_is_for_gpu(model->library.tables) ? kDLCUDA : kDLCPU, 0};
}

tw_status tw_create(tw_model *model, const char *name, tw_instance **result) {
  if (result) *result = NULL;
  if (!model || !result) return null_argument(__func__);
  return tw_create_on(model, name, default_device(model), result);
}

tw_status tw_create_on(tw_model *model, const char *name, DLDevice place, tw_instance **result) {
  if (result) *result = NULL;
  if (!model || !result) return null_argument(__func__);
  const struct twi_tables *tables = model->library.tables;
  bool on_gpu = twi_is_for_gpu(tables);
  if (place.device_type != default_device(model).device_type)
    return twi_fail(TW_ERROR_ARGUMENT, "the model was compiled for '%s'; pass a device of type %s",
                    tables->target, on_gpu ? "kDLCUDA" : "kDLCPU");
  const struct twi_function *function = find_function(tables, name ? name : "main");
  if (!function) return TW_ERROR_ARGUMENT;
  struct twi_device *device = NULL;
  tw_status status = on_gpu ? twi_find_device(model, place.device_id, &device) : TW_OK;
  if (status != TW_OK) return status;
  tw_instance *instance = malloc(sizeof *instance);
  if (!instance) return twi_fail(TW_ERROR_MEMORY, "no memory for an instance");
  atomic_fetch_add(&model->references, 1);
  *instance = (tw_instance){
      .model = model,
      .tables = tables,
      .named = function,
      .function = function,
      .place = place,
      .device = device,
      .gpu = {.host = {.threads = twi_default_threads()}},
  };
  if (on_gpu)
    status = twi_open_context(tables, device, &instance->gpu);
  else
    use_pool(instance);
  if (status == TW_OK && !(allocate_arrays(instance) && create_state(instance)))
    status = twi_fail(TW_ERROR_MEMORY, "no memory for an instance");
  if (status == TW_OK)
    *result = instance;
  else
    tw_destroy(instance);
  return status;
}

DLDevice tw_device(const tw_instance *instance) {
  return instance ? instance->place : default_device(NULL);
}

void tw_destroy(tw_instance *instance) {
  if (!instance) return;
  struct twi_context *context = &instance->context;
  twi_free_state(instance->state);
  if (instance->device) {
    twi_close_context(instance->tables, instance->device, &instance->gpu);
  } else {
    for (int32_t i = 0; context->storages && i < instance->tables->num_storages; i++)
      instance->release(&context->storages[i]);
    instance->release(&context->scratch);
  }
  for (int32_t i = 0; instance->results && i < instance->function->num_outputs; i++) {
    free(instance->results[i].shape);
    free(instance->results[i].predicted);
  }
  free(context->storages);
  free(instance->inputs);
  free(instance->outputs);
  free(instance->results);
  tw_model_close(instance->model);
  free(instance);
}

int tw_num_inputs(const tw_instance *instance) {
  return instance ? instance->function->num_inputs : 0;
}

int tw_num_outputs(const tw_instance *instance) {
  return instance ? instance->function->num_outputs : 0;
}

static tw_status pick(const char *role, const tw_tensor_info *all, int count, int index,
                      tw_tensor_info *info) {
  if (index < 0 || index >= count)
    return twi_fail(TW_ERROR_ARGUMENT, "there is no %s %d; the function has %d", role, index,
                    count);
  *info = all[index];
  return TW_OK;
}

tw_status tw_input_info(const tw_instance *instance, int index, tw_tensor_info *info) {
  if (!instance || !info) return null_argument(__func__);
  return pick("input", instance->named->inputs, tw_num_inputs(instance), index, info);
}

tw_status tw_output_info(const tw_instance *instance, int index, tw_tensor_info *info) {
  if (!instance || !info) return null_argument(__func__);
  return pick("output", instance->named->outputs, tw_num_outputs(instance), index, info);
}

tw_status tw_set_num_threads(tw_instance *instance, int threads) {
  if (!instance) return null_argument(__func__);
  if (threads < 0)
    return twi_fail(TW_ERROR_ARGUMENT, "cannot use %d threads; pass 0 for the default", threads);
  instance->context.threads = threads ? twi_within_pool(threads) : twi_default_threads();
  return TW_OK;
}

int tw_num_threads(const tw_instance *instance) {
  return instance ? (int)instance->context.threads : 0;
}

static tw_status bind_inputs(tw_instance *instance, const DLTensor *inputs, int num_inputs,
                             int num_outputs, const DLDevice *device) {
  const struct twi_function *function = instance->named;
  if (num_inputs != function->num_inputs || num_outputs != function->num_outputs)
    return twi_fail(TW_ERROR_ARGUMENT, "'%s' has %d inputs and %d outputs, not %d and %d",
                    function->name, function->num_inputs, function->num_outputs, num_inputs,
                    num_outputs);
  function = instance->function = for_ranks(instance, inputs);
  tw_status status = TW_OK;
  for (int i = 0; i < num_inputs && status == TW_OK; i++)
    status = twi_bind("input", &function->inputs[i], &inputs[i], device, &instance->inputs[i]);
  return status;
}

/* Did the caller give this output memory? A tensor that the last run filled in does not count. */
static bool has_own_buffer(const DLTensor *tensor, const struct output *result) {
  return tensor->data && !(tensor->data == result->lent && tensor->shape == result->shape);
}

static tw_status bind_outputs(tw_instance *instance, const DLTensor *outputs) {
  for (int32_t i = 0; i < instance->function->num_outputs; i++) {
    struct twi_tensor *bound = &instance->outputs[i];
    *bound = (struct twi_tensor){0};
    if (has_own_buffer(&outputs[i], &instance->results[i])) {
      /* An axis that can be 1 may be absent. check_shape finds a wrong rank after the run. */
      tw_tensor_info info = instance->function->outputs[i];
      int32_t fixed = 0;
      for (int32_t axis = 0; axis < info.ndim; axis++) fixed += llabs(info.shape[axis]) != 1;
      if (fixed <= outputs[i].ndim && outputs[i].ndim < info.ndim) info.ndim = outputs[i].ndim;
      tw_status status = twi_bind("output", &info, &outputs[i], &instance->place, bound);
      if (status != TW_OK) return status;
    }
    bound->shape = instance->results[i].shape;
  }
  return TW_OK;
}

/* Kernels assume that a tensor which they write overlaps no other tensor. */
static tw_status check_overlaps(const tw_instance *instance) {
  const struct twi_function *function = instance->function;
  int32_t inputs = function->num_inputs;
  for (int32_t i = 0; i < inputs + function->num_outputs; i++) {
    struct twi_tensor a = i < inputs ? instance->inputs[i] : instance->outputs[i - inputs];
    const char *name = i < inputs ? function->inputs[i].name : function->outputs[i - inputs].name;
    for (int32_t slot = 0; slot < instance->tables->num_storages; slot++) {
      struct twi_storage own = instance->context.storages[slot];
      if (twi_overlap(a.data, a.capacity, own.data, own.capacity))
        return twi_fail(TW_ERROR_ARGUMENT,
                        "'%s' is in memory that this instance returned, and is about to reuse; "
                        "copy it, or give that output a buffer of your own",
                        name);
    }
    bool written = i >= inputs || function->written[i];
    for (int32_t j = 0; written && j < inputs + function->num_outputs; j++) {
      struct twi_tensor b = j < inputs ? instance->inputs[j] : instance->outputs[j - inputs];
      if (j != i && twi_overlap(a.data, a.capacity, b.data, b.capacity))
        return twi_fail(TW_ERROR_ARGUMENT, "'%s' overlaps '%s'; give it a buffer of its own", name,
                        j < inputs ? function->inputs[j].name : function->outputs[j - inputs].name);
    }
  }
  return TW_OK;
}

/* The status for what native code returned. `prefix` goes before one of the model's messages. */
static tw_status report(const tw_instance *instance, int32_t code, const char *prefix) {
  const struct twi_context *context = &instance->context;
  if (code == TWI_OK) return TW_OK;
  if (code == TWI_GPU_FAILED)
    return twi_fail(TW_ERROR_DEVICE, "cuda:%d failed: %s", instance->place.device_id,
                    instance->gpu.message);
  if (code != TWI_FAILED)
    return twi_fail(TW_ERROR_MEMORY, "no memory for the scratch space of %" PRId64 " threads",
                    context->threads);
  return twi_fail_as_run(instance->tables, context, prefix);
}

static tw_status call(tw_instance *instance, twi_entry *entry) {
  return report(instance, entry(&instance->context, instance->inputs, instance->outputs), "");
}

static tw_status poll_queued_runs(tw_instance *instance) {
  int32_t code = instance->tables->gpu->poll(&instance->gpu);
  return report(instance, code, "a run that was queued earlier failed: ");
}

static tw_status call_on_gpu(tw_instance *instance) {
  /* The driver comes first. It refuses a forked child, which may not have the flag's memory. */
  tw_status status = twi_enter_device(instance->device);
  if (status != TW_OK) return status;
  status = poll_queued_runs(instance);
  if (status == TW_OK) status = call(instance, instance->function->run);
  twi_leave_device();
  return status;
}

tw_status tw_output_shapes(tw_instance *instance, const DLTensor *inputs, int num_inputs,
                           DLTensor *outputs, int num_outputs) {
  if (!instance || (num_inputs && !inputs) || (num_outputs && !outputs))
    return null_argument(__func__);
  tw_status status = bind_inputs(instance, inputs, num_inputs, num_outputs, NULL);
  if (status != TW_OK) return status;
  const tw_tensor_info *infos = instance->function->outputs;
  for (int i = 0; i < num_outputs; i++) {
    int64_t *shape = instance->results[i].predicted;
    memcpy(shape, infos[i].shape, (size_t)infos[i].ndim * sizeof *shape);
    instance->outputs[i] = (struct twi_tensor){.shape = shape};
  }
  if (instance->state) status = twi_begin_run(instance->state, instance->inputs);
  if (status == TW_OK) status = call(instance, instance->function->shapes);
  if (instance->state) twi_end_run(instance->state, false);
  for (int i = 0; i < num_outputs && status == TW_OK; i++) {
    outputs[i] = twi_describe(&infos[i], NULL, instance->results[i].predicted);
    outputs[i].device = instance->place;
  }
  return status;
}

/* The generated code checks only the size of a caller's buffer, so its shape is checked here. */
static tw_status check_shape(const tw_tensor_info *info, const DLTensor *got, const DLTensor *want) {
  size_t bytes = (size_t)want->ndim * sizeof *want->shape;
  if (got->ndim == want->ndim && (bytes == 0 || memcmp(got->shape, want->shape, bytes) == 0))
    return TW_OK;
  twi_fail(TW_ERROR_ARGUMENT, "output '%s' has the shape ", info->name);
  twi_explain_shape(want->shape, want->ndim);
  twi_explain(", but its buffer has ");
  twi_explain_shape(got->shape, got->ndim);
  twi_explain("; ask tw_output_shapes, or set its data to NULL");
  return TW_ERROR_ARGUMENT;
}

static tw_status run(tw_instance *instance, const DLTensor *inputs, int num_inputs,
                     DLTensor *outputs, int num_outputs) {
  tw_status status = bind_inputs(instance, inputs, num_inputs, num_outputs, &instance->place);
  if (status == TW_OK) status = bind_outputs(instance, outputs);
  if (status == TW_OK) status = check_overlaps(instance);
  if (status != TW_OK) return status;
  if (instance->state) status = twi_begin_run(instance->state, instance->inputs);
  if (status == TW_OK)
    status = instance->device ? call_on_gpu(instance) : call(instance, instance->function->run);
  for (int i = 0; i < num_outputs && status == TW_OK; i++) {
    const tw_tensor_info *info = &instance->function->outputs[i];
    struct output *result = &instance->results[i];
    DLTensor made = twi_describe(info, instance->outputs[i].data, result->shape);
    made.device = instance->place;
    if (has_own_buffer(&outputs[i], result)) {
      status = check_shape(info, &outputs[i], &made);
    } else {
      result->lent = made.data;
      outputs[i] = made;
    }
  }
  if (instance->state) twi_end_run(instance->state, status == TW_OK);
  return status;
}

tw_status tw_run(tw_instance *instance, const DLTensor *inputs, int num_inputs, DLTensor *outputs,
                 int num_outputs) {
  if (!instance || (num_inputs && !inputs) || (num_outputs && !outputs))
    return null_argument(__func__);
  instance->gpu.stream = NULL;
  instance->gpu.waits = true;
  return run(instance, inputs, num_inputs, outputs, num_outputs);
}

static tw_status no_streams(const char *function) {
  return twi_fail(TW_ERROR_ARGUMENT, "%s: a model for the CPU has no streams; use tw_run", function);
}

tw_status tw_enqueue(tw_instance *instance, void *stream, const DLTensor *inputs, int num_inputs,
                     DLTensor *outputs, int num_outputs) {
  if (!instance || (num_inputs && !inputs) || (num_outputs && !outputs))
    return null_argument(__func__);
  if (!instance->device) return no_streams(__func__);
  if (instance->state)
    return twi_fail(TW_ERROR_ARGUMENT, "a run that is only queued cannot update a state; use tw_run");
  instance->gpu.stream = stream;
  instance->gpu.waits = false;
  return run(instance, inputs, num_inputs, outputs, num_outputs);
}

tw_status tw_synchronize(tw_instance *instance, void *stream) {
  if (!instance) return null_argument(__func__);
  if (!instance->device) return no_streams(__func__);
  tw_status status = twi_wait_for_stream(instance->device, stream);
  return status == TW_OK ? poll_queued_runs(instance) : status;
}
