/* This file is a shared library of its own, which is never unloaded. A bundle that uses OpenMP's threads carries it.

   A forked child would wait for ever for threads that it does not have, so a handler ends them before each fork. The
   threads may outlive the model that started them, and so that handler cannot be in the model's library. */
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>

#define PAUSE_HARD 2 /* omp_pause_hard */

static int (*_Atomic pause_all)(int kind);
static int error;

__attribute__((visibility("default"))) void kiln_end_openmp_threads(void) { pause_all(PAUSE_HARD); }

static void register_handler(void) { error = pthread_atfork(kiln_end_openmp_threads, NULL, NULL); }

/* Installs the handler, and returns 0 or an errno. `pause` is omp_pause_resource_all, which must stay loaded too. */
__attribute__((visibility("default"))) int kiln_guard_forks(int (*pause)(int kind)) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pause_all = pause;
    pthread_once(&once, register_handler);
    return error;
}
