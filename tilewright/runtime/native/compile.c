/* tw_compile: run the `tilewright` command in a temporary folder, and load what it wrote. */
#include "internal.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

extern char **environ;

struct job {
  char folder[PATH_MAX - 16];
  char model[PATH_MAX], library[PATH_MAX], log[PATH_MAX];
};

static tw_status make_folder(struct job *job) {
  const char *parent = getenv("TMPDIR");
  if (!parent || !*parent) parent = "/tmp";
  snprintf(job->folder, sizeof job->folder, "%s/tilewright-XXXXXX", parent);
  if (!mkdtemp(job->folder))
    return twi_fail(TW_ERROR_FILE, "cannot make a folder in %s: %s; set TMPDIR", parent,
                    strerror(errno));
  snprintf(job->model, sizeof job->model, "%s/model.onnx", job->folder);
  snprintf(job->library, sizeof job->library, "%s/model.so", job->folder);
  snprintf(job->log, sizeof job->log, "%s/log", job->folder);
  return TW_OK;
}

static void remove_folder(const struct job *job) {
  unlink(job->model);
  unlink(job->library);
  unlink(job->log);
  rmdir(job->folder);
}

static tw_status write_file(const char *path, const void *data, size_t size) {
  FILE *file = fopen(path, "wbe");
  bool written = file && fwrite(data, 1, size, file) == size;
  if (file && fclose(file) != 0) written = false;
  return written ? TW_OK : twi_fail(TW_ERROR_FILE, "cannot write %s: %s", path, strerror(errno));
}

/* Returns NULL if there is no memory. The caller frees the text. */
static char *shape_option(const tw_input_shape *input) {
  char *text = NULL;
  size_t size;
  FILE *stream = open_memstream(&text, &size);
  if (!stream) return NULL;
  fprintf(stream, "--input-shape=%s=", input->name);
  for (int32_t axis = 0; axis < input->ndim; axis++) {
    if (axis > 0) fputc(',', stream);
    if (input->shape[axis] == -1)
      fputc('?', stream);
    else
      fprintf(stream, "%" PRId64, input->shape[axis]);
  }
  fclose(stream);
  return text;
}

/* The end of the log, which is where the reason is. */
static tw_status report_failure(const char *command, const char *log) {
  char text[1800] = "";
  FILE *file = fopen(log, "rbe");
  if (file) {
    if (fseek(file, 1 - (long)sizeof text, SEEK_END) != 0) rewind(file);
    size_t size = fread(text, 1, sizeof text - 1, file);
    while (size > 0 && text[size - 1] == '\n') text[--size] = '\0';
    fclose(file);
  }
  return twi_fail(TW_ERROR_COMPILE, "%s failed: %s", command, *text ? text : "it gave no reason");
}

/* No shell is involved, so names and targets need no quoting. */
static tw_status run_command(const char **argv, const struct job *job) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, 0, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, 1, job->log, O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, 1, 2);
  pid_t child;
  int error = posix_spawnp(&child, argv[0], &actions, NULL, (char *const *)argv, environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0)
    return twi_fail(TW_ERROR_COMPILE,
                    "cannot run %s: %s; install Tilewright, or set TILEWRIGHT_COMMAND to the path "
                    "of its command",
                    argv[0], strerror(error));
  while (waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
  /* A host that ignores SIGCHLD gets no exit status, but the library appears only on success. */
  return access(job->library, F_OK) == 0 ? TW_OK : report_failure(argv[0], job->log);
}

static tw_status run_compiler(const struct job *job, const char *target, int opt_level,
                              const tw_input_shape *shapes, int num_shapes) {
  const char *command = getenv("TILEWRIGHT_COMMAND");
  if (!command || !*command) command = "tilewright";
  char level[16];
  snprintf(level, sizeof level, "%d", opt_level);
  const char *fixed[] = {command,    "compile", job->model,    "-o", job->library,
                         "--target", target,    "--opt-level", level};
  const size_t count = sizeof fixed / sizeof *fixed;
  const char **argv = calloc(count + (size_t)num_shapes + 1, sizeof *argv);
  bool complete = argv != NULL;
  if (argv) memcpy(argv, fixed, sizeof fixed);
  for (int i = 0; i < num_shapes && complete; i++)
    complete = (argv[count + (size_t)i] = shape_option(&shapes[i])) != NULL;
  tw_status status = complete ? run_command(argv, job)
                              : twi_fail(TW_ERROR_MEMORY, "no memory for the compiler's arguments");
  for (int i = 0; argv && i < num_shapes; i++) free((void *)argv[count + (size_t)i]);
  free(argv);
  return status;
}

static bool valid_shapes(const tw_input_shape *shapes, int count) {
  for (int i = 0; shapes && i < count; i++)
    if (!shapes[i].name || shapes[i].ndim < 0 || (shapes[i].ndim > 0 && !shapes[i].shape))
      return false;
  return count == 0 || (count > 0 && shapes);
}

tw_status tw_compile(const void *onnx, size_t onnx_size, const char *target,
                     const char *host_target, int opt_level, const tw_input_shape *shapes,
                     int num_shapes, tw_model **model) {
  if (model) *model = NULL;
  if (!onnx || !model || !valid_shapes(shapes, num_shapes))
    return twi_fail(TW_ERROR_ARGUMENT, "tw_compile: an argument is NULL, or a count is negative");
  if (!target || !*target) target = "llvm";
  if (host_target && *host_target && strcmp(host_target, "llvm") != 0 &&
      strcmp(host_target, "cpu") != 0 && strcmp(host_target, target) != 0)
    return twi_fail(TW_ERROR_ARGUMENT,
                    "the host target '%s' differs from the target '%s'; the host program is "
                    "compiled for the machine that runs it, so pass NULL",
                    host_target, target);
  struct job job;
  tw_status status = make_folder(&job);
  if (status != TW_OK) return status;
  status = write_file(job.model, onnx, onnx_size);
  if (status == TW_OK) status = run_compiler(&job, target, opt_level, shapes, num_shapes);
  if (status == TW_OK) status = tw_model_open(job.library, model);
  remove_folder(&job);
  return status;
}
