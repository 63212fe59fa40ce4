/* Computes again the few results that oneDNN gets wrong, and clamps those that ask for it. oneDNN's maxima, minima and
   clamps are single instructions that drop a NaN, and its Exp and Gelu go wrong near the ends of the range. */
#include <dlfcn.h>
#include <float.h>
#include <stdatomic.h>
#include <string.h>

#include "problem.h"

enum { CHUNK = 1 << 14 }; /* Elements that a thread takes at a time. */

/* A pass over the elements of `x`. It calls `repair` on each chunk, or without that, searches as `any_outside` does. */
typedef struct pass {
    const problem *p;
    const tensor *x;
    void (*repair)(const problem *p, dnnl_dim_t first, dnnl_dim_t end);
    float low, high;
    _Atomic dnnl_dim_t next;
    _Atomic bool found;
} pass;

static const tensor *in_role(const problem *p, int role) {
    const tensor *each = p->tensors;
    while (each->role != role) each++;
    return each;
}

static float *data_of(const problem *p, int role) { return in_role(p, role)->data; }

static dnnl_dim_t count_of(const tensor *x) {
    dnnl_dim_t count = 1;
    for (int axis = 0; x->order[axis]; axis++) count *= x->dims[axis];
    return count;
}

/* Fills `place` with the index, along each axis, of the element at `offset`. */
static void locate(const tensor *x, dnnl_dim_t offset, dnnl_dims_t place) {
    for (int position = (int)strlen(x->order); position-- > 0;) {
        const int axis = x->order[position] - 'a';
        place[axis] = offset % x->dims[axis];
        offset /= x->dims[axis];
    }
}

/* Whether an element is NaN or lies outside these bounds. */
static bool any_outside(const float *x, dnnl_dim_t first, dnnl_dim_t end, float low, float high) {
    int found = 0;
    for (dnnl_dim_t i = first; i < end; i++) found |= !(x[i] >= low) | (x[i] > high);
    return found;
}

static void take_chunks(void *argument) {
    pass *it = argument;
    for (dnnl_dim_t first, count = count_of(it->x); (first = atomic_fetch_add(&it->next, CHUNK)) < count;) {
        const dnnl_dim_t end = count - first < CHUNK ? count : first + CHUNK;
        if (it->repair) it->repair(it->p, first, end);
        else if (any_outside(it->x->data, first, end, it->low, it->high)) it->found = true;
    }
}

/* Runs a pass on OpenMP's threads, which oneDNN has just used. The runtime has opened their library. */
static bool run_pass(pass *it) {
    static void (*_Atomic parallel)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
    if (!parallel) parallel = dlsym(dlopen("libgomp.so.1", RTLD_NOW), "GOMP_parallel");
    if (parallel && count_of(it->x) > CHUNK) parallel(take_chunks, it, 0, 0);
    else take_chunks(it);
    return it->found;
}

static void repair_result(const problem *p, void (*repair)(const problem *, dnnl_dim_t, dnnl_dim_t)) {
    run_pass(&(pass){.p = p, .x = in_role(p, DNNL_ARG_DST), .repair = repair});
}

static bool has_nan_or_outside(const problem *p, int role, float low, float high) {
    return run_pass(&(pass){.x = in_role(p, role), .low = low, .high = high});
}

static bool has_nan(const problem *p, int role) { return has_nan_or_outside(p, role, -INFINITY, INFINITY); }

static void clamp(const problem *p, dnnl_dim_t first, dnnl_dim_t end) {
    float *y = data_of(p, DNNL_ARG_DST);
    const float low = p->low, high = p->high;
    for (dnnl_dim_t i = first; i < end; i++) {
        const float above = y[i] < low ? low : y[i];
        y[i] = high < above ? high : above;
    }
}

static void repair_exp(const problem *p, dnnl_dim_t first, dnnl_dim_t end) {
    const float *x = data_of(p, DNNL_ARG_SRC);
    float *y = data_of(p, DNNL_ARG_DST);
    if (!any_outside(x, first, end, -80, 80)) return;
    for (dnnl_dim_t i = first; i < end; i++) y[i] = fabsf(x[i]) <= 80 ? y[i] : expf(x[i]);
}

static void repair_gelu(const problem *p, dnnl_dim_t first, dnnl_dim_t end) {
    const float *x = data_of(p, DNNL_ARG_SRC);
    float *y = data_of(p, DNNL_ARG_DST);
    for (dnnl_dim_t i = first; i < end; i++) y[i] = x[i] > 1e9f ? x[i] : y[i];
}

/* Makes a result of Min or Max NaN if an operand is. Only the second operand is broadcast, along its axes of size 1. */
static void spread_nans(const problem *p, dnnl_dim_t first, dnnl_dim_t end) {
    const tensor *a = in_role(p, DNNL_ARG_SRC), *b = in_role(p, DNNL_ARG_SRC_1);
    float *y = data_of(p, DNNL_ARG_DST);
    for (dnnl_dim_t i = first; i < end; i++) {
        dnnl_dims_t place;
        dnnl_dim_t at = 0;
        locate(a, i, place);
        for (int axis = 0; b->order[axis]; axis++) at = at * b->dims[axis] + place[axis] % b->dims[axis];
        if (isnan(((const float *)a->data)[i]) || isnan(((const float *)b->data)[at])) y[i] = NAN;
    }
}

/* Returns the maximum in the window of the result at `place`. `at` is the offset from the axes before `axis`. */
static float largest(const problem *p, const tensor *x, const dnnl_dim_t *place, int axis, dnnl_dim_t at) {
    if (!x->order[2 + axis]) return ((const float *)x->data)[at * x->dims[1] + place[1]];
    const dnnl_dim_t extent = x->dims[2 + axis], start = place[2 + axis] * p->strides[axis] - p->before[axis];
    float top = -INFINITY;
    for (dnnl_dim_t i = start < 0 ? 0 : start; i < start + p->kernel[axis] && i < extent; i++) {
        const float value = largest(p, x, place, axis + 1, at * extent + i);
        if (value > top || isnan(value)) top = value;
    }
    return top;
}

static void repair_maxima(const problem *p, dnnl_dim_t first, dnnl_dim_t end) {
    const tensor *x = in_role(p, DNNL_ARG_SRC), *y = in_role(p, DNNL_ARG_DST);
    for (dnnl_dim_t i = first; i < end; i++) {
        dnnl_dims_t place;
        locate(y, i, place);
        ((float *)y->data)[i] = largest(p, x, place, 0, place[0]);
    }
}

/* A NaN or plus infinity in a row of Softmax makes the whole row NaN, and not only its own place. */
static void spoil_rows(const problem *p) {
    const tensor *y = in_role(p, DNNL_ARG_DST);
    for (dnnl_dim_t first = 0, length = y->dims[1]; first < count_of(y); first += length)
        if (any_outside(data_of(p, DNNL_ARG_SRC), first, first + length, -INFINITY, FLT_MAX))
            for (dnnl_dim_t i = first; i < first + length; i++) ((float *)y->data)[i] = NAN;
}

/* The logarithm of a near certainty, which is a small loss, is lost in the rounding of a sum near 1. The other
   probabilities are accurate, and say how far from 1 it is. */
static void repair_certainties(const tensor *y) {
    const dnnl_dim_t length = y->dims[1];
    for (float *row = y->data, *end = row + y->dims[0] * length; row < end; row += length) {
        dnnl_dim_t top = 0;
        while (top < length && !(row[top] > -0.05f)) top++;
        if (top == length) continue;
        double others = 0;
        for (dnnl_dim_t i = 0; i < length; i++) others += i == top ? 0 : expf(row[i]);
        row[top] = (float)log1p(-others);
    }
}

void kiln_dnnl_repair(const problem *p) {
    if (p->clamps) repair_result(p, clamp);
    switch (p->algorithm) {
    case dnnl_eltwise_exp: repair_result(p, repair_exp); break;
    case dnnl_eltwise_gelu_erf: repair_result(p, repair_gelu); break;
    case dnnl_binary_max:
    case dnnl_binary_min:
        if (has_nan(p, DNNL_ARG_SRC) || has_nan(p, DNNL_ARG_SRC_1)) repair_result(p, spread_nans);
        break;
    case dnnl_pooling_max: /* oneDNN starts from the lowest finite number, and gives it for a window of -INFINITY. */
        if (has_nan_or_outside(p, DNNL_ARG_SRC, -FLT_MAX, INFINITY)) repair_result(p, repair_maxima);
        break;
    case dnnl_softmax_log: repair_certainties(in_role(p, DNNL_ARG_DST)); __attribute__((fallthrough));
    case dnnl_softmax_accurate:
        if (has_nan_or_outside(p, DNNL_ARG_SRC, -INFINITY, FLT_MAX)) spoil_rows(p);
        break;
    default: break;
    }
}
