/* Shows systems/windows.c a machine with groups of 64, 32 and 64 CPUs, and prints where it moves a pool's threads. */
#include "systems/windows_text.h"

#include "systems/selftest.h"

#define GetActiveProcessorGroupCount() 3
#define GetActiveProcessorCount(group) ((group) == ALL_PROCESSOR_GROUPS ? 160 : (group) == 1 ? 32 : 64)
#define GetProcessAffinityMask(process, own, all) (*(own) = *(all) = UINT32_MAX)
#define GetThreadGroupAffinity(thread, home) ((home)->Group = 1)
#define SetThreadGroupAffinity(...) show(__VA_ARGS__)

static void show(HANDLE thread, const GROUP_AFFINITY *to, void *before) { printf(" %d %llx", to->Group, to->Mask); }

#include "systems/windows.c"

kiln_status kiln_refuse(kiln_status status, const char *format, ...) { return status; }

int run_selftest(int argc, char **argv) {
    printf("%zu CPUs", kiln_usable_cpus());
    for (int i = 1; i < argc; i++) printf("\n%s:", argv[i]), choose_group(NULL, (size_t)atoi(argv[i]));
    return 0;
}
