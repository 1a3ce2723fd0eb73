/* What the files of the execution provider share. docs/onnx-runtime.md says how they work together. */
#ifndef TILEWRIGHT_PROVIDER_H
#define TILEWRIGHT_PROVIDER_H

#include "internal.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ort_api.h"

#define PROVIDER_NAME "TilewrightExecutionProvider"

/* Returns from the calling function if the call gives a status, which means that it failed. */
#define TRY(call)                  \
  do {                             \
    OrtStatus *failure = (call);   \
    if (failure) return failure;   \
  } while (0)

static inline void free_variable(void *variable) { free(*(void **)variable); }
#define FREED __attribute__((cleanup(free_variable)))

static inline void close_file(FILE **file) {
  if (*file) fclose(*file);
}
#define CLOSED_FILE __attribute__((cleanup(close_file)))

/* Declares an array of zeros that lasts until the end of the block. */
#define ARRAY(type, name, count)                         \
  FREED type *name = calloc((count) + 1, sizeof(type));  \
  if (!name) return no_memory()

/* LIST(const OrtNode *, nodes, Graph, Nodes, graph) declares `nodes` and `num_nodes`. */
#define LIST(type, name, Owner, Items, owner)          \
  size_t num_##name;                                   \
  TRY(ort->Owner##_GetNum##Items(owner, &num_##name)); \
  ARRAY(type, name, num_##name);                       \
  TRY(ort->Owner##_Get##Items(owner, name, num_##name))

/* Some nodes of a graph, compiled to one function. */
struct part {
  OrtNodeComputeInfo table;
  struct provider *provider;
  struct part *next; /* Among the provider's claims. */
  tw_model *model;
  int file; /* The model's library, kept open if a compiled model is to be written, or else -1. */
  char **kept; /* Names of weights for its compiled node to hold on to. See keep_captured_weights. */
  size_t num_kept;
  const struct twi_function *function;
  size_t *input_at, *output_at; /* The positions of its inputs and outputs in the fused node. */
  atomic_bool was_parallel;     /* Whether any run has had a parallel kernel. */
  atomic_bool runs_alone;       /* Whether it has run, and never needed other threads. */

  /* A part that a run's inputs may not fit has these. See variants.c. */
  char *nodes;    /* Their positions, as worker.py writes them. */
  void *original; /* A mapping of the file that has its graph. */
  size_t original_size;
  struct variant *_Atomic variants; /* A list, which only grows. */

  pthread_mutex_t lock;
  struct instance *idle; /* A list of those that no run is using. */
};

/* One session's provider. */
struct provider {
  OrtEp table;
  const OrtLogger *logger;
  OrtSessionOptions *options; /* A copy of the session's. */
  OrtKeyValuePairs *config;
  struct part *claims; /* What GetCapability has compiled, and Compile has not yet taken. */
  OrtStatus *refusal;  /* An error for Compile to return, since GetCapability's are only logged. */

  pthread_mutex_t compiling; /* Guards those two once the session runs. */

  int most_threads;
  atomic_int largest_team; /* The most threads that have come to one run, or 0 before the first. */

  pthread_mutex_t lock;
  struct active_run *runs;
};

#pragma GCC visibility push(hidden)

/* settings.c, which library.py writes */
extern const char tilewright_version[];
extern const char *const *const worker_command; /* Ends with NULL. */
extern const char *const *const operators;      /* Sorted, and with domains: "com.microsoft.Gelu". */
extern const size_t num_operators;

/* factory.c */
extern const OrtApi *ort;
__attribute__((format(printf, 2, 3))) OrtStatus *fail(OrtErrorCode code, const char *format, ...);
OrtStatus *no_memory(void);
void say(const struct provider *provider, OrtLoggingLevel level, const char *message);
__attribute__((format(printf, 2, 3))) void warn(const struct provider *provider, const char *format, ...);
const char *option_name(const char *key);
const char *option(const struct provider *provider, const char *name);
OrtStatus *is_replaced(const struct provider *provider, const char *weight, bool *replaced);

/* claims.c */
OrtStatus *get_capability(OrtEp *table, const OrtGraph *graph, OrtEpGraphSupportInfo *support);
OrtStatus *compile(OrtEp *table, const OrtGraph **graphs, const OrtNode **fused, size_t count,
                   OrtNodeComputeInfo **parts, OrtNode **context_nodes);
OrtStatus *claim(OrtEpGraphSupportInfo *support, const OrtNode *const *nodes, size_t count);
void drop_claims(struct provider *provider);

/* graph.c */
OrtStatus *write_model(const struct provider *provider, const OrtGraph *graph, FILE *model,
                       FILE *weights);
OrtStatus *read_attribute(const OrtOpAttr *attribute, OrtOpAttrType type, char **data, size_t *size);

/* worker.c */
struct request {
  const char *path, *kind; /* The worker's first two arguments. */
  FILE *model, *weights;
  const volatile bool *terminate; /* The flag of the run that waits for the answer, or NULL. */
};
FILE *memory_file(void);
OrtStatus *ask_worker(struct provider *provider, const struct request *request, struct part **owners,
                      size_t num_nodes);
OrtStatus *claim_with_worker(struct provider *provider, const OrtGraph *graph,
                             OrtEpGraphSupportInfo *support);

/* contexts.c */
bool writes_context(const struct provider *provider);
OrtStatus *is_our_context(const OrtNode *node, bool *ours);
OrtStatus *open_context(struct provider *provider, const OrtGraph *graph, const OrtNode *node,
                        struct part **part);
OrtStatus *keep_captured_weights(struct part *part, const OrtNode *left);
OrtStatus *write_context(struct part *part, const OrtGraph *graph, const OrtNode *fused,
                         OrtNode **context);

/* part.c */
OrtStatus *open_part(struct provider *provider, const char *path, struct part **part);
void close_part(struct part *part);

/* variants.c */
void map_original(struct part *part, const char *path);
void close_variants(struct part *part);
OrtStatus *find_variant(struct part *part, OrtKernelContext *kernel, const char *why,
                        struct part **code);

/* team.c */
struct seats;
struct seats *make_seats(int count);
twi_launch launch_on_team;
OrtStatus *run_on_team(struct part *part, struct seats *seats, const OrtKernelContext *kernel,
                       struct twi_context *context, const struct twi_tensor *inputs,
                       struct twi_tensor *outputs, int32_t *result);

/* terminate.c */
enum { TERMINATE_CHECK_MS = 20 }; /* How often a run that waits for the compiler reads its flag. */
OrtStatus *terminated(void);
OrtStatus *find_terminate_flag(void);
OrtStatus *on_run_start(OrtEp *table, const OrtRunOptions *options);
OrtStatus *on_run_end(OrtEp *table, const OrtRunOptions *options, bool synchronize);
const volatile bool *terminate_flag(struct provider *provider, const OrtKernelContext *kernel);

#pragma GCC visibility pop

#endif
