/* Prints the C API's default thread count on a made-up machine with 16 CPUs. The current folder
 * stands for /sys/fs/cgroup and /sys/devices/system/cpu, and its file `own` for /proc/self/cgroup.
 * Given a number of megabytes, it prints instead whether the allocator grants so many. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

#include "support/storage.c"

int twi_default_threads(void);

FILE *fopen(const char *path, const char *mode) {
  const char *root = "/sys/fs/cgroup/";
  if (strcmp(path, "/proc/self/cgroup") == 0) path = "own";
  if (strcmp(path, "/proc/meminfo") == 0) path = "meminfo";
  if (strncmp(path, root, strlen(root)) == 0) path += strlen(root) + (path[strlen(root)] == '/');
  if (strstr(path, "/system/cpu/")) path = strstr(path, "/cpu/") + strlen("/cpu/");
  return fdopen(open(path, O_RDONLY), mode);
}

int sched_getaffinity(pid_t process, size_t size, cpu_set_t *allowed) {
  CPU_ZERO_S(size, allowed);
  for (int cpu = 0; cpu < 16; cpu++) CPU_SET_S(cpu, size, allowed);
  return 0;
}

int main(int argc, char **argv) {
  printf("%d\n", argc > 1 ? is_available(atol(argv[1]) << 20) : twi_default_threads());
}
