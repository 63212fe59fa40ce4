/* The few functions that compiled C may call and that the Universal C Runtime of Windows does not export.

   A compiler for Windows links them in from a C library of its own, which zig would take minutes to build on each new
   machine. With this file in its place, our binaries link against nothing but the system's DLLs. */
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

/* A stack grows only when its guard page is touched. So a function whose frame is larger than a page first calls this,
   with the frame's size in rax. It touches each page of the frame in turn, and must keep every register. */
__asm__(".text\n"
        ".globl ___chkstk_ms\n"
        "___chkstk_ms:\n"
        "    push %rax\n"
        "    push %rcx\n"
        "    mov %rsp, %rcx\n"
        "1:  sub $4096, %rcx\n"
        "    cmpb $0, (%rcx)\n"
        "    sub $4096, %rax\n"
        "    jg 1b\n"
        "    pop %rcx\n"
        "    pop %rax\n"
        "    ret\n");

/* The compiler calls these in place of other functions. `volatile` keeps it from doing so in their own bodies. */

void sincos(double x, double *sine, double *cosine) { *sine = sin(x), *cosine = cos(*(volatile double *)&x); }

void sincosf(float x, float *sine, float *cosine) { *sine = sinf(x), *cosine = cosf(*(volatile float *)&x); }

float ldexpf(float x, int exponent) { return (float)ldexp((volatile double){x}, exponent); }

int vsnprintf(char *text, size_t room, const char *format, va_list arguments) {
    return __stdio_common_vsprintf(_CRT_INTERNAL_PRINTF_STANDARD_SNPRINTF_BEHAVIOR, text, room, format, NULL, arguments);
}

int vfprintf(FILE *file, const char *format, va_list arguments) {
    return __stdio_common_vfprintf(0, file, format, NULL, arguments);
}

#define WITH_ARGUMENTS(call)     \
    va_list arguments;           \
    va_start(arguments, format); \
    const int length = call;     \
    va_end(arguments);           \
    return length

int snprintf(char *text, size_t room, const char *format, ...) {
    WITH_ARGUMENTS(vsnprintf(text, room, format, arguments));
}

int fprintf(FILE *file, const char *format, ...) { WITH_ARGUMENTS(vfprintf(file, format, arguments)); }

int printf(const char *format, ...) { WITH_ARGUMENTS(vfprintf(stdout, format, arguments)); }
