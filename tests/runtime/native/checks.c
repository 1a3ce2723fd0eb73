/* checks NAME ARGUMENT...: one check of the C API. test_capi.py describes the models. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tilewright.h"

static void require(int holds, int line, const char *text) {
  if (holds) return;
  fprintf(stderr, "line %d: %s; last error: %s\n", line, text, tw_last_error());
  exit(1);
}

#define CHECK(condition) require(condition, __LINE__, #condition)
#define OK(call) CHECK((call) == TW_OK)
#define FAILS(call, status, text) CHECK((call) == (status) && strstr(tw_last_error(), text))

static DLTensor matrix(void *data, int64_t *shape) {
  return (DLTensor){data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
}

static tw_instance *open_instance(const char *path) {
  tw_model *model;
  tw_instance *instance;
  OK(tw_model_open(path, &model));
  OK(tw_create(model, NULL, &instance));
  tw_model_close(model);
  return instance;
}

static int count_entries(const char *path) {
  int count = -2;
  DIR *folder = opendir(path);
  while (readdir(folder)) count++;
  closedir(folder);
  return count;
}

/* Enough rows for a parallel kernel. Returns the last output for inputs that are all `value`. */
static float run_large(tw_instance *instance, float value, __typeof__(tw_run) *run) {
  int64_t shape[] = {1 << 18, 2};
  float *x = malloc(sizeof(float) << 19);
  for (int i = 0; i < 1 << 19; i++) x[i] = value;
  DLTensor input = matrix(x, shape), output = {0};
  OK(run(instance, &input, 1, &output, 1));
  free(x);
  return ((float *)output.data)[(1 << 19) - 1];
}

static void describes(char **argv) {
  tw_instance *instance = open_instance(argv[0]);
  tw_tensor_info info;
  CHECK(tw_num_inputs(instance) == 1 && tw_num_outputs(instance) == 1);
  OK(tw_input_info(instance, 0, &info));
  CHECK(strcmp(info.name, argv[1]) == 0 && info.dtype.code == kDLFloat && info.dtype.bits == 32);
  CHECK(info.ndim == 2 && info.shape[0] == -1 && info.shape[1] == 2);
  OK(tw_output_info(instance, 0, &info));
  CHECK(strcmp(info.name, "y") == 0);
  FAILS(tw_output_info(instance, 1, &info), TW_ERROR_ARGUMENT, "no output 1");

  DLTensor input = matrix(NULL, (int64_t[]){7, 2}), output;
  OK(tw_output_shapes(instance, &input, 1, &output, 1));
  CHECK(!output.data && output.ndim == 2 && output.shape[0] == 7 && output.shape[1] == 2);
  input.shape[1] = 31;
  FAILS(tw_output_shapes(instance, &input, 1, &output, 1), TW_ERROR_RUN, "31");
  tw_destroy(instance);
}

static void buffers(char **argv) {
  tw_instance *instance = open_instance(argv[0]);
  float x[] = {0, 1, 2, 3, 4}, y[] = {-1, -1, -1, -1, -1, -1};
  int64_t shape[] = {2, 2};
  DLTensor input = matrix(x, shape), output = matrix(y, shape);
  input.byte_offset = output.byte_offset = sizeof(float);
  input.strides = (int64_t[]){2, 1};
  OK(tw_run(instance, &input, 1, &output, 1));
  CHECK(output.data == y && !memcmp(y, (float[]){-1, 11, 22, 13, 24, -1}, sizeof y));

  /* The instance's own memory, asked for again as the size changes. */
  output.data = NULL;
  for (int64_t rows = 0; rows <= 2; rows++) {
    shape[0] = rows;
    OK(tw_run(instance, &input, 1, &output, 1));
    CHECK(output.shape[0] == rows && !memcmp(output.data, y + 1, (size_t)rows * 8));
  }
  DLTensor fed_back = output;
  FAILS(tw_run(instance, &fed_back, 1, &output, 1), TW_ERROR_ARGUMENT, "about to reuse");
  tw_destroy(instance);
}

static void refusals(char **argv) {
  tw_model *model;
  tw_instance *instance;
  OK(tw_model_open(argv[0], &model));
  FAILS(tw_create(model, "other", &instance), TW_ERROR_ARGUMENT, "no function 'other'");
  OK(tw_create(model, "main", &instance));
  float x[8] = {0}, y[8];
  int64_t shape[] = {2, 2};
  DLTensor in, out;
#define REFUSES(change, status, text) \
  in = matrix(x, shape), out = matrix(y, shape), change; \
  FAILS(tw_run(instance, &in, 1, &out, 1), status, text)
  REFUSES(in.dtype.code = kDLInt, TW_ERROR_ARGUMENT, "float32, not int32");
  REFUSES(in.ndim = 1, TW_ERROR_ARGUMENT, "2 dimensions, not 1");
  REFUSES(in.device.device_type = (DLDeviceType)2, TW_ERROR_ARGUMENT, "kDLCPU");
  REFUSES(in.data = NULL, TW_ERROR_ARGUMENT, "is NULL");
  REFUSES(in.shape = NULL, TW_ERROR_ARGUMENT, "is NULL");
  REFUSES(in.byte_offset = 2, TW_ERROR_ARGUMENT, "aligned to 4");
  REFUSES(in.strides = ((int64_t[]){1, 2}), TW_ERROR_ARGUMENT, "row-major");
  REFUSES(in.shape = ((int64_t[]){-1, 2}), TW_ERROR_ARGUMENT, "impossible shape (-1, 2)");
  REFUSES(in.shape = ((int64_t[]){INT64_MAX, 2}), TW_ERROR_ARGUMENT, "impossible shape");
  REFUSES(in.shape = ((int64_t[]){1, 3}), TW_ERROR_RUN, "is 3, but must be 2");
  REFUSES(out.dtype.bits = 16, TW_ERROR_ARGUMENT, "output 'y'");
  REFUSES(out.data = x + 3, TW_ERROR_ARGUMENT, "'y' overlaps");
  REFUSES(out.shape = ((int64_t[]){1, 2}), TW_ERROR_RUN, "'y'");
  REFUSES(out.shape = ((int64_t[]){4, 1}), TW_ERROR_ARGUMENT, "(2, 2), but its buffer has (4, 1)");
  FAILS(tw_run(instance, &in, 1, &out, 0), TW_ERROR_ARGUMENT, "1 outputs, not 1 and 0");
  FAILS(tw_run(NULL, &in, 1, &out, 1), TW_ERROR_ARGUMENT, "tw_run: an argument is NULL");
  FAILS(tw_set_num_threads(instance, -1), TW_ERROR_ARGUMENT, "-1 threads");
  CHECK(run_large(instance, 1, tw_run) == 21);
  OK(tw_set_num_threads(instance, 5000));
  CHECK(tw_num_threads(instance) == 1024);
  setenv("TILEWRIGHT_NUM_THREADS", "5000", 1);
  OK(tw_set_num_threads(instance, 0));
  CHECK(tw_num_threads(instance) == 1024);
  tw_destroy(instance);
  tw_model_close(model);
  FAILS(tw_model_linked(&model), TW_ERROR_FILE, "linked to no model");
}

static void sizes_from_data(char **argv) {
  tw_instance *instance = open_instance(argv[0]);
  float x[] = {0, 5, 0, 7}, negated[4];
  DLTensor input = matrix(x, (int64_t[]){4}), outputs[2];
  input.ndim = 1;
  OK(tw_output_shapes(instance, &input, 1, outputs, 2));
  CHECK(outputs[0].shape[0] == 1 && outputs[0].shape[1] == -1 && outputs[1].shape[0] == 4);
  outputs[1].data = negated;
  OK(tw_run(instance, &input, 1, outputs, 2));
  CHECK(outputs[0].shape[1] == 2 && !memcmp(outputs[0].data, (int64_t[]){1, 3}, 16));
  CHECK(negated[3] == -7);
  tw_destroy(instance);
}

/* The model squeezes a matrix of two columns. */
static void varying_rank(char **argv) {
  tw_instance *instance = open_instance(argv[0]);
  float x[] = {1, 2, 3, 4}, y[4];
  for (int rows = 1; rows <= 2; rows++) {
    DLTensor input = matrix(x, (int64_t[]){rows, 2}), output = {0};
    OK(tw_run(instance, &input, 1, &output, 1));
    CHECK(output.ndim == rows && output.shape[rows - 1] == 2);
    OK(tw_output_shapes(instance, &input, 1, &output, 1));
    CHECK(output.ndim == rows && output.shape[0] == 2);
    output.data = y;
    OK(tw_run(instance, &input, 1, &output, 1));
    CHECK(y[2 * rows - 1] == x[2 * rows - 1]);
  }
  DLTensor row = matrix(x, (int64_t[]){1, 2}), output = matrix(y, (int64_t[]){1, 2});
  FAILS(tw_run(instance, &row, 1, &output, 1), TW_ERROR_ARGUMENT, "has the shape (2), but");
  tw_destroy(instance);
}

/* The model negates an input that declares no rank. */
static void any_rank(char **argv) {
  tw_instance *instance = open_instance(argv[0]);
  float x[] = {1, 2};
  int64_t shape[] = {1, 1, 1, 1, 1, 2};
  DLTensor input = matrix(x, shape), output = {0};
  for (input.ndim = 1; input.ndim <= 5; input.ndim++) {
    input.shape = shape + 6 - input.ndim;
    OK(tw_run(instance, &input, 1, &output, 1));
    CHECK(output.ndim == input.ndim && output.shape[input.ndim - 1] == 2);
    CHECK(((float *)output.data)[1] == -2);
  }
  input.shape = shape;
  FAILS(tw_run(instance, &input, 1, &output, 1), TW_ERROR_ARGUMENT, "dimensions, not 6");
  tw_destroy(instance);
}

/* A dense layer whose bias counts from 0 to 4. */
static void released(char **argv) {
  tw_instance *instance = open_instance(argv[0]);
  DLTensor input = matrix((float[6]){0}, (int64_t[]){1, 6}), output = {0};
  OK(tw_run(instance, &input, 1, &output, 1));
  CHECK(output.shape[1] == 5 && ((float *)output.data)[4] == 4);
  tw_destroy(instance);
}

static void *run_repeatedly(void *model) {
  tw_instance *instance;
  OK(tw_create(model, NULL, &instance));
  for (int i = 0; i < 20; i++) CHECK(run_large(instance, (float)i, tw_run) == (float)(i + 20));
  tw_destroy(instance);
  return NULL;
}

static void concurrent(char **argv) {
  tw_model *model;
  pthread_t threads[3];
  OK(tw_model_open(argv[0], &model));
  for (int i = 0; i < 3; i++) pthread_create(&threads[i], NULL, run_repeatedly, model);
  for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
  tw_model_close(model);
}

/* The pool's library must outlive its model, and never be taken for a later one. */
static void one_pool(char **argv) {
  int files = 0;
  setenv("TILEWRIGHT_NUM_THREADS", "5", 1);
  for (int round = 0; round < 6; round++) {
    tw_instance *instance = open_instance(argv[round % 2]);
    CHECK(tw_num_threads(instance) == 5);
    OK(tw_set_num_threads(instance, 3));
    CHECK(run_large(instance, 2, tw_run) == (round % 2 ? 40 : 22));
    tw_destroy(instance);
    CHECK(count_entries("/proc/self/task") == 3);
    if (round == 0) files = count_entries("/proc/self/fd");
    CHECK(count_entries("/proc/self/fd") == files);
  }
}

/* Whichever of a released library and a new one comes first, each runs on a pool of its kind. */
static void released_pool(char **argv) {
  for (int i = 0; i < 2; i++) {
    tw_instance *instance = open_instance(argv[i]);
    tw_tensor_info info;
    OK(tw_input_info(instance, 0, &info));
    OK(tw_set_num_threads(instance, 3 + i));
    int64_t shape[] = {1 << 18, info.shape[1]};
    DLTensor input = matrix(calloc(shape[0] * shape[1], sizeof(float)), shape), output = {0};
    OK(tw_run(instance, &input, 1, &output, 1));
    float last = ((float *)output.data)[shape[0] * output.shape[1] - 1];
    CHECK(last == (shape[1] == 6 ? 4 : 20)); /* The last bias of each model. */
    CHECK(count_entries("/proc/self/task") == 3 + 3 * i);
    free(input.data);
    tw_destroy(instance);
  }
}

#define FROM(library, function) ((__typeof__(function) *)dlsym(library, #function))

static void shared_pool(char **argv) {
  const tw_pool *pool;
  for (int i = 0; i < 2; i++) {
    void *library = dlopen(argv[i], RTLD_NOW);
    tw_model *model;
    tw_instance *instance;
    OK(i == 0 ? FROM(library, tw_get_pool)(&pool) : FROM(library, tw_use_pool)(pool));
    OK(FROM(library, tw_model_linked)(&model));
    OK(FROM(library, tw_create)(model, NULL, &instance));
    OK(FROM(library, tw_set_num_threads)(instance, 3));
    CHECK(run_large(instance, 2, FROM(library, tw_run)) == (i ? 40 : 22));
    FROM(library, tw_destroy)(instance);
    FROM(library, tw_model_close)(model);
    dlclose(library);
    CHECK(count_entries("/proc/self/task") == 3);
  }
}

/* A released library and a new one accept each other's pool. */
static void given_pool(char **argv) {
  const tw_pool *pool;
  for (int i = 0; i < 2; i++) {
    void *library = dlopen(argv[i], RTLD_NOW);
    tw_model *model;
    tw_instance *instance;
    tw_tensor_info info;
    OK(i == 0 ? FROM(library, tw_get_pool)(&pool) : FROM(library, tw_use_pool)(pool));
    OK(FROM(library, tw_model_linked)(&model));
    OK(FROM(library, tw_create)(model, NULL, &instance));
    OK(FROM(library, tw_set_num_threads)(instance, 3));
    OK(FROM(library, tw_input_info)(instance, 0, &info));
    int64_t shape[] = {1 << 18, info.shape[1]};
    DLTensor input = matrix(calloc(shape[0] * shape[1], sizeof(float)), shape), output = {0};
    OK(FROM(library, tw_run)(instance, &input, 1, &output, 1));
    for (int64_t row = 1; row <= shape[0]; row++)
      CHECK(((float *)output.data)[row * output.shape[1] - 1] == (shape[1] == 6 ? 4 : 20));
    free(input.data);
    FROM(library, tw_destroy)(instance);
    FROM(library, tw_model_close)(model);
  }
}

static void open_fails(char **argv) {
  tw_model *model;
  int files = count_entries("/proc/self/fd");
  FAILS(tw_model_open(argv[0], &model), (tw_status)atoi(argv[1]), argv[2]);
  CHECK(!model && count_entries("/proc/self/fd") == files);
}

static void compile_fails(char **argv) {
  tw_model *model;
  FAILS(tw_compile("?", 1, "llvm", "cuda", 3, NULL, 0, &model), TW_ERROR_ARGUMENT, "host target");
  FAILS(tw_compile("?", 1, NULL, NULL, 3, NULL, 1, &model), TW_ERROR_ARGUMENT, "NULL");
  FAILS(tw_compile("?", 1, NULL, NULL, 3, NULL, 0, &model), TW_ERROR_COMPILE, argv[0]);
}

int main(int argc, char **argv) {
#define ENTRY(check) {#check, check}
  static const struct {
    const char *name;
    void (*run)(char **);
  } checks[] = {ENTRY(describes),       ENTRY(buffers),    ENTRY(refusals),
                ENTRY(sizes_from_data), ENTRY(concurrent), ENTRY(one_pool),
                ENTRY(shared_pool),     ENTRY(open_fails), ENTRY(compile_fails),
                ENTRY(released),        ENTRY(released_pool), ENTRY(varying_rank),
                ENTRY(any_rank),        ENTRY(given_pool)};
  for (size_t i = 0; argc > 1 && i < sizeof checks / sizeof *checks; i++) {
    if (strcmp(checks[i].name, argv[1]) != 0) continue;
    checks[i].run(argv + 2);
    return 0;
  }
  return 2;
}
