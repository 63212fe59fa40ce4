/* What a backend's C may use. Later versions may add fields at the end of `kiln_call`. */
#ifndef KILN_BACKEND_H
#define KILN_BACKEND_H

#include <stddef.h>
#include <stdint.h>

/* A size, an index or an offset. WebAssembly has short addresses, but computes with 64 bits as well as any CPU. */
#ifdef __wasm32__
typedef int64_t kiln_size;
typedef uint64_t kiln_unsigned_size;
#else
typedef ptrdiff_t kiln_size;
typedef size_t kiln_unsigned_size;
#endif

/* A place to keep something between runs. It starts as zeros. When its context or model is freed, a `value` that is
   set is given to `release`. */
typedef struct kiln_slot {
    void *_Atomic value;
    void (*_Atomic release)(void *value);
} kiln_slot;

/* One call of a routine. Any thread may make it. Several contexts may be using a shared slot at once, and the process
   may fork at any time, so fill one by compare-and-swap and not under a lock. */
typedef struct kiln_call {
    void *const *args;         /* The routine's inputs, then its outputs. Each is aligned to its element. */
    const kiln_size *sizes;    /* The routine's sizes, in this run. */
    int32_t threads;           /* How many it may use, the calling one included. */
    kiln_slot *own;            /* For this place in the model, in this context. */
    kiln_slot *shared;         /* For this place in the model, in all contexts. */
    kiln_slot *backend_own;    /* For all of the backend's routines, in this context. It is released after `own`. */
    kiln_slot *backend_shared; /* For all of them, in all contexts. It is released last. */
} kiln_call;

/* The result is NULL, or a static message that says what failed. */
typedef const char *kiln_routine(const kiln_call *call);

#endif
