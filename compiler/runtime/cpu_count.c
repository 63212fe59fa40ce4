/* Counts the CPUs that this process may use: those in its affinity mask, capped by the quota of its control group. */
#define _GNU_SOURCE
#include "kiln_runtime.h"

#ifdef KILN_NO_THREADS

size_t kiln_usable_cpus(void) { return 1; }

#else
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* Reads the one or two numbers that a file starts with. A number that is missing leaves its variable unchanged. */
static void read_numbers(const char *folder, const char *name, long long *first, long long *second) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return;
    FILE *file = fopen(path, "re");
    if (!file) return;
    long long numbers[2];
    int count = fscanf(file, "%lld %lld", &numbers[0], &numbers[1]);
    fclose(file);
    if (count >= 1) *first = numbers[0];
    if (count == 2 && second) *second = numbers[1];
}

static size_t group_quota(const char *folder) {
    long long quota = 0, period = 0;
    read_numbers(folder, "cpu.max", &quota, &period); /* In cgroup v2, "max" stands for no quota. */
    read_numbers(folder, "cpu.cfs_quota_us", &quota, NULL); /* In cgroup v1, -1 stands for no quota. */
    read_numbers(folder, "cpu.cfs_period_us", &period, NULL);
    return quota > 0 && period > 0 ? (size_t)((quota - 1) / period + 1) : SIZE_MAX;
}

/* Returns the tightest quota of a group and its ancestors. In a container the group is often mounted as the root. */
static size_t inherited_quota(const char *mount, const char *hierarchy, const char *group) {
    char folder[PATH_MAX];
    if (snprintf(folder, sizeof folder, "%s%s%s", mount, hierarchy, group) >= (int)sizeof folder) return SIZE_MAX;
    char *below_root = folder + strlen(mount) + strlen(hierarchy);
    size_t cpus = group_quota(folder);
    for (char *slash; (slash = strrchr(below_root, '/'));) {
        *slash = '\0';
        cpus = least(cpus, group_quota(folder));
    }
    return cpus;
}

static bool lists_cpu(char *controllers) {
    for (const char *name; (name = strsep(&controllers, ","));)
        if (strcmp(name, "cpu") == 0) return true;
    return false;
}

size_t kiln_cpu_quota(const char *membership, const char *mount) {
    size_t cpus = SIZE_MAX;
    FILE *file = fopen(membership, "re");
    if (!file) return cpus;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, file)) { /* "4:cpu,cpuacct:/group" in version 1, "0::/group" in version 2. */
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (!group) continue;
        if (!*controllers) cpus = least(cpus, inherited_quota(mount, "", group));
        else if (lists_cpu(controllers)) cpus = least(cpus, inherited_quota(mount, "/cpu", group));
    }
    fclose(file);
    return cpus;
}

size_t kiln_usable_cpus(void) {
    cpu_set_t sets[8]; /* Linux takes up to 8,192 CPUs, and refuses a mask that is shorter than its own. */
    size_t allowed = sched_getaffinity(0, sizeof sets, sets) == 0 ? (size_t)CPU_COUNT_S(sizeof sets, sets) : 1;
    return least(least(allowed, kiln_cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup")), KILN_MAX_THREADS);
}

#endif
