/* states [LIBRARY]: the C API's states, on the model that test_states.py describes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tilewright.h"

#define CHECK(condition)                                                \
  if (!(condition)) {                                                   \
    printf("line %d: %s\n%s\n", __LINE__, #condition, tw_last_error()); \
    exit(1);                                                            \
  }
#define FAILS(call, status, text) CHECK((call) == (status) && strstr(tw_last_error(), text))

enum { ROWS, WINDOW, RUNS, MOST = 6000 };

#ifdef ON_GPU
#include <cuda.h>
static void *buffer(void) {
  CUdeviceptr data;
  CHECK(!cuMemAlloc(&data, 8 * MOST));
  return (void *)data;
}
#define PUT(to, from, size) \
  CHECK(!cuMemcpyHtoD((CUdeviceptr)(to), from, size) && !cuCtxSynchronize())
#define GET(to, from, size) CHECK(!cuMemcpyDtoH(to, (CUdeviceptr)(from), size))
#else
static void *buffer(void) { return malloc(8 * MOST); }
#define PUT memcpy
#define GET memcpy
#endif

static void *buffers[3];
static float host[2 * MOST];

/* Appends first, first + 1... to one row and their negatives to the other. */
static tw_status feed(tw_instance *instance, int first, int64_t count, int64_t restart,
                      int64_t pick) {
  int64_t shape[] = {2, count}, one = 1;
  for (int i = 0; i < count; i++) host[count + i] = -(host[i] = first + i);
  PUT(buffers[0], host, 8 * count);
  PUT(buffers[1], &restart, 8);
  PUT(buffers[2], &pick, 8);
  DLDevice place = tw_device(instance);
  DLTensor inputs[] = {{buffers[0], place, 2, {kDLFloat, 32, 1}, shape, NULL, 0},
                       {buffers[1], place, 1, {kDLInt, 64, 1}, &one, NULL, 0},
                       {buffers[2], place, 1, {kDLInt, 64, 1}, &one, NULL, 0}};
  DLTensor output = {0};
  CHECK(!tw_output_shapes(instance, inputs, 3, &output, 1));
  return tw_run(instance, inputs, 3, &output, 1);
}

static DLTensor fetch(const tw_instance *instance, int index) {
  DLTensor value = {0};
  CHECK(!tw_get_state(instance, index, &value));
  value.data = buffers[index];
  CHECK(!tw_get_state(instance, index, &value));
  return value;
}

static int counts(const tw_instance *instance, int index, int first, int length) {
  DLTensor value = fetch(instance, index);
  int right = value.shape[0] == 2 && value.shape[1] == length;
  GET(host, value.data, 8 * length);
  for (int i = 0; i < length; i++) right &= host[i] == first + i && host[length + i] == -first - i;
  return right;
}

static int64_t runs(const tw_instance *instance) {
  int64_t count;
  GET(&count, fetch(instance, RUNS).data, 8);
  return count;
}

int main(int argc, char **argv) {
  tw_model *model;
  tw_instance *a, *b;
  CHECK(!(argc > 1 ? tw_model_open(argv[1], &model) : tw_model_linked(&model)));
  CHECK(!tw_create(model, NULL, &a) && !tw_create(model, NULL, &b));
#ifdef ON_GPU
  CUcontext context;
  CHECK(!cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
  FAILS(tw_enqueue(a, NULL, NULL, 0, NULL, 0), TW_ERROR_ARGUMENT, "use tw_run");
#endif
  for (int i = 0; i < 3; i++) buffers[i] = buffer();
  tw_tensor_info info;
  int axis;
  CHECK(tw_num_inputs(a) == 3 && tw_num_outputs(a) == 1 && tw_num_states(a) == 3);
  CHECK(!tw_state_info(a, ROWS, &info, &axis) && !strcmp(info.name, "rows") && axis == 1);
  FAILS(tw_state_info(a, 3, &info, NULL), TW_ERROR_ARGUMENT, "no state 3");

  FAILS(feed(a, 0, 2, 0, 9), TW_ERROR_RUN, "out of range");
  CHECK(tw_state_length(a) == 0);
  CHECK(!feed(a, 0, 3, 0, 0) && !feed(a, 3, 1, 0, 0) && !feed(a, 4, 5000, 0, 0));
  CHECK(counts(a, ROWS, 0, 5004) && counts(a, WINDOW, 4999, 5) && runs(a) == 3);

  FAILS(feed(a, 70, 9, 1, 9), TW_ERROR_RUN, "out of range"); /* It has overwritten nine by then. */
  CHECK(counts(a, ROWS, 0, 5004) && counts(a, WINDOW, 4999, 5) && runs(a) == 3);

  CHECK(!tw_truncate_state(a, 40) && !tw_copy_state(b, a) && !feed(b, 40, 2, 0, 0));
  CHECK(counts(a, ROWS, 0, 40) && counts(b, ROWS, 0, 42) && runs(b) == 4);
  CHECK(!tw_truncate_state(a, 2) && counts(a, ROWS, 0, 2) && counts(a, WINDOW, 4999, 2));
  FAILS(tw_truncate_state(a, 3), TW_ERROR_ARGUMENT, "from 0 to 2");

  DLTensor values[] = {fetch(b, ROWS), fetch(b, WINDOW), fetch(b, RUNS)};
  FAILS(tw_set_state(a, values, 2), TW_ERROR_ARGUMENT, "3 states, not 2");
  CHECK(!tw_set_state(a, values, 3) && !feed(a, 42, 1, 0, 0) && counts(a, ROWS, 0, 43));
  CHECK(!feed(a, 7, 4, 1, 0) && counts(a, ROWS, 7, 4));
  CHECK(!tw_reset_state(a) && !feed(a, 5, 2, 0, 0) && counts(a, ROWS, 5, 2) && runs(a) == 1);
  tw_destroy(a);
  tw_destroy(b);
  tw_model_close(model);
  puts("done");
}
