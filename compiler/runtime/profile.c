/* Times the kernels of a profiled run. A kernel is charged all the time since the previous kernel ended. */
#include "kiln_runtime.h"

static double now(void) { return (double)kiln_nanoseconds(false) * 1e-9; }

void kiln_stopwatch_reset(const kiln_program *program, kiln_stopwatch *watch) {
    watch->runs = 0;
    for (int32_t i = 0; i < program->timer_count; i++) {
        const kiln_timer *timer = &program->timers[i];
        watch->timings[i] = (kiln_timing){.kernel = timer->kernel, .region = timer->region};
    }
}

void kiln_stopwatch_begin(kiln_stopwatch *watch) {
    watch->runs++;
    watch->last = now();
}

void kiln_stopwatch_lap(kiln_stopwatch *watch, int32_t timer) {
    double time = now();
    watch->timings[timer].launches++;
    watch->timings[timer].seconds += time - watch->last;
    watch->last = time;
}
