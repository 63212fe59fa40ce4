/* The self-test on Windows. It starts without a compiler's C library, as windows_crt.c explains. */
#include "windows_text.h"

#include <corecrt_startup.h>
#include <errno.h>
#include <fcntl.h>
#include <io.h>

#include "selftest.h"

const char LIBRARY_PREFIX[] = "", LIBRARY_SUFFIX[] = ".dll";

static int narrow(const wchar_t *wide, char *text, int room) {
    return WideCharToMultiByte(CP_UTF8, 0, wide, -1, text, room, NULL, NULL);
}

bool find_own_path(char path[PATH_BYTES]) {
    static wchar_t wide[PATH_BYTES / 4];
    if (!GetModuleFileNameW(NULL, wide, sizeof wide / sizeof *wide) || !narrow(wide, path, PATH_BYTES)) return false;
    for (char *at = path; *at; at++) *at = *at == '\\' ? '/' : *at;
    return true;
}

/* Every file is binary, so that a line ends in the same way on every system. */
FILE *open_file(const char *path, const char *mode) {
    wchar_t *wide = wide_path(path);
    errno = EINVAL;
    FILE *file = wide ? _wfopen(wide, *mode == 'w' ? L"wb" : L"rb") : NULL;
    free(wide);
    return file;
}

static char error[PATH_BYTES];

static void *checked(void *found, const char *subject) {
    if (!found) snprintf(error, sizeof error, "%s: %s", subject, last_error_text().text);
    return found;
}

void *open_library(const char *path) {
    wchar_t *wide = wide_path(path);
    void *library = checked(wide ? LoadLibraryExW(wide, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS) : NULL, path);
    free(wide);
    return library;
}

void *find_function(void *library, const char *name) { return checked((void *)GetProcAddress(library, name), name); }

const char *library_error(void) { return error; }

double seconds(void) {
    LARGE_INTEGER count, frequency;
    QueryPerformanceCounter(&count);
    QueryPerformanceFrequency(&frequency);
    return (double)count.QuadPart / (double)frequency.QuadPart;
}

/* Wine runs the library's instructions on the CPU itself. */
bool is_emulated(void) { return false; }

static UINT callers_code_page;

/* The console outlives this program. What is still buffered is UTF-8, and must reach it first. */
static void restore_console(void) {
    fflush(NULL);
    SetConsoleOutputCP(callers_code_page);
}

void mainCRTStartup(void) {
    SetErrorMode(SEM_FAILCRITICALERRORS); /* A damaged library would otherwise open a dialogue box, and wait. */
    for (int descriptor = 0; descriptor < 3; descriptor++) _setmode(descriptor, _O_BINARY);
    if ((callers_code_page = GetConsoleOutputCP()) && SetConsoleOutputCP(CP_UTF8)) _crt_atexit(restore_console);
    char **argv = _configure_wide_argv(_crt_argv_unexpanded_arguments) ? NULL : calloc(__argc + 1, sizeof *argv);
    for (int i = 0; argv && i < __argc; i++) {
        const int bytes = narrow(__wargv[i], NULL, 0);
        if (!(argv[i] = malloc(bytes)) || !narrow(__wargv[i], argv[i], bytes)) argv = NULL;
    }
    if (!argv) fputs("selftest: There is no memory for the arguments.\n", stderr);
    exit(argv ? run_selftest(__argc, argv) : 1);
}
