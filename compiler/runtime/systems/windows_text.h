/* Converts between our text, which is UTF-8 on every system, and the UTF-16 of Windows. */
#ifndef KILN_WINDOWS_TEXT_H
#define KILN_WINDOWS_TEXT_H

#define WIN32_LEAN_AND_MEAN
#undef _WIN32_WINNT
#define _WIN32_WINNT 0x0A00 /* This selects the declarations of Windows 10. */
#include <stdlib.h>
#include <string.h>
#include <windows.h>

/* Without this prefix, a path is limited to MAX_PATH characters. With it, Windows takes the path as it stands. */
#define VERBATIM L"\\\\?\\"
#define VERBATIM_SHARE L"\\\\?\\UNC\\"

/* Returns the path, absolute and of any length, in memory to `free`. If it returns NULL, GetLastError says why. */
static inline wchar_t *wide_path(const char *path) {
    const int length = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, NULL, 0);
    wchar_t *given = length ? malloc((size_t)length * sizeof *given) : NULL;
    if (!given) return NULL;
    MultiByteToWideChar(CP_UTF8, 0, path, -1, given, length);
    for (wchar_t *at = given; *at; at++) *at = *at == L'/' ? L'\\' : *at;
    if (wcsncmp(given, VERBATIM, wcslen(VERBATIM)) == 0) return given;

    const DWORD room = GetFullPathNameW(given, 0, NULL, NULL);
    wchar_t *full = room ? malloc((room + wcslen(VERBATIM_SHARE)) * sizeof *full) : NULL;
    const DWORD used = full ? GetFullPathNameW(given, room, full, NULL) : 0;
    free(given);
    if (!used || used >= room) { /* Another thread may have changed the current folder between the two calls. */
        free(full);
        return NULL;
    }
    if (used < MAX_PATH) return full;
    const size_t skipped = full[0] == L'\\' ? 2 : 0; /* The prefix takes the place of a share's two backslashes. */
    const wchar_t *prefix = skipped ? VERBATIM_SHARE : VERBATIM;
    memmove(full + wcslen(prefix), full + skipped, (used + 1 - skipped) * sizeof *full);
    return memcpy(full, prefix, wcslen(prefix) * sizeof *full);
}

typedef struct error_text {
    char text[768];
} error_text;

/* Returns the system's words for this thread's last error, without their full stop. */
static inline error_text last_error_text(void) {
    const DWORD flags = FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK;
    wchar_t words[sizeof(error_text) / 3]; /* A unit of UTF-16 takes at most three bytes in UTF-8. */
    DWORD length = FormatMessageW(flags, NULL, GetLastError(), 0, words, sizeof words / sizeof *words, NULL);
    while (length && (words[length - 1] <= L' ' || words[length - 1] == L'.')) length--;
    if (!length) return (error_text){"Windows gives no reason"};
    error_text found = {""};
    WideCharToMultiByte(CP_UTF8, 0, words, (int)length, found.text, sizeof found.text - 1, NULL, NULL);
    return found;
}

#endif
