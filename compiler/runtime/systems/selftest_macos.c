/* The self-test on macOS, together with selftest_posix.c. */
#include <limits.h>
#include <mach-o/dyld.h>
#include <stdlib.h>
#include <time.h>

#include "selftest.h"

const char LIBRARY_SUFFIX[] = ".dylib";

/* The loader knows only the path by which the program was started, which may be a link. */
bool find_own_path(char path[PATH_BYTES]) {
    char started_as[PATH_MAX];
    return _NSGetExecutablePath(started_as, &(uint32_t){sizeof started_as}) == 0 && realpath(started_as, path);
}

double seconds(void) { return (double)clock_gettime_nsec_np(CLOCK_UPTIME_RAW) * 1e-9; }

/* Under Rosetta, the times are those that the library's users get on this Mac. */
bool is_emulated(void) { return false; }
