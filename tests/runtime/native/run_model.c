/* run_model INPUT OUTPUT SIZE...: the linked model, on one float32 input from a raw file. */
#include <stdio.h>
#include <stdlib.h>

#include "tilewright.h"

static float data[1 << 16];

int main(int argc, char **argv) {
  int64_t shape[8];
  for (int i = 3; i < argc; i++) shape[i - 3] = atoi(argv[i]);
  FILE *file = fopen(argv[1], "rb");
  if (fread(data, 1, sizeof data, file) == sizeof data) return 2;
  fclose(file);

  tw_model *model;
  tw_instance *instance;
  DLTensor input = {data, {kDLCPU, 0}, argc - 3, {kDLFloat, 32, 1}, shape, NULL, 0}, output = {0};
  if (tw_model_linked(&model) || tw_create(model, NULL, &instance) ||
      tw_set_num_threads(instance, 3) || tw_run(instance, &input, 1, &output, 1)) {
    fputs(tw_last_error(), stderr);
    return 1;
  }
  fputs(tw_model_target(model), stdout);
  size_t count = 1;
  for (int axis = 0; axis < output.ndim; axis++) count *= (size_t)output.shape[axis];
  file = fopen(argv[2], "wb");
  fwrite(output.data, sizeof(float), count, file);
  fclose(file);
  tw_destroy(instance);
  tw_model_close(model);
  return 0;
}
