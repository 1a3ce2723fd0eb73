/* Notices when a caller sets `terminate` in its run's options.
 *
 * ONNX Runtime looks at that flag only between nodes, and a whole model may be one node here. Its
 * interface can set the flag but not read it. So the provider sets it once in options of its own,
 * sees which byte changes, and later reads that byte of the callers' options. */
#include "provider.h"

/* The flag comes after two integers and a string. The options are larger than this. */
enum { BYTES_SEARCHED = 64 };
/* A node's context is on the stack, and has about ten words before its pointer to the flag. */
enum { WORDS_SEARCHED = 16 };

struct active_run {
  pthread_t thread;
  const OrtRunOptions *options;
  struct active_run *next;
};

static ptrdiff_t flag_offset = -1;

/* In ONNX Runtime's words, which programs look for. */
OrtStatus *terminated(void) {
  return ort->CreateStatus(ORT_FAIL, "Exiting due to terminate flag being set to true.");
}

OrtStatus *find_terminate_flag(void) {
  OrtRunOptions *options;
  TRY(ort->CreateRunOptions(&options));
  unsigned char before[BYTES_SEARCHED];
  memcpy(before, options, sizeof before);
  OrtStatus *status = ort->RunOptionsSetTerminate(options);
  for (ptrdiff_t at = 0; at < BYTES_SEARCHED; at++)
    if (before[at] == 0 && ((unsigned char *)options)[at] == 1) flag_offset = at;
  ort->ReleaseRunOptions(options);
  return status;
}

OrtStatus *on_run_start(OrtEp *table, const OrtRunOptions *options) {
  struct provider *provider = (struct provider *)table;
  struct active_run *run = malloc(sizeof *run);
  if (!run) return no_memory();
  pthread_mutex_lock(&provider->lock);
  *run = (struct active_run){pthread_self(), options, provider->runs};
  provider->runs = run;
  pthread_mutex_unlock(&provider->lock);
  return NULL;
}

/* The link to this thread's run, which points to NULL if it has none. */
static struct active_run **own_run(struct provider *provider) {
  struct active_run **link = &provider->runs;
  while (*link && !pthread_equal((*link)->thread, pthread_self())) link = &(*link)->next;
  return link;
}

OrtStatus *on_run_end(OrtEp *table, const OrtRunOptions *options, bool synchronize) {
  struct provider *provider = (struct provider *)table;
  pthread_mutex_lock(&provider->lock);
  struct active_run **link = own_run(provider), *run = *link;
  if (run) *link = run->next;
  pthread_mutex_unlock(&provider->lock);
  free(run);
  return NULL;
}

static const bool *flag_of(const struct active_run *run) {
  return (const bool *)run->options + flag_offset;
}

/* The run whose flag a node's context points to. */
static struct active_run *run_of(struct provider *provider, const OrtKernelContext *kernel) {
  for (int word = 0; word < WORDS_SEARCHED; word++)
    for (struct active_run *run = provider->runs; run; run = run->next)
      if (((const bool *const *)kernel)[word] == flag_of(run)) return run;
  return NULL;
}

/* The flag of the run that a node is part of, or one that is never set if that is unknown. */
const volatile bool *terminate_flag(struct provider *provider, const OrtKernelContext *kernel) {
  static const bool never;
  if (flag_offset < 0) return &never;
  pthread_mutex_lock(&provider->lock);
  struct active_run *run = *own_run(provider);
  /* In the parallel execution mode, nodes run on other threads than the caller's. */
  if (!run) run = run_of(provider, kernel);
  const bool *flag = run ? flag_of(run) : &never;
  pthread_mutex_unlock(&provider->lock);
  return flag;
}
