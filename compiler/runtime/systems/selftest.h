/* What selftest.c asks of a system. Each `selftest_SYSTEM.c` defines these. All text is UTF-8. */
#ifndef KILN_SELFTEST_H
#define KILN_SELFTEST_H

#include <stdbool.h>
#include <stdio.h>

/* Any system's longest path fits in so many bytes. */
#define PATH_BYTES (128 << 10)

/* The system's file calls this from its entry point. */
int run_selftest(int argc, char **argv);

/* A library's file has these before and after its name. */
extern const char LIBRARY_PREFIX[], LIBRARY_SUFFIX[];

/* Writes the absolute path of this program, with forward slashes. */
bool find_own_path(char path[PATH_BYTES]);
FILE *open_file(const char *path, const char *mode);

/* If either of the first two returns NULL, the third says why. */
void *open_library(const char *path);
void *find_function(void *library, const char *name);
const char *library_error(void);

double seconds(void);
/* Whether this program runs on a CPU that is only simulated, so that its times would mean nothing. */
bool is_emulated(void);

#endif
