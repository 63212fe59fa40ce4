/* What Linux does in its own way. posix.c and quotas.c have the rest. */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "../kiln_runtime.h"

#define HUGE_PAGE ((size_t)2 << 20)

void kiln_ask_for_huge_pages(char *start, size_t bytes) {
    size_t before = -(uintptr_t)start % HUGE_PAGE;
    if (bytes >= before + HUGE_PAGE) madvise(start + before, (bytes - before) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
}

int64_t kiln_nanoseconds(bool may_be_coarse) {
    struct timespec clock;
    clock_gettime(may_be_coarse ? CLOCK_MONOTONIC_COARSE : CLOCK_MONOTONIC, &clock);
    return (int64_t)clock.tv_sec * 1000000000 + clock.tv_nsec;
}

bool kiln_system_reports(const char *feature) {
#ifdef __aarch64__
    /* The bits are those of Linux's asm/hwcap.h, of which an older libc's headers lack some. */
    static const struct feature {
        const char *name;
        unsigned word, bit;
    } FEATURES[] = {
        {"neon", AT_HWCAP, 1}, {"dotprod", AT_HWCAP, 20}, {"i8mm", AT_HWCAP2, 13}, {"bf16", AT_HWCAP2, 14}};
    for (const struct feature *f = FEATURES; f < FEATURES + sizeof FEATURES / sizeof *FEATURES; f++)
        if (strcmp(f->name, feature) == 0) return getauxval(f->word) >> f->bit & 1;
#endif
    (void)feature;
    return false;
}

#define AMX_REFUSED "Linux does not let this process use AMX, which the library needs: "

/* Linux kills a process that uses AMX without having asked. Its permission covers every thread and survives a fork.
   From then on it refuses small signal stacks, so only a program that does use AMX asks. */
const char *kiln_ask_for_amx(void) {
#ifdef __x86_64__
    const long request_permission = 0x1023, tile_data = 18; /* These are ARCH_REQ_XCOMP_PERM and AMX's bit in XCR0. */
    if (syscall(SYS_arch_prctl, request_permission, tile_data) == 0) return NULL;
    if (errno == ENOSPC)
        return AMX_REFUSED "a thread's signal stack is too small. Give sigaltstack at least getauxval(AT_MINSIGSTKSZ) "
                           "bytes";
#endif
    return AMX_REFUSED "arch_prctl has refused. Use Linux 5.16 or later, and let any sandbox pass ARCH_REQ_XCOMP_PERM";
}

#ifndef KILN_NO_THREADS
#include <linux/futex.h>

__attribute__((destructor)) static void unload(void) { kiln_delete_thread_key(); }

void kiln_clear_sleepers(kiln_sleepers *sleepers) { (void)sleepers; }

void kiln_sleep_on(_Atomic uint32_t *word, uint32_t value, kiln_sleepers *sleepers) {
    (void)sleepers;
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
}

void kiln_wake_all(_Atomic uint32_t *word, kiln_sleepers *sleepers) {
    (void)sleepers;
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

#endif
