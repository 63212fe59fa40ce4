/* A preloaded library that lets a CPU without AMX run a bundle's real AMX instructions.

   Each of them raises SIGILL. The handler decodes its bytes and does its work, as Intel's manual gives both, on registers
   that belong to the thread. It shares no code with the plain C of compiler/codegen/amx.c.in, and ends the process
   wherever a CPU or Linux would. It also stands in for Linux's permission, which AMX_ERRNO makes it refuse. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "AMX fault: %s\n", #condition), _Exit(70)))

typedef union {
    uint8_t u8[64];
    int8_t i8[64];
    uint16_t bf16[32];
    int32_t i32[16];
    float f32[16];
} row;

static __thread struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
} config;
static __thread row tmm[8][16];
static _Atomic int is_permitted, configured, products;

long intercept(long, long, long, long, long, long, long) __asm__("syscall");
long intercept(long number, long a, long b, long c, long d, long e, long f) {
    long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    if (number != SYS_arch_prctl) return real(number, a, b, c, d, e, f);
    REQUIRE(a == 0x1023 && b == 18);
    if (getenv("AMX_ERRNO")) return errno = atoi(getenv("AMX_ERRNO")), -1;
    real(number, a, b); /* A CPU that has AMX then runs the instructions itself. */
    is_permitted = 1;
    return 0;
}

/* The pool's workers would otherwise block SIGILL. */
int pthread_sigmask(int how, const sigset_t *set, sigset_t *old) { return 0; }

static float widened(uint16_t bits) {
    union { uint32_t bits; float value; } x = {(uint32_t)bits << 16};
    return x.value;
}

static void configure(const void *from) {
    configured += !config.palette;
    memcpy(&config, from, 64);
    memset(tmm, 0, sizeof tmm);
    REQUIRE(config.palette == 1 && !config.start_row && !memcmp(config.reserved, (char[14]){0}, 14));
    for (int t = 0; t < 16; t++)
        REQUIRE(config.rows[t] <= (t < 8 ? 16 : 0) && config.bytes[t] <= 64 && !config.rows[t] == !config.bytes[t]);
}

static row *valid(int t) {
    REQUIRE(is_permitted && config.palette && t < 8 && config.rows[t] && config.bytes[t] % 4 == 0);
    return tmm[t];
}

static void multiply(int is_float, int c, int a, int b) {
    row *sums = valid(c), *left = valid(a), *right = valid(b);
    REQUIRE(c != a && c != b && a != b);
    REQUIRE(config.rows[c] == config.rows[a] && config.bytes[c] == config.bytes[b]);
    REQUIRE(config.bytes[a] / 4 == config.rows[b]);
    products++;
    for (int m = 0; m < config.rows[c]; m++)
        for (int k = 0; k < config.rows[b]; k++)
            for (int n = 0; n < config.bytes[c] / 4; n++)
                for (int i = 0; i < (is_float ? 2 : 4); i++)
                    if (is_float) sums[m].f32[n] += widened(left[m].bf16[2 * k + i]) * widened(right[k].bf16[2 * n + i]);
                    else sums[m].i32[n] += left[m].u8[4 * k + i] * right[k].i8[4 * n + i];
}

static void emulate(int signal, siginfo_t *info, void *context) {
    static const int NUMBERED[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                   REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)registers[REG_RIP], *end = code + 5;
    REQUIRE(code[0] == 0xc4 && (code[1] & 0x1f) == 2 && !(code[2] & 0x84)); /* This is VEX.128.0F38.W0. */
    int high = ~code[1] >> 5 & 7, vvvv = ~code[2] >> 3 & 15, prefix = code[2] & 3;
    int mod = code[4] >> 6, reg = (code[4] >> 3 & 7) | (high & 4) << 1, rm = code[4] & 7;
    int sib = mod != 3 && rm == 4 ? *end++ : -1, base = sib < 0 ? rm : sib & 7, is_relative = mod == 0 && base == 5;
    int32_t displacement = 0;
    if (mod == 1) displacement = (int8_t)*end++;
    if (mod == 2 || is_relative) memcpy(&displacement, end, 4), end += 4;
    char *address = (is_relative ? (char *)end : (char *)registers[NUMBERED[base | (high & 1) << 3]]) + displacement;
    greg_t stride = sib < 0 ? 0 : registers[NUMBERED[(sib >> 3 & 7) | (high & 2) << 2]] << (sib >> 6);

    enum { NONE, P66, PF3, PF2 };
    if (code[3] == 0x49 && prefix == NONE && code[4] == 0xc0) configured -= config.palette, config.palette = 0;
    else if (code[3] == 0x49 && prefix == NONE && mod != 3 && reg == 0) configure(address);
    else if (code[3] == 0x4b && prefix == PF2 && sib >= 0)
        for (int r = 0; valid(reg), r < config.rows[reg]; r++) memcpy(&tmm[reg][r], address + r * stride, config.bytes[reg]);
    else if (code[3] == 0x4b && prefix == PF3 && sib >= 0)
        for (int r = 0; valid(reg), r < config.rows[reg]; r++) memcpy(address + r * stride, &tmm[reg][r], config.bytes[reg]);
    else if (code[3] == 0x5e && prefix == P66 && mod == 3) multiply(0, reg, rm, vvvv);
    else if (code[3] == 0x5c && prefix == PF3 && mod == 3) multiply(1, reg, rm, vvvv);
    else REQUIRE(!"the instruction is known");
    registers[REG_RIP] = (greg_t)end;
}

__attribute__((constructor)) static void start(void) {
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, NULL);
}

__attribute__((destructor)) static void finish(void) {
    fprintf(stderr, "AMX: %d products, %d threads left configured, permitted %d\n", products, configured, is_permitted);
}
