/* Makes GNU OpenMP's threads the pool's team, in a library whose backend computes on those threads.

   Two sets of threads would each spin while the other works, so such a library starts no threads of its own. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>

#include "kiln_runtime.h"

/* These are in fork_guard.c. The first ends the calling thread's team; the next parallel region starts a new one. */
void kiln_end_openmp_threads(void);
int kiln_guard_forks(int (*pause)(int kind));

static struct {
    void (*GOMP_parallel)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
    int (*omp_get_thread_num)(void), (*omp_get_max_threads)(void), (*omp_get_dynamic)(void);
    int (*omp_get_thread_limit)(void), (*omp_get_max_active_levels)(void), (*omp_in_parallel)(void);
    void (*omp_set_num_threads)(int), (*omp_set_dynamic)(int);
    int (*omp_pause_resource_all)(int kind);
} gomp;

static bool is_open;

#define FIND(function) (gomp.function = dlsym(library, #function))

/* libgomp is never unloaded, since its threads may outlive this library. */
static void find_openmp(void) {
    void *library = dlopen("libgomp.so.1", RTLD_NOW | RTLD_NODELETE);
    is_open = library && FIND(GOMP_parallel) && FIND(omp_get_thread_num) && FIND(omp_get_max_threads) &&
              FIND(omp_get_dynamic) && FIND(omp_get_thread_limit) && FIND(omp_get_max_active_levels) &&
              FIND(omp_in_parallel) && FIND(omp_set_num_threads) && FIND(omp_set_dynamic) &&
              FIND(omp_pause_resource_all) && kiln_guard_forks(gomp.omp_pause_resource_all) == 0;
}

static kiln_status open_team(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_openmp);
    return is_open ? KILN_OK : kiln_refuse(KILN_BACKEND_FAILED, "This library needs libgomp.so.1 of GCC 9 or later.");
}

/* A backend may divide its work by `frame->threads`, and would leave out the share of a thread that never starts. So
   that count is lowered to one that OpenMP is sure to grant. */
static void lend(kiln_frame *frame, void (*run)(kiln_frame *)) {
    const int callers_threads = gomp.omp_get_max_threads(), callers_dynamic = gomp.omp_get_dynamic();
    const int most = gomp.omp_in_parallel() || gomp.omp_get_max_active_levels() < 1 ? 1 : gomp.omp_get_thread_limit();
    if (frame->threads > most) frame->threads = most;
    gomp.omp_set_dynamic(0);
    gomp.omp_set_num_threads(frame->threads);
    run(frame);
    gomp.omp_set_num_threads(callers_threads);
    gomp.omp_set_dynamic(callers_dynamic);
}

typedef struct closure {
    kiln_work *work;
    kiln_pool *pool;
} closure;

static void invoke(void *argument) {
    const closure *given = argument;
    given->work(given->pool, (size_t)gomp.omp_get_thread_num());
}

static void parallel(kiln_work *work, kiln_pool *pool) { gomp.GOMP_parallel(invoke, &(closure){work, pool}, 0, 0); }

const kiln_team kiln_openmp_team = {open_team, lend, parallel, kiln_end_openmp_threads};
