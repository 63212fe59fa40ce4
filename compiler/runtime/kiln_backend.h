/* This header is all that a backend's C may use. Later versions may add fields at the end of `kiln_call`. */
#ifndef KILN_BACKEND_H
#define KILN_BACKEND_H

#include <stddef.h>
#include <stdint.h>

/* This type holds a size, an index or an offset. wasm32 has 32-bit addresses, but its 64-bit arithmetic is fast. */
#ifdef __wasm32__
typedef int64_t kiln_size;
typedef uint64_t kiln_unsigned_size;
#else
typedef ptrdiff_t kiln_size;
typedef size_t kiln_unsigned_size;
#endif

/* A slot keeps a routine's state between runs. It starts as zeros. When the context or model that owns the slot is
   freed, a `value` that is not NULL is passed to `release`. */
typedef struct kiln_slot {
    void *_Atomic value;
    void (*_Atomic release)(void *value);
} kiln_slot;

/* These are the arguments of a routine, which any thread may call. Several contexts may be using a shared slot at once,
   and the process may fork at any time, so fill such a slot by compare-and-swap and not under a lock. */
typedef struct kiln_call {
    void *const *args;         /* The routine's inputs, then its outputs. Each is aligned to its element. */
    const kiln_size *sizes;    /* The values that the routine's sizes have in this run. */
    int32_t threads;           /* The number of threads that the routine may use, the calling one included. */
    kiln_slot *own;            /* The slot of this call site, in this context. */
    kiln_slot *shared;         /* The slot of this call site, shared by all contexts. */
    kiln_slot *backend_own;    /* The slot of all the backend's routines, in this context. It outlives `own`. */
    kiln_slot *backend_shared; /* The slot of all the backend's routines, in all contexts. It is released last. */
} kiln_call;

/* A routine returns NULL, or a static message that says what failed. */
typedef const char *kiln_routine(const kiln_call *call);

#endif
