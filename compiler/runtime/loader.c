/* Implements dlopen for a static selftest, which can thus run a library without the target's own loader and libc.

   It loads one library of ours: the segments, four kinds of relocation, and the constructors. The library's calls to
   libc go to this program's musl. That also suits a library for glibc, which uses no type in which the two differ. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#if defined(__x86_64__)
enum { MACHINE = EM_X86_64, RELATIVE = R_X86_64_RELATIVE, ABSOLUTE = R_X86_64_64 };
enum { DATA = R_X86_64_GLOB_DAT, CALL = R_X86_64_JUMP_SLOT };
#elif defined(__aarch64__)
enum { MACHINE = EM_AARCH64, RELATIVE = R_AARCH64_RELATIVE, ABSOLUTE = R_AARCH64_ABS64 };
enum { DATA = R_AARCH64_GLOB_DAT, CALL = R_AARCH64_JUMP_SLOT };
#elif defined(__riscv)
enum { MACHINE = EM_RISCV, RELATIVE = R_RISCV_RELATIVE, ABSOLUTE = R_RISCV_64 };
enum { DATA = R_RISCV_64, CALL = R_RISCV_JUMP_SLOT };
#endif

/* The headers of glibc 2.28 turn fstat into a call of this form. */
static int versioned_fstat(int version, int descriptor, struct stat *info) {
    (void)version;
    return fstat(descriptor, info);
}

#define AS(name, function) {name, (void *)function}
#define F(function) AS(#function, function)
#define REAL(function) F(function), F(function##f)

static const struct {
    const char *name;
    void *address;
} LIBC[] = {
    /* The runtime calls these functions, some of them by glibc's own names. */
    F(__errno_location), F(__sched_cpucount), F(aligned_alloc), F(calloc), F(clock_gettime), F(close), F(fclose),
    F(fgets), F(fopen), F(free), F(fscanf), F(fstat), F(getauxval), F(getpid), F(madvise), F(malloc), F(mmap),
    F(munmap), F(open), F(pthread_attr_destroy), F(pthread_attr_init), F(pthread_attr_setstacksize),
    F(pthread_create), F(pthread_getspecific), F(pthread_join), F(pthread_key_create), F(pthread_key_delete),
    F(pthread_setspecific), F(pthread_sigmask), F(sched_getaffinity), F(sched_yield), F(sigfillset), F(snprintf),
    F(strcmp), F(strerror), F(strlen), F(strncmp), F(strrchr), F(strsep), F(syscall), F(sysconf), F(vsnprintf),
    AS("__fxstat64", versioned_fstat), AS("__isoc99_fscanf", fscanf), AS("mmap64", mmap), AS("open64", open),
    /* The kernels call these functions. */
    REAL(acos), REAL(acosh), REAL(asin), REAL(asinh), REAL(atan), REAL(atanh), REAL(ceil), REAL(cos), REAL(cosh),
    REAL(erf), REAL(exp), REAL(expm1), REAL(floor), REAL(fmod), REAL(log), REAL(log1p), REAL(pow), REAL(rint),
    REAL(sin), REAL(sinh), REAL(sqrt), REAL(tan), REAL(tanh),
    /* A C compiler may turn the calls above, or plain loops, into calls of these functions. */
    REAL(exp10), REAL(exp2), REAL(fma), REAL(fmax), REAL(fmin), REAL(ldexp), REAL(sincos), REAL(trunc),
    F(bcmp), F(memcmp), F(memcpy), F(memmove), F(memset),
};

static struct {
    char *base;
    const Elf64_Sym *symbols;
    size_t symbol_count;
    const char *names;
} library;

static char error[4352];

static bool fail(const char *subject, const char *fault) {
    snprintf(error, sizeof error, "%s: %s", subject, fault);
    return false;
}

static bool is_whole(const Elf64_Ehdr *file, size_t bytes) {
    return memcmp(file->e_ident, ELFMAG, SELFMAG) == 0 && file->e_machine == MACHINE && file->e_type == ET_DYN &&
           file->e_shoff <= bytes && file->e_shnum * sizeof(Elf64_Shdr) <= bytes - file->e_shoff;
}

static bool resolve(const Elf64_Sym *symbol, char **address) {
    const char *name = library.names + symbol->st_name;
    *address = symbol->st_shndx == SHN_UNDEF ? NULL : library.base + symbol->st_value;
    for (size_t i = 0; !*address && i < sizeof LIBC / sizeof *LIBC; i++)
        if (strcmp(LIBC[i].name, name) == 0) *address = LIBC[i].address;
    return *address || ELF64_ST_BIND(symbol->st_info) == STB_WEAK || fail(name, "this program has no such function");
}

static bool relocate(const Elf64_Rela *entry) {
    unsigned kind = ELF64_R_TYPE(entry->r_info);
    char *address = library.base;
    if (kind != RELATIVE && kind != ABSOLUTE && kind != DATA && kind != CALL)
        return fail("The library", "it has a kind of relocation that this program does not know");
    if (kind != RELATIVE && !resolve(&library.symbols[ELF64_R_SYM(entry->r_info)], &address)) return false;
    *(uintptr_t *)(library.base + entry->r_offset) = (uintptr_t)address + (uintptr_t)entry->r_addend;
    return true;
}

static bool protect(const Elf64_Phdr *segment) {
    char *start = library.base + segment->p_vaddr, *end = start + segment->p_memsz;
    start -= (uintptr_t)start % (uintptr_t)sysconf(_SC_PAGESIZE);
    int rights = PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) | (segment->p_flags & PF_X ? PROT_EXEC : 0);
    return mprotect(start, (size_t)(end - start), rights) == 0 || fail("The library's memory", strerror(errno));
}

#define EACH(item, first, count) for (__typeof__(*(first)) *item = (first); item < (first) + (count); item++)

static bool load(const char *file) {
    const Elf64_Ehdr *head = (const void *)file;
    const Elf64_Phdr *segments = (const void *)(file + head->e_phoff);
    const Elf64_Shdr *sections = (const void *)(file + head->e_shoff);
    size_t bytes = 0;
    EACH(it, segments, head->e_phnum)
        if (it->p_type == PT_LOAD) bytes = it->p_vaddr + it->p_memsz; /* The segments are sorted by address. */
    library.base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (library.base == MAP_FAILED) return fail("The library's memory", strerror(errno));
    EACH(it, segments, head->e_phnum)
        if (it->p_type == PT_LOAD) memcpy(library.base + it->p_vaddr, file + it->p_offset, it->p_filesz);
    EACH(it, sections, head->e_shnum) {
        if (it->sh_type != SHT_DYNSYM) continue;
        library.symbols = (const void *)(library.base + it->sh_addr);
        library.symbol_count = it->sh_size / sizeof(Elf64_Sym);
        library.names = library.base + sections[it->sh_link].sh_addr;
    }
    EACH(it, sections, head->e_shnum) {
        if (it->sh_type != SHT_RELA) continue;
        EACH(entry, (const Elf64_Rela *)(file + it->sh_offset), it->sh_size / sizeof(Elf64_Rela))
            if (!relocate(entry)) return false;
    }
    EACH(it, segments, head->e_phnum) /* Linux updates the instruction cache when a page becomes executable. */
        if (it->p_type == PT_LOAD && !protect(it)) return false;
    EACH(it, sections, head->e_shnum) {
        if (it->sh_type != SHT_INIT_ARRAY) continue;
        EACH(constructor, (void (**)(void))(library.base + it->sh_addr), it->sh_size / sizeof(void *)) (*constructor)();
    }
    return true;
}

static bool load_file(const char *path) {
    struct stat info;
    int descriptor = open(path, O_RDONLY);
    if (descriptor < 0 || fstat(descriptor, &info) != 0) return fail(path, strerror(errno));
    size_t bytes = (size_t)info.st_size;
    void *file = bytes < sizeof(Elf64_Ehdr) ? MAP_FAILED : mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
    close(descriptor);
    if (file == MAP_FAILED || !is_whole(file, bytes)) return fail(path, "it is no whole library for this machine");
    return load(file);
}

void *dlopen(const char *path, int flags) {
    (void)flags;
    return load_file(path) ? &library : NULL;
}

void *dlsym(void *restrict handle, const char *restrict name) {
    (void)handle;
    EACH(it, library.symbols, library.symbol_count)
        if (it->st_shndx != SHN_UNDEF && strcmp(library.names + it->st_name, name) == 0)
            return library.base + it->st_value;
    fail(name, "the library has no such function");
    return NULL;
}

char *dlerror(void) { return error; }
