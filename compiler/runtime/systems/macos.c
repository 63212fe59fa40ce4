/* What macOS does in its own way. posix.c has the rest. */
#include <string.h>
#include <sys/sysctl.h>
#include <time.h>

#include "../kiln_runtime.h"

/* Returns the kernel's number of this name, or 0 if it has none. Some have 32 bits, which fill the low half. */
static uint64_t kernel_number(const char *name) {
    uint64_t number = 0;
    size_t bytes = sizeof number;
    return sysctlbyname(name, &number, &bytes, NULL, 0) == 0 ? number : 0;
}

size_t kiln_usable_cpus(void) {
    size_t cpus = (size_t)kernel_number("hw.logicalcpu");
    return cpus ? cpus : 1;
}

size_t kiln_usable_memory(void) {
    size_t bytes = (size_t)kernel_number("hw.memsize");
    return bytes ? bytes : SIZE_MAX;
}

void kiln_ask_for_huge_pages(char *start, size_t bytes) { (void)start, (void)bytes; }

int64_t kiln_nanoseconds(bool may_be_coarse) {
    (void)may_be_coarse;
    return (int64_t)clock_gettime_nsec_np(CLOCK_UPTIME_RAW);
}

bool kiln_system_reports(const char *feature) {
    /* macOS enables AVX-512's registers for a thread when that first uses them, so XCR0 does not show them before. */
    if (strncmp(feature, "avx512", strlen("avx512")) == 0) return kernel_number("hw.optional.avx512f");
    if (strcmp(feature, "i8mm") == 0) return kernel_number("hw.optional.arm.FEAT_I8MM");
    if (strcmp(feature, "bf16") == 0) return kernel_number("hw.optional.arm.FEAT_BF16");
    return strcmp(feature, "neon") == 0 || strcmp(feature, "dotprod") == 0; /* All of Apple's silicon has these. */
}

const char *kiln_ask_for_amx(void) { return "No Mac has AMX"; }

#ifndef KILN_NO_THREADS
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* macOS also calls a function that was given to `atexit` when it unloads that function's code. A destructor would not
   do. It is found by `__dso_handle`, which zig's linker puts where macOS does not look. So it would be missed at the
   unloading, and crash the program when it is called at the exit. */
__attribute__((constructor)) static void prepare_to_unload(void) { atexit(kiln_delete_thread_key); }

/* macOS has a public call that waits on a word only from version 14.4 on, so a condition variable serves instead. */
typedef struct condition {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} condition;

_Static_assert(sizeof(condition) <= sizeof(kiln_sleepers), "The condition must fit in the room that the pool leaves.");

void kiln_clear_sleepers(kiln_sleepers *sleepers) {
    *(condition *)sleepers = (condition){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
}

void kiln_sleep_on(_Atomic uint32_t *word, uint32_t value, kiln_sleepers *sleepers) {
    condition *own = (condition *)sleepers;
    pthread_mutex_lock(&own->mutex);
    if (atomic_load(word) == value) pthread_cond_wait(&own->changed, &own->mutex);
    pthread_mutex_unlock(&own->mutex);
}

/* Once this has held the mutex, a thread that saw the old value is waiting, and so cannot miss the broadcast. */
void kiln_wake_all(_Atomic uint32_t *word, kiln_sleepers *sleepers) {
    (void)word;
    condition *own = (condition *)sleepers;
    pthread_mutex_lock(&own->mutex);
    pthread_cond_broadcast(&own->changed);
    pthread_mutex_unlock(&own->mutex);
}

#endif
