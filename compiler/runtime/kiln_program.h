/* The generated code and the runtime share these declarations. Nothing here is exported from the library. */
#ifndef KILN_PROGRAM_H
#define KILN_PROGRAM_H

#include <stdbool.h>

#include "kiln_backend.h"

/* The arena, each thread's scratch and every weight start at a multiple of this. The caller's tensors need not. */
#define KILN_ALIGNMENT 64

/* A call runs one task of a kernel. Tasks are independent, and any thread may run any of them. The call returns NULL,
   or a static message that says what is wrong with the data, such as an index out of bounds. */
typedef const char *kiln_kernel(void *const *args, const kiln_size *sizes, char *scratch, kiln_size task);

/* A library with open sizes keeps its buffers in blocks, and not in an arena. This run has `needed` so many bytes. */
typedef struct kiln_block {
    char *data;
    size_t capacity, needed;
} kiln_block;

/* A frame holds the state of one run. */
typedef struct kiln_frame {
    kiln_size *sizes; /* The inputs' named dimensions come first, and then the data-dependent sizes. */
    char *arena;
    const kiln_block *blocks;
    struct kiln_blocks *memory;
    struct kiln_state *state;
    const char *weights;
    void *const *inputs;
    void *const *outputs;
    const char *fault;      /* This is NULL until something fails. Only the first fault is kept. */
    const char *fault_site; /* This names the nodes in which the fault happened. */
    int32_t failure;        /* This is the status that the fault ends the run with, or 0 if the data is to blame. */
    struct kiln_poll *poll; /* This is NULL unless the caller may stop the run. */
    struct kiln_pool *pool;
    int32_t threads;
    int32_t is_backwards;         /* While it is set, each thread takes its tasks from the last to the first. */
    kiln_slot *own, *shared;      /* The context owns the first array of slots, and the model the second. */
    struct kiln_stopwatch *watch; /* This is NULL unless the run is profiled. */
    struct kiln_streams *streams; /* The context has a stream for each device, if the library uses any. */
} kiln_frame;

/* Runs the kernel's tasks 0 to `tasks - 1` and waits for them. After a fault it does nothing. */
void kiln_launch(kiln_frame *frame, kiln_kernel *kernel, kiln_size tasks, void *const *args, const char *site);

/* Makes a block, or each thread's scratch, hold at least `bytes`. A block may move, and keeps its contents if it does.
   If the run may not have that memory, or has failed before, these return false and leave a fault. */
bool kiln_reserve(kiln_frame *frame, int32_t block, double bytes, const char *site);
bool kiln_reserve_scratch(kiln_frame *frame, double bytes, const char *site);

/* Says that a growing state is about to be written from this position on, which the run must be able to undo. */
void kiln_overwrite(kiln_frame *frame, int32_t state, int64_t position, const char *site);

/* Runs a backend's routine. `backend` and `slot` are indices into the frame's slots. After a fault it does nothing. */
void kiln_invoke(kiln_frame *frame, kiln_routine *routine, int32_t backend, int32_t slot, void *const *args,
                 const kiln_size *sizes, const char *site);

void kiln_stopwatch_lap(struct kiln_stopwatch *watch, int32_t timer);

/* The generated code calls this after each kernel. A profiled run adds the elapsed time to the kernel's timer. */
static inline void kiln_lap(kiln_frame *frame, int32_t timer) {
    if (__builtin_expect(frame->watch != NULL, 0)) kiln_stopwatch_lap(frame->watch, timer);
}

static inline void kiln_fail(kiln_frame *frame, const char *fault, const char *site) {
    if (!frame->fault) {
        frame->fault = fault;
        frame->fault_site = site;
    }
}

/* A port is an input or an output of the model. */
typedef struct kiln_port {
    const char *name;
    int32_t dtype; /* The element types are numbered as in ONNX. */
    int32_t rank;
    int32_t lent; /* For an output whose size only a run knows, this is one more than its block. Otherwise it is 0. */
} kiln_port;

/* A named dimension has a range. A run reads its value from the given axis of the given input. */
typedef struct kiln_dim {
    const char *name;
    kiln_size min, max;
    int32_t input, axis;
} kiln_dim;

/* A state that has `lanes` grows in place along `axis`, and lies as [outer axes][capacity / lanes][inner axes][lanes].
   Any other is dense. With bounded sizes it takes at most `most_bytes`, which is otherwise 0. */
typedef struct kiln_kept {
    int32_t axis, lanes;
    uint64_t most_bytes;
    bool is_optional; /* An empty output then leaves the state as it was. */
    bool is_resident; /* It lies in a card's memory, and is then dense. */
} kiln_kept;

/* The capacity of a growing state is a number of blocks of so many positions. */
#define KILN_STATE_BLOCK 64

/* A profile has one timer for each kernel within each region. */
typedef struct kiln_timer {
    const char *kernel;
    int32_t region;
} kiln_timer;

typedef struct kiln_program {
    int32_t input_count, output_count, dim_count;
    int32_t size_count;     /* This is `dim_count` plus the number of data-dependent sizes. */
    const kiln_port *ports; /* The inputs come first, and then the outputs. */
    const kiln_dim *dims;
    int32_t slot_count, timer_count;
    const kiln_timer *timers;
    int32_t block_count;                 /* This is 0 unless sizes are open. The last block is the threads' scratch. */
    uint64_t arena_bytes, scratch_bytes; /* Each thread has its own scratch memory. */
    /* Writes the dimensions of every port, one after another, from the first `dim_count` sizes. A data-dependent
       dimension gets its upper bound, or -1 if it is open, unless `after_run` says that a run has filled it in. */
    void (*shapes)(const kiln_size *sizes, int after_run, int64_t *dimensions);
    void (*run)(kiln_frame *frame);
    int32_t state_count; /* The library keeps so many of the last inputs, and the last outputs feed them. */
    const kiln_kept *kept;
    int32_t blocks_slot; /* The kernels find the growing states' capacity at this index of the sizes, unless it is -1. */
    kiln_size least_blocks;
    /* Sets the sizes that only the state has to those of a first run, from the others. */
    void (*start)(kiln_size *sizes);
    bool uses_amx; /* A process may need the system's permission before it runs such a program. */
} kiln_program;

/* A library of several x86 levels has a further program for each lower level. */
extern const kiln_program kiln_compiled_program;

#endif
