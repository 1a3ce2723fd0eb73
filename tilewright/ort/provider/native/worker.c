/* Runs the compiler, which is a Python process, and claims what it has compiled.
 *
 * worker.py describes what the two processes tell each other. */
#include "provider.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

extern char **environ;

/* The worker finds the model, the weights and its end of the socket at these descriptors. */
enum { FIRST_DESCRIPTOR = 3, NUM_DESCRIPTORS = 3 };

/* A file with no name, so nothing is left behind if a process is killed. */
FILE *memory_file(void) {
  int descriptor = memfd_create("tilewright", MFD_CLOEXEC);
  return descriptor < 0 ? NULL : fdopen(descriptor, "w");
}

/* Returns an error number. Each descriptor is copied first, since its number may be a target. */
static int spawn(const char **argv, const int descriptors[NUM_DESCRIPTORS], pid_t *child) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  int copies[NUM_DESCRIPTORS], error = 0;
  for (int i = 0; i < NUM_DESCRIPTORS; i++) {
    copies[i] = fcntl(descriptors[i], F_DUPFD_CLOEXEC, FIRST_DESCRIPTOR + NUM_DESCRIPTORS);
    if (copies[i] < 0) error = errno;
    posix_spawn_file_actions_adddup2(&actions, copies[i], FIRST_DESCRIPTOR + i);
  }
  /* The application's own input and output are none of the compiler's business. */
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  if (!error) error = posix_spawn(child, argv[0], &actions, NULL, (char *const *)argv, environ);
  posix_spawn_file_actions_destroy(&actions);
  for (int i = 0; i < NUM_DESCRIPTORS; i++) close(copies[i]);
  return error;
}

static OrtStatus *start(const struct provider *provider, const struct request *request, bool afresh,
                        int socket, pid_t *child) {
  const char *const *keys, *const *values;
  size_t num_keys, count = 0;
  ort->GetKeyValuePairs(provider->config, &keys, &values, &num_keys);
  while (worker_command[count]) count++;
  ARRAY(const char *, argv, count + 3 + 2 * num_keys);
  memcpy(argv, worker_command, count * sizeof *argv);
  argv[count++] = request->path;
  argv[count++] = request->kind;
  argv[count++] = afresh ? "afresh" : "cached";
  for (size_t i = 0; i < num_keys; i++) {
    if (!option_name(keys[i])) continue;
    argv[count++] = option_name(keys[i]);
    argv[count++] = values[i];
  }
  int error = spawn(argv, (int[]){fileno(request->model), fileno(request->weights), socket}, child);
  if (!error) return NULL;
  return fail(ORT_FAIL, "cannot run the compiler, %s: %s; call tilewright.ort.provider_library() "
              "on this machine, or load a compiled model", argv[0], strerror(error));
}

/* The text that comes next, until its zero. NULL if the worker has ended. */
static const char *receive(FILE *replies, char **line, size_t *room) {
  ssize_t size = getdelim(line, room, '\0', replies);
  return size > 0 && (*line)[size - 1] == '\0' ? *line : NULL;
}

struct connection {
  int socket;
  const volatile bool *terminate;
};

/* Like read, but the terminate flag ends the wait, and a signal that is handled does not. */
static ssize_t read_socket(void *argument, char *data, size_t size) {
  const struct connection *connection = argument;
  struct pollfd reply = {connection->socket, POLLIN, 0};
  while (connection->terminate && TEMP_FAILURE_RETRY(poll(&reply, 1, TERMINATE_CHECK_MS)) == 0)
    if (*connection->terminate) return 0;
  return TEMP_FAILURE_RETRY(read(connection->socket, data, size));
}

/* Opens a part's library and notes its nodes, from "3 4 7 :path". */
static OrtStatus *add_claim(struct provider *provider, const char *reply, struct part **owners,
                            size_t num_nodes) {
  struct part *part;
  TRY(open_part(provider, strchr(reply, ':') + 1, &part));
  part->next = provider->claims;
  provider->claims = part;
  if (!(part->nodes = strndup(reply, strcspn(reply, ":")))) return no_memory();
  for (char *rest; *reply != ':'; reply = rest + 1) {
    size_t position = strtoul(reply, &rest, 10);
    if (position < num_nodes) owners[position] = part;
  }
  return NULL;
}

static OrtStatus *read_replies(struct provider *provider, struct connection *connection,
                               struct part **owners, size_t num_nodes, bool *unreadable) {
  CLOSED_FILE FILE *replies =
      fopencookie(connection, "r", (cookie_io_functions_t){.read = read_socket});
  if (!replies) return no_memory();
  FREED char *line = NULL;
  size_t room = 0;
  for (const char *reply; (reply = receive(replies, &line, &room));) {
    const char *rest = reply + 1;
    if (*reply == '.') return NULL;
    if (*reply == 'I') say(provider, ORT_LOGGING_LEVEL_INFO, rest);
    if (*reply == 'W') say(provider, ORT_LOGGING_LEVEL_WARNING, rest);
    if (*reply == 'E' && !provider->refusal) provider->refusal = fail(ORT_INVALID_ARGUMENT, "%s", rest);
    if (*reply == 'O') map_original(provider->claims, rest);
    OrtStatus *status = *reply == 'P' ? add_claim(provider, rest, owners, num_nodes) : NULL;
    if ((*unreadable = status != NULL)) return status;
  }
  return fail(ORT_FAIL, "the compiler ended before it was done");
}

static OrtStatus *ask_once(struct provider *provider, const struct request *request, bool afresh,
                           struct part **owners, size_t num_nodes, bool *unreadable) {
  int ends[2];
  pid_t child;
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
    return fail(ORT_FAIL, "cannot make a socket: %s", strerror(errno));
  OrtStatus *status = start(provider, request, afresh, ends[1], &child);
  bool started = !status;
  close(ends[1]);
  struct connection connection = {ends[0], request->terminate};
  if (started) status = read_replies(provider, &connection, owners, num_nodes, unreadable);
  if (started && status && request->terminate && *request->terminate) kill(child, SIGKILL);
  shutdown(ends[0], SHUT_RDWR); /* A forked child may hold a copy, so closing is not enough. */
  close(ends[0]);
  if (started) TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
  if (status) {
    drop_claims(provider);
    for (size_t i = 0; i < num_nodes; i++) owners[i] = NULL;
  }
  return status;
}

/* Adds the parts to the provider's claims. `owners` gets the part of each node that has one. */
OrtStatus *ask_worker(struct provider *provider, const struct request *request, struct part **owners,
                      size_t num_nodes) {
  bool unreadable = false;
  OrtStatus *status = ask_once(provider, request, false, owners, num_nodes, &unreadable);
  if (!unreadable) return status;
  ort->ReleaseStatus(status); /* A library in the cache was damaged, or has just been evicted. */
  return ask_once(provider, request, true, owners, num_nodes, &unreadable);
}

OrtStatus *claim_with_worker(struct provider *provider, const OrtGraph *graph,
                             OrtEpGraphSupportInfo *support) {
  LIST(const OrtNode *, nodes, Graph, Nodes, graph);
  ARRAY(struct part *, owners, num_nodes);
  ARRAY(const OrtNode *, group, num_nodes);
  CLOSED_FILE FILE *model = memory_file(), *weights = memory_file();
  if (!model || !weights) return fail(ORT_FAIL, "cannot make a file: %s", strerror(errno));
  const char *path;
  const OrtNode *parent;
  TRY(ort->Graph_GetModelPath(graph, &path));
  TRY(ort->Graph_GetParentNode(graph, &parent));
  TRY(write_model(provider, graph, model, weights));
  struct request request = {path, parent ? "subgraph" : "model", model, weights, NULL};
  TRY(ask_worker(provider, &request, owners, num_nodes));
  for (size_t i = 0; provider->claims && writes_context(provider) && i < num_nodes; i++)
    if (!owners[i]) TRY(keep_captured_weights(provider->claims, nodes[i]));
  for (const struct part *part = provider->claims; part; part = part->next) {
    size_t count = 0;
    for (size_t i = 0; i < num_nodes; i++)
      if (owners[i] == part) group[count++] = nodes[i];
    TRY(claim(support, group, count));
  }
  return NULL;
}
