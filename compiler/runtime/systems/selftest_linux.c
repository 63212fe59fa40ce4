/* The self-test on Linux, together with selftest_posix.c. */
#define _GNU_SOURCE
#include <limits.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "selftest.h"

const char LIBRARY_SUFFIX[] = ".so";

bool find_own_path(char path[PATH_BYTES]) {
    ssize_t length = readlink("/proc/self/exe", path, PATH_MAX);
    if (length >= 0) path[length] = '\0';
    return length >= 0;
}

double seconds(void) {
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    return (double)clock.tv_sec + (double)clock.tv_nsec * 1e-9;
}

/* qemu makes /proc/self/exe point to its guest, but leaves /proc/thread-self/exe pointing to qemu itself. */
bool is_emulated(void) {
    static char process[PATH_MAX], thread[PATH_MAX];
    if (readlink("/proc/self/exe", process, PATH_MAX - 1) < 0) return false;
    return readlink("/proc/thread-self/exe", thread, PATH_MAX - 1) >= 0 && strcmp(process, thread) != 0;
}
