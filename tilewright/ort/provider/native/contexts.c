/* Compiled models. ONNX Runtime writes each part as an EPContext node, which holds the part's
 * library or names a file beside the model. */
#include "provider.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

static bool is_set(const struct provider *provider, const char *key) {
  const char *value = ort->GetKeyValue(provider->config, key);
  return value && strcmp(value, "1") == 0;
}

bool writes_context(const struct provider *provider) { return is_set(provider, "ep.context_enable"); }

/* The caller frees the data, which stays NULL if there is no such attribute. */
static OrtStatus *read_named(const OrtNode *node, const char *name, OrtOpAttrType type, char **data,
                             size_t *size) {
  const OrtOpAttr *attribute = NULL;
  ort->ReleaseStatus(ort->Node_GetAttributeByName(node, name, &attribute));
  return attribute ? read_attribute(attribute, type, data, size) : NULL;
}

OrtStatus *is_our_context(const OrtNode *node, bool *ours) {
  const char *op;
  FREED char *source = NULL;
  size_t size;
  TRY(ort->Node_GetOperatorType(node, &op));
  if (strcmp(op, "EPContext") == 0) TRY(read_named(node, "source", ORT_OP_ATTR_STRING, &source, &size));
  *ours = source && strcmp(source, PROVIDER_NAME) == 0;
  return NULL;
}

static const char *file_name(const char *path) {
  const char *slash = strrchr(path, '/');
  return slash ? slash + 1 : path;
}

static OrtStatus *open_embedded(struct provider *provider, const char *data, size_t size,
                                struct part **part) {
  FILE *file = memory_file();
  if (!file) return no_memory();
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", fileno(file));
  bool whole = fwrite(data, 1, size, file) == size && fflush(file) == 0;
  OrtStatus *status = whole ? open_part(provider, path, part) : no_memory();
  fclose(file);
  return status;
}

OrtStatus *open_context(struct provider *provider, const OrtGraph *graph, const OrtNode *node,
                        struct part **part) {
  const char *allowed = option(provider, "run_compiled_models"), *model;
  if (allowed && strcmp(allowed, "1") != 0 && strcmp(allowed, "True") != 0)
    return fail(ORT_INVALID_GRAPH, "the model holds machine code; if you trust it, name "
                PROVIDER_NAME " in `providers`, without the option run_compiled_models=0");
  FREED char *embedded = NULL;
  FREED char *data = NULL;
  FREED char *path = NULL;
  size_t size;
  TRY(read_named(node, "embed_mode", ORT_OP_ATTR_INT, &embedded, &size));
  TRY(read_named(node, "ep_cache_context", ORT_OP_ATTR_STRING, &data, &size));
  if (!data) return fail(ORT_INVALID_GRAPH, "a compiled node has no code; compile the model again");
  if (!embedded || *embedded) return open_embedded(provider, data, size, part);

  if (strchr(data, '/'))
    return fail(ORT_INVALID_GRAPH, "a compiled node's file, '%s', must be beside the model", data);
  TRY(ort->Graph_GetModelPath(graph, &model));
  if (!*model && !(model = ort->GetKeyValue(provider->config, "ep.context_file_path")))
    return fail(ORT_INVALID_GRAPH, "the model's code is in the file '%s'; load the model by its "
                "path, or give that path as ep.context_file_path", data);
  if (asprintf(&path, "%.*s%s", (int)(file_name(model) - model), model, data) < 0) return no_memory();
  return open_part(provider, path, part);
}

/* The file appears only once it is complete. */
static OrtStatus *copy_library(int from, size_t size, const char *path) {
  FREED char *staged = NULL;
  if (asprintf(&staged, "%s.%d.tmp", path, getpid()) < 0) return no_memory();
  int to = open(staged, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (to < 0) return fail(ORT_FAIL, "cannot write %s: %s", path, strerror(errno));
  off_t done = 0;
  while ((size_t)done < size && sendfile(to, from, &done, size - done) > 0) continue;
  if (close(to) == 0 && (size_t)done == size && rename(staged, path) == 0) return NULL;
  OrtStatus *status = fail(ORT_FAIL, "cannot write %s: %s", path, strerror(errno));
  unlink(staged);
  return status;
}

/* Writes the library beside `model`. Its name has its checksums, so that it never replaces the
 * code of another model, such as an earlier one of the same name. */
static OrtStatus *store_beside(const struct part *part, const char *model, size_t size,
                               OrtOpAttr **attribute) {
  const struct twi_library *library = &part->model->library;
  const char *dot = strrchr(file_name(model), '.');
  FREED char *path = NULL;
  if (asprintf(&path, "%.*s_tilewright_%08x%08x.so", (int)(dot ? dot - model : (long)strlen(model)),
               model, library->crc, library->tables->weights_crc) < 0)
    return no_memory();
  TRY(copy_library(part->file, size, path));
  const char *name = file_name(path);
  return ort->CreateOpAttr("ep_cache_context", name, strlen(name), ORT_OP_ATTR_STRING, attribute);
}

static OrtStatus *embed(const struct part *part, size_t size, OrtOpAttr **attribute) {
  if (size > INT_MAX)
    return fail(ORT_INVALID_ARGUMENT, "a model cannot hold over 2 GB; set ep.context_embed_mode to 0");
  void *data = mmap(NULL, size, PROT_READ, MAP_PRIVATE, part->file, 0);
  if (data == MAP_FAILED) return no_memory();
  OrtStatus *status = ort->CreateOpAttr("ep_cache_context", data, size, ORT_OP_ATTR_STRING, attribute);
  munmap(data, size);
  return status;
}

enum { NUM_ATTRIBUTES = 3 };

static OrtStatus *make_attributes(const struct part *part, const OrtGraph *graph,
                                  OrtOpAttr *attributes[NUM_ATTRIBUTES]) {
  /* Without a path of its own, the compiled model goes beside the original. */
  const char *model = ort->GetKeyValue(part->provider->config, "ep.context_file_path");
  if (!model || !*model) TRY(ort->Graph_GetModelPath(graph, &model));
  int64_t embedded = is_set(part->provider, "ep.context_embed_mode") || !*model;
  struct stat status;
  if (fstat(part->file, &status) != 0) return fail(ORT_FAIL, "a compiled part's file is gone");
  TRY(embedded ? embed(part, status.st_size, &attributes[0])
               : store_beside(part, model, status.st_size, &attributes[0]));
  TRY(ort->CreateOpAttr("embed_mode", &embedded, 1, ORT_OP_ATTR_INT, &attributes[1]));
  return ort->CreateOpAttr("source", PROVIDER_NAME, strlen(PROVIDER_NAME), ORT_OP_ATTR_STRING,
                           &attributes[2]);
}

/* ONNX Runtime copies a weight to the compiled model only if a node has it as an input, and so
 * loses those that only the bodies of an If or a Loop use. A part's node lists them to keep them. */
OrtStatus *keep_captured_weights(struct part *part, const OrtNode *left) {
  LIST(const OrtValueInfo *, captured, Node, ImplicitInputs, left);
  for (size_t i = 0; i < num_captured; i++) {
    bool constant;
    const char *name;
    TRY(ort->ValueInfo_IsConstantInitializer(captured[i], &constant));
    if (!constant) continue;
    TRY(ort->GetValueInfoName(captured[i], &name));
    char **kept = reallocarray(part->kept, part->num_kept + 1, sizeof *kept);
    if (!kept) return no_memory();
    part->kept = kept;
    if (!(kept[part->num_kept++] = strdup(name))) return no_memory();
  }
  return NULL;
}

/* The node has the inputs and outputs of the part's function, in the same order, and then the
 * weights that it keeps. */
OrtStatus *write_context(struct part *part, const OrtGraph *graph, const OrtNode *fused,
                         OrtNode **context) {
  const struct twi_function *function = part->function;
  const char *name;
  TRY(ort->Node_GetName(fused, &name));
  size_t num_inputs = function->num_inputs + part->num_kept;
  ARRAY(const char *, inputs, num_inputs);
  ARRAY(const char *, outputs, function->num_outputs);
  for (int32_t i = 0; i < function->num_inputs; i++) inputs[i] = function->inputs[i].name;
  for (size_t i = 0; i < part->num_kept; i++) inputs[function->num_inputs + i] = part->kept[i];
  for (int32_t i = 0; i < function->num_outputs; i++) outputs[i] = function->outputs[i].name;
  OrtOpAttr *attributes[NUM_ATTRIBUTES] = {0};
  OrtStatus *status = make_attributes(part, graph, attributes);
  if (!status)
    status = ort->GetModelEditorApi()->CreateNode(
        "EPContext", "com.microsoft", name, inputs, num_inputs, outputs, function->num_outputs,
        attributes, NUM_ATTRIBUTES, context);
  for (int i = 0; i < NUM_ATTRIBUTES; i++) ort->ReleaseOpAttr(attributes[i]); /* NULL if taken. */
  close(part->file);
  part->file = -1;
  return status;
}
