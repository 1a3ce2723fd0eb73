/* Writes one of ONNX Runtime's graphs as an ONNX model, for the compiler to read.
 *
 * Its nodes are in the order of Graph_GetNodes, and its `value_info` has the type of every value
 * that they use. A node that cannot be ours has the reason as its `doc_string`. So has a weight
 * that the session replaces, which is in `value_info` and not among the initializers. */
#include "provider.h"

#include <search.h>

/* The numbers of onnx.proto's fields, and the codes of its attributes' types. */
enum { MODEL_IR_VERSION = 1, MODEL_GRAPH = 7, MODEL_OPSET = 8, OPSET_DOMAIN = 1, OPSET_VERSION = 2 };
enum { GRAPH_NODE = 1, GRAPH_INITIALIZER = 5, GRAPH_INPUT = 11, GRAPH_OUTPUT = 12, GRAPH_VALUE = 13 };
enum { NODE_INPUT = 1, NODE_OUTPUT, NODE_NAME, NODE_OP, NODE_ATTRIBUTE, NODE_DOC, NODE_DOMAIN };
enum { ATTRIBUTE_NAME = 1, ATTRIBUTE_TYPE = 20 };
enum { TENSOR_DIM = 1, TENSOR_TYPE = 2, TENSOR_NAME = 8, TENSOR_DATA = 9 };
enum { TENSOR_EXTERNAL_DATA = 13, TENSOR_LOCATION = 14, ENTRY_KEY = 1, ENTRY_VALUE = 2 };
enum { VALUE_NAME = 1, VALUE_TYPE = 2, VALUE_DOC = 3, TYPE_TENSOR = 1 };
enum { TYPE_ELEMENT = 1, TYPE_SHAPE = 2, SHAPE_DIM = 1, DIM_SIZE = 1, DIM_NAME = 2 };
static const struct { int code, field; } ATTRIBUTES[] = {
    [ORT_OP_ATTR_FLOAT] = {1, 2},  [ORT_OP_ATTR_INT] = {2, 3},     [ORT_OP_ATTR_STRING] = {3, 4},
    [ORT_OP_ATTR_TENSOR] = {4, 5}, [ORT_OP_ATTR_GRAPH] = {5, 6},   [ORT_OP_ATTR_FLOATS] = {6, 7},
    [ORT_OP_ATTR_INTS] = {7, 8},   [ORT_OP_ATTR_STRINGS] = {8, 9},
};
/* The first version in which an initializer need not be an input. */
enum { IR_VERSION = 4 };

/* Protobuf's ways to write a field. */
enum { VARINT = 0, SIZED = 2, FOUR_BYTES = 5 };
/* A message's size is filled in afterwards, so it always takes this many bytes. */
enum { SIZE_BYTES = 5 };
/* Larger initializers go to the file of weights, since a protobuf cannot exceed 2 GB. */
enum { LARGEST_INLINE = 1024, WEIGHT_ALIGNMENT = 64 };

struct writer {
  const struct provider *provider;
  FILE *model, *weights;
  char *bytes; /* What `model` holds. */
  size_t size;
  void *seen; /* A tree of the values that have been written. */
};

static void varint(struct writer *w, uint64_t value) {
  for (; value >= 0x80; value >>= 7) putc_unlocked(value | 0x80, w->model);
  putc_unlocked(value, w->model);
}

static void integer(struct writer *w, int field, int64_t value) {
  varint(w, field << 3 | VARINT);
  varint(w, value);
}

static void bytes(struct writer *w, int field, const void *data, size_t size) {
  varint(w, field << 3 | SIZED);
  varint(w, size);
  if (size) fwrite(data, 1, size, w->model);
}

static void text(struct writer *w, int field, const char *value) {
  bytes(w, field, value, strlen(value));
}

/* Starts a message. The result is for `end`. */
static size_t begin(struct writer *w, int field) {
  varint(w, field << 3 | SIZED);
  fwrite("\x80\x80\x80\x80", 1, SIZE_BYTES, w->model);
  return ftell(w->model);
}

static void end(struct writer *w, size_t start) {
  if (fflush(w->model) != 0 || ferror(w->model)) return;
  for (size_t i = 0, size = w->size - start; i < SIZE_BYTES; i++, size >>= 7)
    w->bytes[start - SIZE_BYTES + i] |= size & 0x7F;
}

static void external_entry(struct writer *w, const char *key, const char *value) {
  size_t entry = begin(w, TENSOR_EXTERNAL_DATA);
  text(w, ENTRY_KEY, key);
  text(w, ENTRY_VALUE, value);
  end(w, entry);
}

static void external_data(struct writer *w, const void *data, size_t size) {
  while (ftell(w->weights) % WEIGHT_ALIGNMENT && putc(0, w->weights) != EOF) continue;
  char offset[24];
  snprintf(offset, sizeof offset, "%ld", ftell(w->weights));
  fwrite(data, 1, size, w->weights);
  integer(w, TENSOR_LOCATION, 1);
  external_entry(w, "location", "weights");
  external_entry(w, "offset", offset);
}

/* A tensor of strings gets no data, since the compiler refuses it anyway. */
static OrtStatus *write_tensor(struct writer *w, int field, const char *name, const OrtValue *value) {
  ONNXTensorElementDataType type;
  const int64_t *shape;
  size_t ndim, size;
  const void *data;
  TRY(ort->GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &ndim));
  size_t tensor = begin(w, field);
  text(w, TENSOR_NAME, name);
  integer(w, TENSOR_TYPE, type);
  for (size_t axis = 0; axis < ndim; axis++) integer(w, TENSOR_DIM, shape[axis]);
  if (type != ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING) {
    TRY(ort->GetTensorSizeInBytes(value, &size));
    TRY(ort->GetTensorData(value, &data));
    if (*name && size > LARGEST_INLINE)
      external_data(w, data, size);
    else
      bytes(w, TENSOR_DATA, data, size);
  }
  end(w, tensor);
  return NULL;
}

static OrtStatus *write_tensor_type(struct writer *w, const OrtTypeInfo *type) {
  const OrtTensorTypeAndShapeInfo *info;
  ONNXTensorElementDataType element;
  size_t ndim, tensor = begin(w, TYPE_TENSOR);
  TRY(ort->CastTypeInfoToTensorInfo(type, &info));
  TRY(ort->GetTensorElementType(info, &element));
  integer(w, TYPE_ELEMENT, element);
  if (ort->TensorTypeAndShape_HasShape(info)) {
    TRY(ort->GetDimensionsCount(info, &ndim));
    ARRAY(int64_t, sizes, ndim);
    ARRAY(const char *, names, ndim);
    TRY(ort->GetDimensions(info, sizes, ndim));
    TRY(ort->GetSymbolicDimensions(info, names, ndim));
    size_t shape = begin(w, TYPE_SHAPE);
    for (size_t axis = 0; axis < ndim; axis++) {
      size_t dim = begin(w, SHAPE_DIM);
      if (sizes[axis] >= 0)
        integer(w, DIM_SIZE, sizes[axis]);
      else if (names[axis] && *names[axis])
        text(w, DIM_NAME, names[axis]);
      end(w, dim);
    }
    end(w, shape);
  }
  end(w, tensor);
  return NULL;
}

/* A value that is not a tensor gets no type. */
static OrtStatus *write_value(struct writer *w, int field, const OrtValueInfo *value) {
  const char *name;
  const OrtTypeInfo *type = NULL;
  ONNXType kind = ONNX_TYPE_UNKNOWN;
  TRY(ort->GetValueInfoName(value, &name));
  ort->ReleaseStatus(ort->GetValueInfoTypeInfo(value, &type)); /* It may not know one. */
  if (type) TRY(ort->GetOnnxTypeFromTypeInfo(type, &kind));
  size_t start = begin(w, field);
  text(w, VALUE_NAME, name);
  if (kind == ONNX_TYPE_TENSOR) {
    size_t inner = begin(w, VALUE_TYPE);
    TRY(write_tensor_type(w, type));
    end(w, inner);
  }
  end(w, start);
  return NULL;
}

static OrtStatus *write_constant(struct writer *w, const OrtValueInfo *value) {
  const char *name;
  const OrtValue *data;
  bool replaced;
  TRY(ort->GetValueInfoName(value, &name));
  TRY(is_replaced(w->provider, name, &replaced));
  if (replaced) {
    size_t start = begin(w, GRAPH_VALUE);
    text(w, VALUE_NAME, name);
    text(w, VALUE_DOC, "the session replaces with add_initializer");
    end(w, start);
    return NULL;
  }
  TRY(ort->ValueInfo_GetInitializerValue(value, &data));
  return write_tensor(w, GRAPH_INITIALIZER, name, data);
}

static int by_address(const void *a, const void *b) { return (a > b) - (a < b); }

/* Writes those values that are new: a constant as an initializer, and any other as a type. Only
 * the outermost graph needs types, and has the constants that it takes from graphs around it. */
static OrtStatus *write_used(struct writer *w, const OrtValueInfo **values, size_t count,
                             bool outermost) {
  for (size_t i = 0; i < count; i++) {
    if (!values[i] || tfind(values[i], &w->seen, by_address)) continue;
    if (!tsearch(values[i], &w->seen, by_address)) return no_memory();
    bool constant, outer;
    TRY(ort->ValueInfo_IsConstantInitializer(values[i], &constant));
    TRY(ort->ValueInfo_IsFromOuterScope(values[i], &outer));
    if (constant && (outermost || !outer))
      TRY(write_constant(w, values[i]));
    else if (outermost)
      TRY(write_value(w, GRAPH_VALUE, values[i]));
  }
  return NULL;
}

/* An attribute's bytes, and then a zero. The caller frees them. */
OrtStatus *read_attribute(const OrtOpAttr *attribute, OrtOpAttrType type, char **data, size_t *size) {
  *size = 0;
  ort->ReleaseStatus(ort->ReadOpAttr(attribute, type, NULL, 0, size)); /* This gives the size. */
  if (!(*data = calloc(*size + 1, 1))) return no_memory();
  return *size ? ort->ReadOpAttr(attribute, type, *data, *size, size) : NULL;
}

static OrtStatus *write_plain_attribute(struct writer *w, const OrtOpAttr *attribute,
                                        OrtOpAttrType type) {
  FREED char *data = NULL;
  size_t size;
  int field = ATTRIBUTES[type].field;
  TRY(read_attribute(attribute, type, &data, &size));
  if (type == ORT_OP_ATTR_STRING) {
    bytes(w, field, data, size);
  } else if (type == ORT_OP_ATTR_STRINGS) {
    for (char *item = data; item < data + size; item += strlen(item) + 1) text(w, field, item);
  } else if (type == ORT_OP_ATTR_INT || type == ORT_OP_ATTR_INTS) {
    for (size_t i = 0; i < size / sizeof(int64_t); i++) integer(w, field, ((int64_t *)data)[i]);
  } else {
    for (size_t at = 0; at < size; at += sizeof(float)) {
      varint(w, field << 3 | FOUR_BYTES);
      fwrite(data + at, sizeof(float), 1, w->model);
    }
  }
  return NULL;
}

static size_t begin_attribute(struct writer *w, const char *name, OrtOpAttrType type) {
  size_t start = begin(w, NODE_ATTRIBUTE);
  text(w, ATTRIBUTE_NAME, name);
  integer(w, ATTRIBUTE_TYPE, ATTRIBUTES[type].code);
  return start;
}

static OrtStatus *write_attribute(struct writer *w, const OrtOpAttr *attribute) {
  const char *name;
  OrtOpAttrType type = ORT_OP_ATTR_UNDEFINED;
  TRY(ort->OpAttr_GetName(attribute, &name));
  ort->ReleaseStatus(ort->OpAttr_GetType(attribute, &type)); /* It fails for the rarer types. */
  if (type == ORT_OP_ATTR_GRAPH) return NULL;
  if (type == ORT_OP_ATTR_UNDEFINED || type > ORT_OP_ATTR_TENSOR) {
    text(w, NODE_DOC, "ONNX Runtime cannot pass on one of its attributes");
    return NULL;
  }
  size_t start = begin_attribute(w, name, type);
  if (type == ORT_OP_ATTR_TENSOR) {
    OrtValue *value;
    TRY(ort->OpAttr_GetTensorAttributeAsOrtValue(attribute, &value));
    OrtStatus *status = write_tensor(w, ATTRIBUTES[type].field, "", value);
    ort->ReleaseValue(value);
    TRY(status);
  } else {
    TRY(write_plain_attribute(w, attribute, type));
  }
  end(w, start);
  return NULL;
}

static OrtStatus *write_graph(struct writer *w, int field, const OrtGraph *graph, bool outermost);

static OrtStatus *write_subgraphs(struct writer *w, const OrtNode *node) {
  size_t count;
  TRY(ort->Node_GetNumSubgraphs(node, &count));
  if (count == 0) return NULL;
  ARRAY(const OrtGraph *, graphs, count);
  ARRAY(const char *, names, count);
  TRY(ort->Node_GetSubgraphs(node, graphs, count, names));
  for (size_t i = 0; i < count; i++) {
    size_t start = begin_attribute(w, names[i], ORT_OP_ATTR_GRAPH);
    TRY(write_graph(w, ATTRIBUTES[ORT_OP_ATTR_GRAPH].field, graphs[i], false));
    end(w, start);
  }
  return NULL;
}

/* An input or an output that is left out has an empty name. */
static OrtStatus *write_names(struct writer *w, int field, const OrtValueInfo **values, size_t count) {
  for (size_t i = 0; i < count; i++) {
    const char *name = "";
    if (values[i]) TRY(ort->GetValueInfoName(values[i], &name));
    text(w, field, name);
  }
  return NULL;
}

static OrtStatus *write_node(struct writer *w, const OrtNode *node, bool outermost) {
  LIST(const OrtValueInfo *, inputs, Node, Inputs, node);
  LIST(const OrtValueInfo *, captured, Node, ImplicitInputs, node);
  LIST(const OrtValueInfo *, outputs, Node, Outputs, node);
  LIST(const OrtOpAttr *, attributes, Node, Attributes, node);
  TRY(write_used(w, inputs, num_inputs, outermost));
  TRY(write_used(w, captured, num_captured, outermost));
  TRY(write_used(w, outputs, num_outputs, outermost));
  const char *name, *op, *domain, *owner;
  TRY(ort->Node_GetName(node, &name));
  TRY(ort->Node_GetOperatorType(node, &op));
  TRY(ort->Node_GetDomain(node, &domain));
  TRY(ort->Node_GetEpName(node, &owner));
  size_t start = begin(w, GRAPH_NODE);
  text(w, NODE_NAME, name);
  text(w, NODE_OP, op);
  text(w, NODE_DOMAIN, domain);
  TRY(write_names(w, NODE_INPUT, inputs, num_inputs));
  TRY(write_names(w, NODE_OUTPUT, outputs, num_outputs));
  for (size_t i = 0; i < num_attributes; i++) TRY(write_attribute(w, attributes[i]));
  TRY(write_subgraphs(w, node));
  if (owner && *owner) text(w, NODE_DOC, "a provider has taken it already");
  end(w, start);
  return NULL;
}

static OrtStatus *write_graph(struct writer *w, int field, const OrtGraph *graph, bool outermost) {
  LIST(const OrtValueInfo *, inputs, Graph, Inputs, graph);
  LIST(const OrtValueInfo *, outputs, Graph, Outputs, graph);
  LIST(const OrtNode *, nodes, Graph, Nodes, graph);
  size_t start = begin(w, field);
  for (size_t i = 0; i < num_inputs; i++) {
    bool constant;
    TRY(ort->ValueInfo_IsConstantInitializer(inputs[i], &constant));
    if (!constant) TRY(write_value(w, GRAPH_INPUT, inputs[i]));
  }
  for (size_t i = 0; i < num_nodes; i++) TRY(write_node(w, nodes[i], outermost));
  TRY(write_used(w, outputs, num_outputs, outermost));
  for (size_t i = 0; i < num_outputs; i++) TRY(write_value(w, GRAPH_OUTPUT, outputs[i]));
  end(w, start);
  return NULL;
}

static OrtStatus *write_opsets(struct writer *w, const OrtGraph *graph) {
  size_t count;
  TRY(ort->Graph_GetNumOperatorSets(graph, &count));
  ARRAY(const char *, domains, count);
  ARRAY(int64_t, versions, count);
  TRY(ort->Graph_GetOperatorSets(graph, domains, versions, count));
  for (size_t i = 0; i < count; i++) {
    size_t opset = begin(w, MODEL_OPSET);
    text(w, OPSET_DOMAIN, domains[i]);
    integer(w, OPSET_VERSION, versions[i]);
    end(w, opset);
  }
  return NULL;
}

static void keep(void *value) {}

OrtStatus *write_model(const struct provider *provider, const OrtGraph *graph, FILE *model,
                       FILE *weights) {
  struct writer w = {.provider = provider, .weights = weights};
  if (!(w.model = open_memstream(&w.bytes, &w.size))) return no_memory();
  integer(&w, MODEL_IR_VERSION, IR_VERSION);
  OrtStatus *status = write_opsets(&w, graph);
  if (!status) status = write_graph(&w, MODEL_GRAPH, graph, true);
  bool whole = !ferror(w.model);
  whole &= fclose(w.model) == 0 && fwrite(w.bytes, 1, w.size, model) == w.size;
  whole &= fflush(model) == 0 && fflush(weights) == 0 && !ferror(weights);
  tdestroy(w.seen, keep);
  free(w.bytes);
  return status || whole ? status : no_memory();
}
