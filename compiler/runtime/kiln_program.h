/* What the generated code and the runtime share. Nothing here is exported from the library. */
#ifndef KILN_PROGRAM_H
#define KILN_PROGRAM_H

#include "kiln_backend.h"

/* The arena, each thread's scratch and every weight start at a multiple of this. The caller's tensors need not. */
#define KILN_ALIGNMENT 64

/* One task of a kernel. Tasks are independent, and any thread may run any of them. The result is NULL, or a
   static message that says what is wrong with the data, such as an index out of bounds. */
typedef const char *kiln_kernel(void *const *args, const kiln_size *sizes, char *scratch, kiln_size task);

/* The state of one run. */
typedef struct kiln_frame {
    kiln_size *sizes; /* The inputs' named dimensions, then those that the run learns. */
    char *arena;
    const char *weights;
    void *const *inputs;
    void *const *outputs;
    const char *fault;      /* NULL until something fails; the first fault stays. */
    const char *fault_site; /* The node that it happened in. */
    int backend_failed;     /* Whether it is a routine's. */
    struct kiln_pool *pool;
    int32_t threads;
    kiln_slot *own, *shared;      /* The context's and the model's. */
    struct kiln_stopwatch *watch; /* NULL unless the run is profiled. */
    struct kiln_streams *streams; /* The context's share of the devices, if the library has any. */
} kiln_frame;

/* Runs tasks 0 to `tasks - 1` and waits for them. After a fault it does nothing. */
void kiln_launch(kiln_frame *frame, kiln_kernel *kernel, kiln_size tasks, void *const *args, const char *site);

/* Runs a backend's routine, with the slots of these numbers. After a fault it does nothing. */
void kiln_invoke(kiln_frame *frame, kiln_routine *routine, int32_t backend, int32_t slot, void *const *args,
                 const kiln_size *sizes, const char *site);

void kiln_stopwatch_lap(struct kiln_stopwatch *watch, int32_t timer);

/* Follows each kernel. */
static inline void kiln_lap(kiln_frame *frame, int32_t timer) {
    if (__builtin_expect(frame->watch != NULL, 0)) kiln_stopwatch_lap(frame->watch, timer);
}

static inline void kiln_fail(kiln_frame *frame, const char *fault, const char *site) {
    if (!frame->fault) {
        frame->fault = fault;
        frame->fault_site = site;
    }
}

/* An input or an output. */
typedef struct kiln_port {
    const char *name;
    int32_t dtype; /* As ONNX numbers them. */
    int32_t rank;
} kiln_port;

/* A named dimension: its range, and where among the inputs a run reads it. */
typedef struct kiln_dim {
    const char *name;
    kiln_size min, max;
    int32_t input, axis;
} kiln_dim;

/* A kernel in a region. */
typedef struct kiln_timer {
    const char *kernel;
    int32_t region;
} kiln_timer;

typedef struct kiln_program {
    int32_t input_count, output_count, dim_count;
    int32_t size_count;     /* The length of `sizes`: `dim_count`, and then the learnt ones. */
    const kiln_port *ports; /* The inputs, then the outputs. */
    const kiln_dim *dims;
    int32_t slot_count, timer_count;
    const kiln_timer *timers;
    uint64_t arena_bytes, scratch_bytes; /* Scratch is per thread. */
    /* Writes the dimensions of every port, one after another, from the first `dim_count` sizes. A dimension that
       depends on data gets its bound, unless `learnt` says that a run has filled in the other sizes. */
    void (*shapes)(const kiln_size *sizes, int learnt, int64_t *dimensions);
    void (*run)(kiln_frame *frame);
} kiln_program;

/* A library of several x86 levels has further ones, for the lower levels. */
extern const kiln_program kiln_compiled_program;

#endif
