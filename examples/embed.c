/* Compile an ONNX model from C, ask for its output shapes, run it, and time it.
 *
 *   cc -O2 examples/embed.c $(tilewright c-flags) -o embed
 *   ./embed model.onnx [NAME=1,3,224,224 ...]
 *
 * Dimensions that are left open run at size 1. Inputs are a ramp if they are float32, else zeros.
 */
#define _POSIX_C_SOURCE 200809L

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "tilewright.h"

enum { MAX_RANK = 16, RUNS = 20 };

static void check(tw_status status) {
  if (status == TW_OK) return;
  fprintf(stderr, "error: %s\n", tw_last_error());
  exit(1);
}

/* Never NULL, even for no elements. */
static void *zeros(size_t count, size_t size) {
  void *memory = calloc(count + 1, size);
  if (memory) return memory;
  perror("calloc");
  exit(1);
}

static void *read_file(const char *path, size_t *size) {
  FILE *file = fopen(path, "rb");
  if (!file || fseek(file, 0, SEEK_END) != 0) {
    perror(path);
    exit(1);
  }
  *size = (size_t)ftell(file);
  void *data = zeros(*size, 1);
  rewind(file);
  *size = fread(data, 1, *size, file);
  fclose(file);
  return data;
}

/* From NAME=1,3,224,224. */
static tw_input_shape parse_shape(char *text, int64_t *sizes) {
  char *equals = strrchr(text, '=');
  if (!equals) {
    fprintf(stderr, "error: expected NAME=SIZE,SIZE,... but got %s\n", text);
    exit(2);
  }
  *equals = '\0';
  int32_t ndim = 0;
  for (char *size = strtok(equals + 1, ","); size && ndim < MAX_RANK; size = strtok(NULL, ","))
    sizes[ndim++] = strtoll(size, NULL, 10);
  return (tw_input_shape){text, ndim, sizes};
}

static tw_model *compile(const char *path, char **shape_texts, int count) {
  tw_input_shape *shapes = zeros((size_t)count, sizeof *shapes);
  int64_t *sizes = zeros((size_t)count * MAX_RANK, sizeof *sizes);
  for (int i = 0; i < count; i++) shapes[i] = parse_shape(shape_texts[i], sizes + i * MAX_RANK);
  size_t size;
  void *onnx = read_file(path, &size);
  tw_model *model;
  tw_status status = tw_compile(onnx, size, "llvm", NULL, 3, shapes, count, &model);
  free(onnx);
  free(sizes);
  free(shapes);
  check(status);
  return model;
}

/* -1 if a dimension is not known yet. */
static int64_t count_elements(const DLTensor *tensor) {
  int64_t count = 1;
  for (int32_t axis = 0; axis < tensor->ndim; axis++) {
    if (tensor->shape[axis] < 0) return -1;
    count *= tensor->shape[axis];
  }
  return count;
}

static int is_float32(const DLTensor *tensor) {
  return tensor->dtype.code == kDLFloat && tensor->dtype.bits == 32;
}

static DLTensor make_input(tw_tensor_info info) {
  DLTensor tensor = {.device = {kDLCPU, 0}, .ndim = info.ndim, .dtype = info.dtype};
  tensor.shape = zeros((size_t)info.ndim, sizeof(int64_t));
  for (int32_t axis = 0; axis < info.ndim; axis++)
    tensor.shape[axis] = info.shape[axis] < 0 ? 1 : info.shape[axis];
  int64_t count = count_elements(&tensor);
  tensor.data = zeros((size_t)count, info.dtype.bits / 8);
  for (int64_t i = 0; is_float32(&tensor) && i < count; i++)
    ((float *)tensor.data)[i] = (float)(i % 17 - 8) / 8;
  return tensor;
}

static void print_tensor(const char *role, const char *name, const DLTensor *tensor) {
  printf("%s %s [", role, name);
  for (int32_t axis = 0; axis < tensor->ndim; axis++)
    printf("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
  printf("]");
  for (int64_t i = 0; is_float32(tensor) && i < count_elements(tensor) && i < 5; i++)
    printf(" %g", ((const float *)tensor->data)[i]);
  printf("\n");
}

static double milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

int main(int argc, char **argv) {
  if (argc < 2) {
    fprintf(stderr, "usage: %s MODEL.onnx [NAME=SIZE,SIZE,... ...]\n", argv[0]);
    return 2;
  }
  tw_model *model = compile(argv[1], argv + 2, argc - 2);
  tw_instance *instance;
  check(tw_create(model, NULL, &instance));
  tw_model_close(model); /* The instance keeps it alive. */

  int num_inputs = tw_num_inputs(instance), num_outputs = tw_num_outputs(instance);
  DLTensor *inputs = zeros((size_t)num_inputs, sizeof *inputs);
  DLTensor *outputs = zeros((size_t)num_outputs, sizeof *outputs);
  void **buffers = zeros((size_t)num_outputs, sizeof *buffers);
  tw_tensor_info info;
  for (int i = 0; i < num_inputs; i++) {
    check(tw_input_info(instance, i, &info));
    inputs[i] = make_input(info);
    print_tensor("input", info.name, &inputs[i]);
  }

  /* An output whose size depends on the data keeps its NULL, and the instance provides for it. */
  check(tw_output_shapes(instance, inputs, num_inputs, outputs, num_outputs));
  for (int i = 0; i < num_outputs; i++) {
    int64_t count = count_elements(&outputs[i]);
    if (count >= 0) outputs[i].data = buffers[i] = zeros((size_t)count, outputs[i].dtype.bits / 8);
  }

  check(tw_run(instance, inputs, num_inputs, outputs, num_outputs));
  for (int i = 0; i < num_outputs; i++) {
    check(tw_output_info(instance, i, &info));
    print_tensor("output", info.name, &outputs[i]);
  }

  double start = milliseconds();
  for (int run = 0; run < RUNS; run++)
    check(tw_run(instance, inputs, num_inputs, outputs, num_outputs));
  printf("%.3f ms a run, on %d threads\n", (milliseconds() - start) / RUNS,
         tw_num_threads(instance));

  for (int i = 0; i < num_inputs; i++) {
    free(inputs[i].data);
    free(inputs[i].shape);
  }
  for (int i = 0; i < num_outputs; i++) free(buffers[i]);
  free(buffers);
  free(outputs);
  free(inputs);
  tw_destroy(instance);
  return 0;
}
