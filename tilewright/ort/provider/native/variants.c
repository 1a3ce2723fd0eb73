/* Compiles a part again for inputs that do not fit its code. The result is a *variant*.
 *
 * Some parts rely on more than ONNX Runtime checks, such as the rank that a model declares for an
 * inner value. Their nodes cannot be given back, and ONNX Runtime has freed their weights. So the
 * worker stores their graph in a file, the *original*, which takes no memory until it is read. */
#include "provider.h"

#include <inttypes.h>
#include <sys/mman.h>
#include <sys/stat.h>

/* A mapping outlives the file's name, and does not use up a descriptor. */
void map_original(struct part *part, const char *path) {
  CLOSED_FILE FILE *file = fopen(path, "re");
  struct stat status;
  void *data = MAP_FAILED;
  if (file && fstat(fileno(file), &status) == 0)
    data = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, fileno(file), 0);
  if (data == MAP_FAILED) return; /* The part is still right for the inputs that fit it. */
  part->original = data;
  part->original_size = status.st_size;
}

/* Shapes that fit the run's inputs, as Python writes them. A size stays fixed if the part has it
 * fixed at that value. Every other is None, so the variant holds no two dimensions equal. */
static OrtStatus *write_shapes(const struct part *part, OrtKernelContext *kernel, FILE *text) {
  for (int32_t i = 0; i < part->function->num_inputs; i++) {
    const tw_tensor_info *info = &part->function->inputs[i];
    const OrtValue *value;
    ONNXTensorElementDataType type;
    const int64_t *shape;
    size_t ndim;
    TRY(ort->KernelContext_GetInput(kernel, part->input_at[i], &value));
    if (!value) return fail(ORT_INVALID_ARGUMENT, "the input '%s' is missing", info->name);
    TRY(ort->GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &ndim));
    fputs("(", text);
    for (size_t axis = 0; axis < ndim; axis++) {
      if (ndim == (size_t)info->ndim && shape[axis] == info->shape[axis])
        fprintf(text, "%" PRId64 ",", shape[axis]);
      else
        fputs("None,", text);
    }
    fputs("),", text);
  }
  return NULL;
}

static struct part *known_variant(const struct part *part, const char *shapes) {
  struct part *variant = part->variant;
  while (variant && strcmp(variant->description, shapes) != 0) variant = variant->variant;
  return variant;
}

static OrtStatus *compile_variant(struct part *part, const char *shapes) {
  struct provider *provider = part->provider;
  CLOSED_FILE FILE *wanted = memory_file(), *original = memory_file();
  FREED char *description = strdup(shapes);
  bool written = wanted && original && description &&
                 fprintf(wanted, "%s:%s", part->description, shapes) > 0 && fflush(wanted) == 0 &&
                 fwrite(part->original, part->original_size, 1, original) && fflush(original) == 0;
  madvise(part->original, part->original_size, MADV_DONTNEED);
  if (!written) return no_memory();
  TRY(ask_worker(provider, &(struct request){"", "variant", wanted, original}, NULL, 0));
  OrtStatus *refusal = provider->refusal;
  provider->refusal = NULL;
  TRY(refusal);

  struct part *variant = provider->claims;
  provider->claims = variant->next;
  free(variant->description);
  variant->description = description;
  description = NULL;
  size_t count = part->function->num_inputs + part->function->num_outputs;
  memcpy(variant->input_at, part->input_at, count * sizeof *part->input_at);
  variant->variant = part->variant;
  part->variant = variant;
  return NULL;
}

/* The variant for this run's inputs, which is compiled if it is new. `why` goes into a warning. */
OrtStatus *find_variant(struct part *part, OrtKernelContext *kernel, const char *why,
                        struct part **variant) {
  FREED char *shapes = NULL;
  size_t size;
  CLOSED_FILE FILE *text = open_memstream(&shapes, &size);
  if (!text) return no_memory();
  TRY(write_shapes(part, kernel, text));
  if (fflush(text) != 0 || ferror(text)) return no_memory();
  if ((*variant = known_variant(part, shapes))) return NULL;

  OrtStatus *failure = NULL;
  pthread_mutex_lock(&part->provider->compiling);
  if (!known_variant(part, shapes)) { /* Another run may have compiled it meanwhile. */
    warn(part->provider, "compiling a part again, since these inputs do not fit it (%s)", why);
    failure = compile_variant(part, shapes);
  }
  pthread_mutex_unlock(&part->provider->compiling);
  if ((*variant = known_variant(part, shapes))) return NULL;
  /* From Python, ONNX Runtime answers this status by running the session without the provider. */
  OrtStatus *status = fail(ORT_EP_FAIL, "cannot compile a part for these inputs (%s)",
                           ort->GetErrorMessage(failure));
  ort->ReleaseStatus(failure);
  return status;
}
