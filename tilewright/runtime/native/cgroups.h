/* Reads the limits that this process's cgroups set, in version 1 or 2. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

/* The alignment is stated so that the support code's IR is the same for each architecture. */
#define PATH_BUFFER(name) _Alignas(16) char name[PATH_MAX]

/* Reads the first one or two numbers of a file. If it has none, nothing is written. */
static void read_numbers(const char *folder, const char *name, long *first, long *second) {
  PATH_BUFFER(path);
  if (snprintf(path, PATH_MAX, "%s/%s", folder, name) >= PATH_MAX) return;
  FILE *file = fopen(path, "re");
  if (!file) return;
  if (fscanf(file, "%ld", first) == 1 && second && fscanf(file, "%ld", second) != 1) *second = 0;
  fclose(file);
}

/* Lowers `limit` by calling `within` for a controller's cgroup and for each of its ancestors.
 * A line of the file is "4:cpu,cpuacct:/group" in version 1, and "0::/group" in version 2. */
static long within_cgroups(long limit, const char *controller,
                           long (*within)(long limit, const char *folder, bool version_2)) {
  FILE *file = fopen("/proc/self/cgroup", "re");
  if (!file) return limit;
  PATH_BUFFER(line);
  PATH_BUFFER(folder);
  while (fgets(line, sizeof line, file)) {
    char *rest = line;
    strsep(&rest, ":");
    char *names = strsep(&rest, ":"), *path = strsep(&rest, "\n"), *name;
    if (!path) continue;
    while ((name = strsep(&names, ",")) && *name && strcmp(name, controller) != 0) continue;
    for (char *slash = name; slash;) {
      if (snprintf(folder, PATH_MAX, "/sys/fs/cgroup/%s%s", name, path) < PATH_MAX)
        limit = within(limit, folder, !*name);
      if ((slash = strrchr(path, '/'))) *slash = '\0';
    }
  }
  fclose(file);
  return limit;
}
