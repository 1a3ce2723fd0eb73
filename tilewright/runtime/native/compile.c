/* tw_compile: run the `tilewright` command in a temporary folder, and load what it wrote. */
#include "internal.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

extern char **environ;

#define FOLDER_PREFIX "tilewright-compile-"

struct job {
  char folder[PATH_MAX - 16];
  char model[PATH_MAX], library[PATH_MAX], log[PATH_MAX];
  int lock; /* The folder, open and locked. The system releases that however the process ends. */
};

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
  (void)status, (void)kind, (void)place;
  remove(path);
  return 0;
}

static void remove_folder(const char *folder) {
  enum { MOST_OPEN = 4 };
  nftw(folder, remove_entry, MOST_OPEN, FTW_DEPTH | FTW_PHYS);
}

/* Removes this user's folders whose processes were killed. A live one is locked before it gets its
 * model, so one that has a model and no lock is abandoned. */
static void remove_abandoned(const char *parent) {
  DIR *entries = opendir(parent);
  if (!entries) return;
  for (struct dirent *entry; (entry = readdir(entries));) {
    char path[PATH_MAX];
    if (strncmp(entry->d_name, FOLDER_PREFIX, strlen(FOLDER_PREFIX)) != 0 ||
        snprintf(path, sizeof path, "%s/%s", parent, entry->d_name) >= PATH_MAX)
      continue;
    int folder = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (folder < 0) continue;
    struct stat status;
    if (fstat(folder, &status) == 0 && status.st_uid == geteuid() &&
        faccessat(folder, "model.onnx", F_OK, 0) == 0 && flock(folder, LOCK_EX | LOCK_NB) == 0)
      remove_folder(path);
    close(folder);
  }
  closedir(entries);
}

static tw_status make_folder(struct job *job) {
  const char *parent = getenv("TMPDIR");
  if (!parent || !*parent) parent = "/tmp";
  remove_abandoned(parent);
  snprintf(job->folder, sizeof job->folder, "%s/" FOLDER_PREFIX "XXXXXX", parent);
  if (!mkdtemp(job->folder))
    return twi_fail(TW_ERROR_FILE, "cannot make a folder in %s: %s; set TMPDIR", parent,
                    strerror(errno));
  job->lock = open(job->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  flock(job->lock, LOCK_EX); /* Where there are no locks, nobody else can take it either. */
  snprintf(job->model, sizeof job->model, "%s/model.onnx", job->folder);
  snprintf(job->library, sizeof job->library, "%s/model.so", job->folder);
  snprintf(job->log, sizeof job->log, "%s/log", job->folder);
  return TW_OK;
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
  remove_folder(job.folder);
  if (job.lock >= 0) close(job.lock);
  return status;
}
