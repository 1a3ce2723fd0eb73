/* The two questions that ONNX Runtime asks of each graph: which nodes we take, and how to run them.
 *
 * A node that is taken cannot be given back. So the compiling is done at the first question,
 * GetCapability, and the second, Compile, only hands over the results. */
#include "provider.h"

OrtStatus *claim(OrtEpGraphSupportInfo *support, const OrtNode *const *nodes, size_t count) {
  OrtNodeFusionOptions options;
  options.ort_version_supported = ORT_API_VERSION;
  options.drop_constant_initializers = true; /* The library has its own weights. */
  return ort->GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(support, nodes, count, &options);
}

void drop_claims(struct provider *provider) {
  for (struct part *part; (part = provider->claims);) {
    provider->claims = part->next;
    close_part(part);
  }
}

static int by_name(const void *name, const void *item) {
  return strcmp(name, *(const char *const *)item);
}

/* Whether the compiler knows the node's operator, and no provider has taken the node yet. */
static OrtStatus *is_candidate(const OrtNode *node, bool *candidate) {
  const char *op, *domain, *owner;
  TRY(ort->Node_GetOperatorType(node, &op));
  TRY(ort->Node_GetDomain(node, &domain));
  TRY(ort->Node_GetEpName(node, &owner));
  char name[256];
  snprintf(name, sizeof name, "%s%s%s", domain, *domain ? "." : "", op);
  *candidate = !(owner && *owner) && bsearch(name, operators, num_operators, sizeof(char *), by_name);
  return NULL;
}

/* Whether the node is a candidate, and so is every node in its bodies, at any depth. */
static OrtStatus *is_candidate_throughout(const OrtNode *node, bool *whole) {
  size_t count;
  TRY(is_candidate(node, whole));
  TRY(ort->Node_GetNumSubgraphs(node, &count));
  if (count == 0) return NULL;
  ARRAY(const OrtGraph *, bodies, count);
  TRY(ort->Node_GetSubgraphs(node, bodies, count, NULL));
  for (size_t body = 0; body < count; body++) {
    LIST(const OrtNode *, nodes, Graph, Nodes, bodies[body]);
    for (size_t i = 0; *whole && i < num_nodes; i++) TRY(is_candidate_throughout(nodes[i], whole));
  }
  return NULL;
}

/* Whether to ask the compiler. ONNX Runtime shows the bodies of an If or a Loop before the graph
 * that has it. A body is passed over if we may later take the whole node, which is faster. It is
 * also passed over for a compiled model, where only the outermost graph can have parts. */
static OrtStatus *is_worth_asking(const struct provider *provider, const OrtGraph *graph,
                                  const OrtNode **nodes, size_t count, bool *worth) {
  const OrtNode *parent;
  bool any = option(provider, "report"), passed_over = false;
  TRY(ort->Graph_GetParentNode(graph, &parent));
  if (parent && !(passed_over = writes_context(provider)))
    TRY(is_candidate_throughout(parent, &passed_over));
  for (size_t i = 0; !any && i < count; i++) TRY(is_candidate(nodes[i], &any));
  *worth = any && !passed_over;
  return NULL;
}

/* Claims any one node, so that Compile is called and can return the provider's refusal. */
static OrtStatus *claim_to_refuse(OrtEpGraphSupportInfo *support, const OrtNode **nodes,
                                  size_t count) {
  for (size_t i = 0; i < count; i++) {
    bool candidate;
    TRY(is_candidate(nodes[i], &candidate));
    if (candidate) return claim(support, &nodes[i], 1);
  }
  return NULL;
}

OrtStatus *get_capability(OrtEp *table, const OrtGraph *graph, OrtEpGraphSupportInfo *support) {
  struct provider *provider = (struct provider *)table;
  drop_claims(provider);
  LIST(const OrtNode *, nodes, Graph, Nodes, graph);
  bool compiled_already = false, worth;
  for (size_t i = 0; i < num_nodes; i++) {
    bool ours;
    TRY(is_our_context(nodes[i], &ours));
    if (ours) TRY(claim(support, &nodes[i], 1));
    compiled_already |= ours;
  }
  TRY(is_worth_asking(provider, graph, nodes, num_nodes, &worth));
  if (compiled_already || !worth) return NULL;
  OrtStatus *status = claim_with_worker(provider, graph, support);
  if (status) {
    warn(provider, "%s; ONNX Runtime runs the model by itself", ort->GetErrorMessage(status));
    ort->ReleaseStatus(status);
  }
  return provider->refusal ? claim_to_refuse(support, nodes, num_nodes) : NULL;
}

static OrtStatus *find(const OrtValueInfo **values, size_t count, const char *name, size_t *at) {
  for (*at = 0; *at < count; ++*at) {
    const char *other;
    TRY(ort->GetValueInfoName(values[*at], &other));
    if (strcmp(name, other) == 0) break;
  }
  return NULL;
}

/* Finds where a fused node has each of a function's tensors. They go by their own names, unless
 * `named` has others. */
static OrtStatus *locate(const tw_tensor_info *tensors, size_t count, const OrtValueInfo **named,
                         const OrtValueInfo **fused, size_t num_fused, size_t *at) {
  for (size_t i = 0; i < count; i++) {
    const char *name = tensors[i].name;
    if (named && named[i]) TRY(ort->GetValueInfoName(named[i], &name));
    TRY(find(fused, num_fused, name, &at[i]));
    if (at[i] == num_fused) return fail(ORT_INVALID_GRAPH, "nothing uses or makes '%s'", name);
  }
  return NULL;
}

static OrtStatus *take_claim(struct provider *provider, const OrtValueInfo **outputs, size_t count,
                             struct part **part) {
  for (struct part **link = &provider->claims; *link; link = &(*link)->next) {
    size_t at;
    TRY(find(outputs, count, (*link)->function->outputs[0].name, &at));
    if (at == count) continue;
    *part = *link;
    *link = (*part)->next;
    return NULL;
  }
  return fail(ORT_FAIL, "ONNX Runtime has changed the nodes that were compiled");
}

/* `graph` has the nodes that `fused` replaces. */
static OrtStatus *connect_part(struct provider *provider, const OrtGraph *graph,
                               const OrtNode *fused, struct part **part) {
  LIST(const OrtNode *, nodes, Graph, Nodes, graph);
  LIST(const OrtValueInfo *, inputs, Node, Inputs, fused);
  LIST(const OrtValueInfo *, outputs, Node, Outputs, fused);
  LIST(const OrtValueInfo *, stored_inputs, Node, Inputs, nodes[0]);
  LIST(const OrtValueInfo *, stored_outputs, Node, Outputs, nodes[0]);
  bool stored;
  TRY(is_our_context(nodes[0], &stored));
  TRY(stored ? open_context(provider, graph, nodes[0], part)
             : take_claim(provider, outputs, num_outputs, part));
  const struct twi_function *function = (*part)->function;
  size_t ins = function->num_inputs, outs = function->num_outputs;
  if (outs != num_outputs || (stored && (ins > num_stored_inputs || outs != num_stored_outputs)))
    return fail(ORT_INVALID_GRAPH, "a compiled node has other inputs or outputs than its code");
  TRY(locate(function->inputs, ins, stored ? stored_inputs : NULL, inputs, num_inputs,
             (*part)->input_at));
  return locate(function->outputs, outs, stored ? stored_outputs : NULL, outputs, num_outputs,
                (*part)->output_at);
}

OrtStatus *compile(OrtEp *table, const OrtGraph **graphs, const OrtNode **fused, size_t count,
                   OrtNodeComputeInfo **parts, OrtNode **context_nodes) {
  struct provider *provider = (struct provider *)table;
  OrtStatus *refusal = provider->refusal;
  provider->refusal = NULL;
  TRY(refusal);
  for (size_t i = 0; i < count; i++) {
    struct part *part = NULL;
    OrtStatus *status = connect_part(provider, graphs[i], fused[i], &part);
    parts[i] = (OrtNodeComputeInfo *)part; /* ONNX Runtime releases it, even after an error. */
    TRY(status);
    if (writes_context(provider)) TRY(write_context(part, graphs[i], fused[i], &context_nodes[i]));
  }
  return NULL;
}
