/* The parts of the self-test that are the same on Linux and macOS. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include <dlfcn.h>

#include "selftest.h"

const char LIBRARY_PREFIX[] = "lib";

FILE *open_file(const char *path, const char *mode) { return fopen(path, mode); }

void *open_library(const char *path) { return dlopen(path, RTLD_NOW); }

void *find_function(void *library, const char *name) { return dlsym(library, name); }

const char *library_error(void) { return dlerror(); }

int main(int argc, char **argv) { return run_selftest(argc, argv); }
