/* on_gpu DEVICE [LIBRARY]: a model that looks up rows of the 5 x 5 identity, run on a GPU. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tilewright.h"

#define CHECK(condition)                                                       \
  if (!(condition)) {                                                          \
    printf("line %d: %s\n%s\n", __LINE__, #condition, tw_last_error());        \
    exit(1);                                                                   \
  }
#define FAILS(call, status, text) CHECK((call) == (status) && strstr(tw_last_error(), text))

static DLTensor ids, rows;

static void choose(int64_t first, int64_t second) {
  int64_t chosen[] = {first, second};
  CHECK(!cuMemcpyHtoD((CUdeviceptr)ids.data, chosen, sizeof chosen) && !cuCtxSynchronize());
}

static int holds(const DLTensor *tensor, int first, int second) {
  float got[10], want[10] = {0};
  want[first] = want[5 + second] = 1;
  return !cuMemcpyDtoH(got, (CUdeviceptr)tensor->data, sizeof got) && !memcmp(got, want, sizeof got);
}

static void run_and_wait(tw_instance *instance) {
  DLTensor lent = {0}, wrong = ids;
  for (int turn = 0; turn < 3; turn++) {
    choose(turn, 4);
    CHECK(!tw_run(instance, &ids, 1, &rows, 1) && holds(&rows, turn, 4));
  }
  CHECK(!tw_run(instance, &ids, 1, &lent, 1) && holds(&lent, 2, 4));
  CHECK(!memcmp(&lent.device, &ids.device, sizeof ids.device) && lent.shape[0] == 2);
  choose(1, 9);
  FAILS(tw_run(instance, &ids, 1, &rows, 1), TW_ERROR_RUN, "index 9 is out of range");
  wrong.byte_offset = 8;
  FAILS(tw_run(instance, &wrong, 1, &rows, 1), TW_ERROR_ARGUMENT, "aligned to 16 bytes");
  wrong.device.device_type = kDLCPU;
  FAILS(tw_run(instance, &wrong, 1, &rows, 1), TW_ERROR_ARGUMENT, "of kDLCUDA");
}

static void queue(tw_instance *instance, CUstream stream) {
  choose(3, 0);
  CHECK(!tw_enqueue(instance, stream, &ids, 1, &rows, 1));
  CHECK(!tw_synchronize(instance, stream) && holds(&rows, 3, 0));
  choose(3, -8);
  CHECK(!tw_enqueue(instance, stream, &ids, 1, &rows, 1));
  FAILS(tw_synchronize(instance, stream), TW_ERROR_RUN, "index -8 is out of range");
}

/* The instance has not run before, and a later run outgrows the memory that the graph uses. */
static void capture(tw_instance *instance, CUstream stream) {
  CUgraph graph;
  CUgraphExec replay;
  DLTensor lent = {0}, many = ids, more = {0};
  CHECK(!cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  CHECK(!tw_enqueue(instance, stream, &ids, 1, &lent, 1));
  CHECK(!cuStreamEndCapture(stream, &graph) && !cuGraphInstantiate(&replay, graph, 0));
  choose(0, 0);
  many.shape = (int64_t[]){100};
  CHECK(!tw_run(instance, &many, 1, &more, 1) && more.data != lent.data);
  choose(4, 1);
  CHECK(!cuGraphLaunch(replay, stream) && !tw_synchronize(instance, stream) && holds(&lent, 4, 1));
}

int main(int argc, char **argv) {
  DLDevice device = {kDLCUDA, atoi(argv[1])};
  tw_model *model;
  tw_instance *instance, *second;
  CHECK(!(argc > 2 ? tw_model_open(argv[2], &model) : tw_model_linked(&model)));
  FAILS(tw_create_on(model, NULL, (DLDevice){kDLCPU, 0}, &instance), TW_ERROR_ARGUMENT, "kDLCUDA");
  FAILS(tw_create_on(model, NULL, (DLDevice){kDLCUDA, 99}, &instance), TW_ERROR_DEVICE, "that GPU");
  CHECK(!tw_create_on(model, NULL, device, &instance));
  CHECK(tw_device(instance).device_id == device.device_id);

  CUcontext context;
  CUstream stream;
  CUdeviceptr input, output;
  CHECK(!cuCtxGetCurrent(&context) && !context);
  CHECK(!cuDevicePrimaryCtxRetain(&context, device.device_id) && !cuCtxSetCurrent(context));
  CHECK(!cuMemAlloc(&input, 800) && !cuMemAlloc(&output, 40) && !cuMemsetD8(input, 0, 800));
  CHECK(!cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  ids = (DLTensor){(void *)input, device, 1, {kDLInt, 64, 1}, (int64_t[]){2}, NULL, 0};
  rows = (DLTensor){(void *)output, device, 2, {kDLFloat, 32, 1}, (int64_t[]){2, 5}, NULL, 0};

  run_and_wait(instance);
  queue(instance, stream);
  CHECK(!tw_create_on(model, NULL, device, &second));
  capture(second, stream);
  tw_model_close(model);
  tw_destroy(instance);
  tw_destroy(second);

  size_t free, total;
  CHECK(!cuMemFree(input) && !cuMemFree(output) && !cuMemGetInfo(&free, &total));
  printf("%zu bytes in use\n", total - free);
  return 0;
}
