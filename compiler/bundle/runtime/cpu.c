/* Whether this CPU can run the generated code. Like all of the runtime, it is built for the baseline CPU. */
#include <stdio.h>
#include <string.h>

#include "kiln_runtime.h"

#if defined(__x86_64__) || defined(__i386__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
enum { YMM = 0x06, ZMM = 0xe6 }; /* The bits of XCR0 which say that the system saves these registers. */

static const struct feature {
    const char *name;
    unsigned leaf, word, bit, registers;
} FEATURES[] = {
    {"sse3", 1, ECX, 0, 0},         {"ssse3", 1, ECX, 9, 0},         {"fma", 1, ECX, 12, YMM},
    {"cx16", 1, ECX, 13, 0},        {"sse4.1", 1, ECX, 19, 0},       {"sse4.2", 1, ECX, 20, 0},
    {"movbe", 1, ECX, 22, 0},       {"popcnt", 1, ECX, 23, 0},       {"xsave", 1, ECX, 26, 0},
    {"avx", 1, ECX, 28, YMM},       {"f16c", 1, ECX, 29, YMM},       {"bmi", 7, EBX, 3, 0},
    {"avx2", 7, EBX, 5, YMM},       {"bmi2", 7, EBX, 8, 0},          {"avx512f", 7, EBX, 16, ZMM},
    {"avx512dq", 7, EBX, 17, ZMM},  {"avx512cd", 7, EBX, 28, ZMM},   {"avx512bw", 7, EBX, 30, ZMM},
    {"avx512vl", 7, EBX, 31, ZMM},  {"sahf", 0x80000001, ECX, 0, 0}, {"lzcnt", 0x80000001, ECX, 5, 0},
};

static bool cpuid_bit(unsigned leaf, unsigned word, unsigned bit) {
    unsigned words[4];
    return __get_cpuid_count(leaf, 0, &words[EAX], &words[EBX], &words[ECX], &words[EDX]) && words[word] >> bit & 1;
}

static bool system_saves(unsigned registers) {
    if (!cpuid_bit(1, ECX, 27)) return false; /* Without OSXSAVE, xgetbv is itself illegal. */
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & registers) == registers;
}

static bool has_feature(const char *name) {
    for (const struct feature *f = FEATURES; f < FEATURES + sizeof FEATURES / sizeof *FEATURES; f++)
        if (strcmp(f->name, name) == 0)
            return cpuid_bit(f->leaf, f->word, f->bit) && (!f->registers || system_saves(f->registers));
    return false;
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

static bool has_feature(const char *name) { return strcmp(name, "neon") == 0 && getauxval(AT_HWCAP) & HWCAP_ASIMD; }

#else

static bool has_feature(const char *name) {
    (void)name;
    return false;
}

#endif

kiln_status kiln_require_features(const char *const *features) {
    char missing[512] = "";
    for (; *features; features++) {
        size_t used = strlen(missing);
        if (!has_feature(*features)) snprintf(missing + used, sizeof missing - used, used ? ", %s" : "%s", *features);
    }
    if (!*missing) return KILN_OK;
    return kiln_refuse(KILN_BAD_CPU,
                       "This CPU lacks %s, which the library needs. Compile the model for the target that "
                       "`kiln probe` prints on this machine.",
                       missing);
}
