/* WebAssembly has one thread, no files, and no pages to give advice on. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "../kiln_runtime.h"

/* The caller has put the file's contents in memory, and gives their address in place of a path. */
kiln_status kiln_map_file(const char *contents, kiln_file *file) {
    if ((uintptr_t)contents % KILN_ALIGNMENT)
        return kiln_refuse(KILN_BAD_ARGUMENT, "The weights are not aligned to %d bytes.", KILN_ALIGNMENT);
    *file = (kiln_file){"weights.bin", (void *)contents, kiln_weights_stated_bytes(contents)};
    return KILN_OK;
}

void kiln_unmap_file(void *data, size_t bytes) { (void)data, (void)bytes; }

void kiln_drop_pages(const char *start, size_t bytes) { (void)start, (void)bytes; }

void kiln_ask_for_huge_pages(char *start, size_t bytes) { (void)start, (void)bytes; }

void *kiln_allocate_aligned(size_t bytes) { return aligned_alloc(KILN_PART_ALIGNMENT, bytes); }

void kiln_release_aligned(void *memory) { free(memory); }

size_t kiln_usable_memory(void) { return SIZE_MAX; }

int64_t kiln_nanoseconds(bool may_be_coarse) {
    (void)may_be_coarse;
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    return (int64_t)clock.tv_sec * 1000000000 + clock.tv_nsec;
}

/* An engine validates all of a module's instructions before it runs any, so running code has its features. */
bool kiln_system_reports(const char *feature) { return strcmp(feature, "simd128") == 0; }

const char *kiln_ask_for_amx(void) { return "WebAssembly has no AMX"; }
