/* Finds out which level this CPU can run. Like all of the runtime, this file is built for the baseline CPU. */
#include <stdio.h>
#include <string.h>

#include "kiln_runtime.h"

#if defined(__x86_64__) || defined(__i386__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
/* These bits of XCR0 say that the operating system saves those registers. */
enum { YMM = 0x06, ZMM = 0xe6, TMM = 0x60000 };

static const struct feature {
    const char *name;
    unsigned leaf, subleaf, word, bit, registers;
} FEATURES[] = {
    {"sse3", 1, 0, ECX, 0, 0},           {"ssse3", 1, 0, ECX, 9, 0},          {"fma", 1, 0, ECX, 12, YMM},
    {"cx16", 1, 0, ECX, 13, 0},          {"sse4.1", 1, 0, ECX, 19, 0},        {"sse4.2", 1, 0, ECX, 20, 0},
    {"movbe", 1, 0, ECX, 22, 0},         {"popcnt", 1, 0, ECX, 23, 0},        {"xsave", 1, 0, ECX, 26, 0},
    {"avx", 1, 0, ECX, 28, YMM},         {"f16c", 1, 0, ECX, 29, YMM},        {"bmi", 7, 0, EBX, 3, 0},
    {"avx2", 7, 0, EBX, 5, YMM},         {"bmi2", 7, 0, EBX, 8, 0},           {"avx512f", 7, 0, EBX, 16, ZMM},
    {"avx512dq", 7, 0, EBX, 17, ZMM},    {"avx512cd", 7, 0, EBX, 28, ZMM},    {"avx512bw", 7, 0, EBX, 30, ZMM},
    {"avx512vl", 7, 0, EBX, 31, ZMM},    {"sahf", 0x80000001, 0, ECX, 0, 0},  {"lzcnt", 0x80000001, 0, ECX, 5, 0},
    {"avx512vnni", 7, 0, ECX, 11, ZMM},  {"avxvnni", 7, 1, EAX, 4, YMM},      {"avx512bf16", 7, 1, EAX, 5, ZMM},
    {"amx-bf16", 7, 0, EDX, 22, TMM},    {"amx-tile", 7, 0, EDX, 24, TMM},    {"amx-int8", 7, 0, EDX, 25, TMM},
};

static bool cpuid_bit(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
    unsigned words[4];
    if (!__get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX])) return false;
    return words[word] >> bit & 1;
}

static bool system_saves(unsigned registers) {
    if (!cpuid_bit(1, 0, ECX, 27)) return false; /* Without OSXSAVE, xgetbv is itself illegal. */
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & registers) == registers;
}

static bool has_feature(const char *name) {
    for (const struct feature *f = FEATURES; f < FEATURES + sizeof FEATURES / sizeof *FEATURES; f++)
        if (strcmp(f->name, name) == 0)
            return cpuid_bit(f->leaf, f->subleaf, f->word, f->bit) &&
                   (!f->registers || system_saves(f->registers) || kiln_system_reports(name));
    return false;
}

#else

static bool has_feature(const char *name) { return kiln_system_reports(name); }

#endif

#define LIST_BYTES 512

/* Returns whether this CPU has all the features, and lists those that it lacks in `missing`. */
static bool has_all(const char *const *features, char missing[LIST_BYTES]) {
    for (*missing = '\0'; *features; features++) {
        size_t used = strlen(missing);
        if (!has_feature(*features)) snprintf(missing + used, LIST_BYTES - used, used ? ", %s" : "%s", *features);
    }
    return !*missing;
}

static bool can_run(const kiln_level *level) {
    char missing[LIST_BYTES];
    return has_all(level->cpu_features, missing) && !(level->program->uses_amx && kiln_ask_for_amx());
}

kiln_status kiln_choose_among_levels(const char *name, const kiln_level **level) {
    const kiln_level *at = kiln_this_build.levels;
    while (at[1].program && (name ? strcmp(at->name, name) != 0 : !can_run(at))) at++;
    if (name && strcmp(at->name, name) != 0)
        return kiln_refuse(KILN_BAD_ARGUMENT, "The library has no level '%s'. manifest.json lists its levels.", name);
    *level = at;
    char missing[LIST_BYTES];
    if (!has_all(at->cpu_features, missing))
        return kiln_refuse(KILN_BAD_CPU, "This CPU lacks %s, which the library needs. Compile the model for the target "
                                         "that `kiln probe` prints on this machine.", missing);
    const char *refusal = at->program->uses_amx ? kiln_ask_for_amx() : NULL;
    if (!refusal) return KILN_OK;
    return kiln_refuse(KILN_BAD_CPU, "%s. Or compile the model for x86-64-v4-bf16, which does not use AMX.", refusal);
}
