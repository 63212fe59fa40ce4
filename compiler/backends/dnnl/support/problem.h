/* A routine of the dnnl backend fills in a `problem`, which describes one oneDNN primitive on dense float32 tensors. */
#ifndef KILN_DNNL_PROBLEM_H
#define KILN_DNNL_PROBLEM_H

#include <math.h>
#include <stdbool.h>

#include "kiln_backend.h"
#include "oneapi/dnnl/dnnl.h"

enum { MAX_TENSORS = 8, MAX_POST_OPS = 5 };

/* The role of the tensor that a post-op adds. */
#define ADDEND(post_op) (DNNL_ARG_ATTR_MULTIPLE_POST_OP(post_op) | DNNL_ARG_SRC_1)

/* Whether and when the weights are copied into the layout that the primitive prefers. */
typedef enum packing { AS_GIVEN, PACKED_ONCE, PACKED_EACH_RUN } packing;

typedef struct tensor {
    int role; /* DNNL_ARG_SRC or the like. 0 ends the list. */
    void *data;
    const char *order; /* A letter for each axis, outermost first, as in oneDNN's tags: "acdb" is NHWC. */
    dnnl_dims_t dims;
} tensor;

typedef struct post_op {
    dnnl_primitive_kind_t kind; /* dnnl_sum, dnnl_binary, which adds, or dnnl_eltwise. 0 ends the list. */
    dnnl_alg_kind_t algorithm;
    float alpha, beta;
} post_op;

typedef struct problem {
    dnnl_primitive_kind_t kind;
    dnnl_alg_kind_t algorithm;
    float alpha, beta, epsilon;
    bool clamps; /* Whether the result is then held between `low` and `high`. */
    float low, high;
    dnnl_dims_t kernel, strides, gaps, before, after; /* A gap is a dilation less one. */
    packing weights;
    tensor tensors[MAX_TENSORS + 1];
    post_op post_ops[MAX_POST_OPS + 1];
    int size_count; /* The length of `call->sizes`. Only those sizes and the tensors' data may differ between runs. */
} problem;

/* run.c defines this. Like a routine, it returns NULL or an error message. */
const char *kiln_dnnl_run(const kiln_call *call, const problem *p);

/* describe.c defines these. The caller must destroy the description in `made`. */
dnnl_status_t kiln_dnnl_describe(dnnl_primitive_desc_t *made, const problem *p, dnnl_engine_t engine);
dnnl_status_t kiln_dnnl_describe_packing(dnnl_primitive_desc_t *made, const problem *p, const_dnnl_memory_desc_t packed,
                                         dnnl_engine_t engine);

/* repair.c defines this. It runs after every primitive. */
void kiln_dnnl_repair(const problem *p);

#define TRY(attempt)                             \
    do {                                         \
        const dnnl_status_t failure = (attempt); \
        if (failure) return failure;             \
    } while (0)

#endif
