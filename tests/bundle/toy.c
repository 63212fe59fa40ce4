/* What the compiler would generate for the model in toy.py. */
#include "kiln_program.h"

#include "toy.h"

enum { BATCH, LENGTH, FOUND };

static const char *look_up(void *const *args, const kiln_size *sizes, char *scratch, kiln_size task) {
    const float *table = args[0];
    const int64_t *ids = args[1];
    float *rows = args[2];
    if (ids[task] < 0 || ids[task] >= ROWS) return "an index is out of bounds";
    for (int i = 0; i < WIDTH; i++) rows[task * WIDTH + i] = table[ids[task] * WIDTH + i];
    return NULL;
}

typedef float row __attribute__((vector_size(WIDTH * sizeof(float))));

static const char *scale(void *const *args, const kiln_size *sizes, char *scratch, kiln_size task) {
    const row *rows = args[0];
    const float *x = args[1];
    float *y = args[2];
    *(volatile row *)scratch = rows[task] * x[task];
    for (int i = 0; i < WIDTH; i++) y[task * WIDTH + i] = ((volatile float *)scratch)[i];
    return NULL;
}

static void run(kiln_frame *frame) {
    kiln_size tokens = frame->sizes[BATCH] * frame->sizes[LENGTH], found = 0;
    void *table = (void *)(frame->weights + TABLE_OFFSET);
    kiln_launch(frame, look_up, tokens, (void *[]){table, frame->inputs[0], frame->arena}, "Gather 'look_up'");
    kiln_launch(frame, scale, tokens, (void *[]){frame->arena, frame->inputs[1], frame->outputs[0]}, "Mul 'scale'");
    const float *x = frame->inputs[1];
    for (kiln_size i = 0; i < tokens; i++)
        if (x[i] > 0) ((float *)frame->outputs[1])[found++] = x[i];
    frame->sizes[FOUND] = found;
}

static void shapes(const kiln_size *sizes, int learnt, int64_t *dimensions) {
    for (int port = 0; port < 3; port++) {
        *dimensions++ = sizes[BATCH];
        *dimensions++ = sizes[LENGTH];
    }
    *dimensions++ = WIDTH;
    *dimensions = learnt ? sizes[FOUND] : sizes[BATCH] * sizes[LENGTH];
}

const kiln_program kiln_compiled_program = {
    .input_count = 2,
    .output_count = 2,
    .dim_count = 2,
    .size_count = 3,
    .ports = (const kiln_port[]){{"ids", 7, 2, 0}, {"x", 1, 2, 0}, {"y", 1, 3, 0}, {"positive", 1, 1, 0}},
    .dims = (const kiln_dim[]){{"batch", 1, 4, 0, 0}, {"length", 0, 64, 0, 1}},
    .arena_bytes = ARENA_BYTES,
    .scratch_bytes = sizeof(row),
    .shapes = shapes,
    .run = run,
};
