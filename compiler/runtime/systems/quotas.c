/* Finds the CPUs and the memory that a process may use on Linux: the machine's, capped by its control groups. */
#define _GNU_SOURCE
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "../kiln_runtime.h"

typedef size_t quota_of(const char *folder);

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

static size_t cpus_of(const char *folder) {
    long long quota = 0, period = 0;
    read_numbers(folder, "cpu.max", &quota, &period); /* In cgroup v2, "max" stands for no quota. */
    read_numbers(folder, "cpu.cfs_quota_us", &quota, NULL); /* In cgroup v1, -1 stands for no quota. */
    read_numbers(folder, "cpu.cfs_period_us", &period, NULL);
    return quota > 0 && period > 0 ? (size_t)((quota - 1) / period + 1) : SIZE_MAX;
}

static size_t memory_of(const char *folder) {
    long long bytes = 0;
    read_numbers(folder, "memory.max", &bytes, NULL);
    read_numbers(folder, "memory.limit_in_bytes", &bytes, NULL);
    return bytes > 0 && (unsigned long long)bytes < SIZE_MAX ? (size_t)bytes : SIZE_MAX;
}

/* Returns the tightest quota of a group and its ancestors. In a container the group is often mounted as the root. */
static size_t inherited_quota(quota_of *own, const char *mount, const char *hierarchy, const char *group) {
    char folder[PATH_MAX];
    if (snprintf(folder, sizeof folder, "%s/%s%s", mount, hierarchy, group) >= (int)sizeof folder) return SIZE_MAX;
    char *below_root = folder + strlen(mount) + 1 + strlen(hierarchy);
    size_t quota = own(folder);
    for (char *slash; (slash = strrchr(below_root, '/'));) {
        *slash = '\0';
        quota = least(quota, own(folder));
    }
    return quota;
}

static bool lists(char *controllers, const char *wanted) {
    for (const char *name; (name = strsep(&controllers, ","));)
        if (strcmp(name, wanted) == 0) return true;
    return false;
}

static size_t tightest_quota(quota_of *own, const char *controller, const char *membership, const char *mount) {
    size_t quota = SIZE_MAX;
    FILE *file = fopen(membership, "re");
    if (!file) return quota;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, file)) { /* "4:cpu,cpuacct:/group" in version 1, "0::/group" in version 2. */
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (!group) continue;
        if (!*controllers) quota = least(quota, inherited_quota(own, mount, "", group));
        else if (lists(controllers, controller)) quota = least(quota, inherited_quota(own, mount, controller, group));
    }
    fclose(file);
    return quota;
}

size_t kiln_cpu_quota(const char *membership, const char *mount) {
    return tightest_quota(cpus_of, "cpu", membership, mount);
}

size_t kiln_memory_quota(const char *membership, const char *mount) {
    return tightest_quota(memory_of, "memory", membership, mount);
}

size_t kiln_usable_memory(void) {
    uint64_t machine = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    size_t quota = kiln_memory_quota("/proc/self/cgroup", "/sys/fs/cgroup");
    return machine < quota ? (size_t)machine : quota;
}

size_t kiln_usable_cpus(void) {
    cpu_set_t sets[8]; /* Linux takes up to 8,192 CPUs, and refuses a mask that is shorter than its own. */
    size_t allowed = sched_getaffinity(0, sizeof sets, sets) == 0 ? (size_t)CPU_COUNT_S(sizeof sets, sets) : 1;
    return least(allowed, kiln_cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup"));
}
