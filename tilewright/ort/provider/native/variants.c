/* Compiles a part again for inputs that do not fit its code. The result is a *variant*.
 *
 * Some parts rely on more than ONNX Runtime checks, such as the rank that a model declares for an
 * inner value. Their nodes cannot be given back, and ONNX Runtime has freed their weights. So the
 * worker stores their graph in a file, the *original*, which takes no memory until it is read. */
#include "provider.h"

#include <inttypes.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>

struct variant {
  struct variant *next;
  char *shapes;       /* Of its inputs, as write_shapes writes them. */
  struct part *code;  /* NULL if the compiler refused those shapes. */
  OrtStatus *refusal; /* It is kept, so that a bad input does not start the compiler at each run. */
};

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

void close_variants(struct part *part) {
  for (struct variant *variant; (variant = part->variants);) {
    part->variants = variant->next;
    if (variant->code) close_part(variant->code);
    ort->ReleaseStatus(variant->refusal);
    free(variant->shapes);
    free(variant);
  }
  if (part->original) munmap(part->original, part->original_size);
}

/* Whether the part has this size fixed, and so has each variant in which the input has this rank.
 * Since an axis that was opened stays open, n axes lead to n variants at most, and not to 2^n. */
static bool stays_fixed(const struct part *part, int32_t input, const int64_t *shape, size_t ndim,
                        size_t axis) {
  const tw_tensor_info *info = &part->function->inputs[input];
  if ((size_t)info->ndim != ndim || info->shape[axis] != shape[axis]) return false;
  for (const struct variant *variant = part->variants; variant; variant = variant->next) {
    if (!variant->code) continue;
    info = &variant->code->function->inputs[input];
    if ((size_t)info->ndim == ndim && info->shape[axis] != shape[axis]) return false;
  }
  return true;
}

/* Shapes that fit the run's inputs, as Python writes them. Each size that does not stay fixed is
 * None. The caller frees `shapes`. */
static OrtStatus *write_shapes(const struct part *part, OrtKernelContext *kernel, char **shapes) {
  size_t size;
  CLOSED_FILE FILE *text = open_memstream(shapes, &size);
  if (!text) return no_memory();
  for (int32_t i = 0; i < part->function->num_inputs; i++) {
    const char *name = part->function->inputs[i].name;
    const OrtValue *value;
    ONNXTensorElementDataType type;
    const int64_t *shape;
    size_t ndim;
    TRY(ort->KernelContext_GetInput(kernel, part->input_at[i], &value));
    if (!value) return fail(ORT_INVALID_ARGUMENT, "the input '%s' is missing", name);
    TRY(ort->GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &ndim));
    fputs("(", text);
    for (size_t axis = 0; axis < ndim; axis++) {
      if (stays_fixed(part, i, shape, ndim, axis))
        fprintf(text, "%" PRId64 ",", shape[axis]);
      else
        fputs("None,", text);
    }
    fputs("),", text);
  }
  return fflush(text) != 0 || ferror(text) ? no_memory() : NULL;
}

static struct variant *known_variant(const struct part *part, const char *shapes) {
  struct variant *variant = part->variants;
  while (variant && strcmp(variant->shapes, shapes) != 0) variant = variant->next;
  return variant;
}

/* Adds a variant to the part, unless the compiler gave no answer. A later run then tries again. */
static OrtStatus *add_variant(struct part *part, const char *shapes,
                              const volatile bool *terminate) {
  struct provider *provider = part->provider;
  CLOSED_FILE FILE *wanted = memory_file(), *original = memory_file();
  FREED struct variant *variant = malloc(sizeof *variant);
  FREED char *own_shapes = strdup(shapes);
  bool written = wanted && original && variant && own_shapes &&
                 fprintf(wanted, "%s:%s", part->nodes, shapes) > 0 && fflush(wanted) == 0 &&
                 fwrite(part->original, part->original_size, 1, original) && fflush(original) == 0;
  madvise(part->original, part->original_size, MADV_DONTNEED);
  if (!written) return no_memory();
  struct request request = {"", "variant", wanted, original, terminate};
  OrtStatus *failure = ask_worker(provider, &request, NULL, 0), *refusal = provider->refusal;
  provider->refusal = NULL;
  if (failure && !refusal) return failure;
  ort->ReleaseStatus(failure);

  struct part *code = refusal ? NULL : provider->claims;
  if (code) {
    provider->claims = code->next;
    size_t count = part->function->num_inputs + part->function->num_outputs;
    memcpy(code->input_at, part->input_at, count * sizeof *part->input_at);
  }
  *variant = (struct variant){part->variants, own_shapes, code, refusal};
  part->variants = variant;
  variant = NULL;
  own_shapes = NULL;
  return NULL;
}

/* From Python, ONNX Runtime answers this status by running the session without the provider. */
static OrtStatus *cannot_compile(const OrtStatus *cause) {
  return fail(ORT_EP_FAIL, "cannot compile a part for these inputs (%s)",
              ort->GetErrorMessage(cause));
}

/* A session compiles one variant at a time. `why` goes into a warning. */
static OrtStatus *compile_in_turn(struct part *part, const OrtKernelContext *kernel,
                                  const char *shapes, const char *why) {
  const volatile bool *terminate = terminate_flag(part->provider, kernel);
  while (pthread_mutex_trylock(&part->provider->compiling) != 0) {
    if (*terminate) return terminated();
    poll(NULL, 0, TERMINATE_CHECK_MS);
  }
  OrtStatus *failure = NULL;
  if (!known_variant(part, shapes)) { /* Another run may have compiled it meanwhile. */
    warn(part->provider, "compiling a part again, since these inputs do not fit it (%s)", why);
    failure = add_variant(part, shapes, terminate);
  }
  pthread_mutex_unlock(&part->provider->compiling);
  if (!failure) return NULL;
  OrtStatus *status = *terminate ? terminated() : cannot_compile(failure);
  ort->ReleaseStatus(failure);
  return status;
}

/* The code for this run's inputs, which is compiled if they are of a new kind. */
OrtStatus *find_variant(struct part *part, OrtKernelContext *kernel, const char *why,
                        struct part **code) {
  FREED char *shapes = NULL;
  TRY(write_shapes(part, kernel, &shapes));
  if (!known_variant(part, shapes)) TRY(compile_in_turn(part, kernel, shapes, why));
  const struct variant *variant = known_variant(part, shapes);
  *code = variant->code;
  return variant->refusal ? cannot_compile(variant->refusal) : NULL;
}
