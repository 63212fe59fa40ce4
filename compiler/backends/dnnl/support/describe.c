/* Turns a problem into oneDNN's description of a primitive. */
#include <stdbool.h>
#include <string.h>

#include "problem.h"

/* The objects that a description is made from. oneDNN copies them, so they are destroyed afterwards. */
typedef struct parts {
    const problem *p;
    dnnl_memory_desc_t layouts[MAX_TENSORS];
    dnnl_post_ops_t post_ops;
    dnnl_primitive_attr_t attr;
} parts;

static void discard(parts *made) {
    for (int i = 0; i < MAX_TENSORS; i++) dnnl_memory_desc_destroy(made->layouts[i]);
    dnnl_post_ops_destroy(made->post_ops);
    dnnl_primitive_attr_destroy(made->attr);
}

/* Returns the layout of the tensor that has the role, or NULL if there is none. */
static const_dnnl_memory_desc_t layout(const parts *made, int role) {
    for (int i = 0; made->p->tensors[i].role; i++)
        if (made->p->tensors[i].role == role) return made->layouts[i];
    return NULL;
}

static dnnl_status_t lay_out(dnnl_memory_desc_t *made, const tensor *t, packing how) {
    const int rank = (int)strlen(t->order);
    if (how != AS_GIVEN) return dnnl_memory_desc_create_with_tag(made, rank, t->dims, dnnl_f32, dnnl_format_tag_any);
    dnnl_dims_t strides;
    dnnl_dim_t stride = 1;
    for (int i = rank; i-- > 0;) {
        strides[t->order[i] - 'a'] = stride;
        stride *= t->dims[t->order[i] - 'a'];
    }
    return dnnl_memory_desc_create_with_strides(made, rank, t->dims, dnnl_f32, strides);
}

static dnnl_status_t append(parts *made, int position) {
    const post_op *op = &made->p->post_ops[position];
    switch (op->kind) {
    case dnnl_sum: return dnnl_post_ops_append_sum(made->post_ops, 1, 0, dnnl_data_type_undef);
    case dnnl_binary: return dnnl_post_ops_append_binary(made->post_ops, op->algorithm, layout(made, ADDEND(position)));
    default: return dnnl_post_ops_append_eltwise(made->post_ops, op->algorithm, op->alpha, op->beta);
    }
}

static dnnl_status_t gather(parts *made, packing weights) {
    const tensor *tensors = made->p->tensors;
    for (int i = 0; tensors[i].role; i++)
        TRY(lay_out(&made->layouts[i], &tensors[i], tensors[i].role == DNNL_ARG_WEIGHTS ? weights : AS_GIVEN));
    TRY(dnnl_primitive_attr_create(&made->attr));
    /* By default a scratchpad ties the primitive to this thread, and the environment decides the precision. */
    TRY(dnnl_primitive_attr_set_scratchpad_mode(made->attr, dnnl_scratchpad_mode_user));
    return dnnl_primitive_attr_set_fpmath_mode(made->attr, dnnl_fpmath_mode_strict);
}

static dnnl_status_t attach_post_ops(parts *made) {
    TRY(dnnl_post_ops_create(&made->post_ops));
    for (int i = 0; made->p->post_ops[i].kind; i++) TRY(append(made, i));
    return dnnl_primitive_attr_set_post_ops(made->attr, made->post_ops);
}

static dnnl_status_t create(dnnl_primitive_desc_t *made, const parts *from, dnnl_engine_t engine) {
    const problem *p = from->p;
    const_dnnl_primitive_attr_t attr = from->attr;
    const_dnnl_memory_desc_t x = layout(from, DNNL_ARG_SRC), y = layout(from, DNNL_ARG_DST);
    const_dnnl_memory_desc_t w = layout(from, DNNL_ARG_WEIGHTS), b = layout(from, DNNL_ARG_BIAS);
    const_dnnl_memory_desc_t mean = layout(from, DNNL_ARG_MEAN);
    const dnnl_prop_kind_t inference = dnnl_forward_inference;
    const unsigned affine = dnnl_use_scale | (layout(from, DNNL_ARG_SHIFT) ? dnnl_use_shift : 0);

    switch (p->kind) {
    case dnnl_reorder: return dnnl_reorder_primitive_desc_create(made, x, engine, y, engine, attr);
    case dnnl_matmul: return dnnl_matmul_primitive_desc_create(made, engine, x, w, b, y, attr);
    case dnnl_prelu: return dnnl_prelu_forward_primitive_desc_create(made, engine, inference, x, w, y, attr);
    case dnnl_binary:
        return dnnl_binary_primitive_desc_create(made, engine, p->algorithm, x, layout(from, DNNL_ARG_SRC_1), y, attr);
    case dnnl_eltwise:
        return dnnl_eltwise_forward_primitive_desc_create(made, engine, inference, p->algorithm, x, y, p->alpha,
                                                          p->beta, attr);
    case dnnl_convolution:
        return dnnl_convolution_forward_primitive_desc_create(made, engine, inference, p->algorithm, x, w, b, y,
                                                              p->strides, p->gaps, p->before, p->after, attr);
    case dnnl_deconvolution:
        return dnnl_deconvolution_forward_primitive_desc_create(made, engine, inference, p->algorithm, x, w, b, y,
                                                                p->strides, p->gaps, p->before, p->after, attr);
    case dnnl_pooling:
        return dnnl_pooling_forward_primitive_desc_create(made, engine, inference, p->algorithm, x, y, p->strides,
                                                          p->kernel, p->gaps, p->before, p->after, attr);
    case dnnl_softmax:
        return dnnl_softmax_forward_primitive_desc_create(made, engine, inference, p->algorithm, x, y, 1, attr);
    case dnnl_batch_normalization:
        return dnnl_batch_normalization_forward_primitive_desc_create(made, engine, inference, x, y, p->epsilon,
                                                                      affine | dnnl_use_global_stats, attr);
    case dnnl_layer_normalization: /* It gives its statistics only in training. */
        return dnnl_layer_normalization_forward_primitive_desc_create(
            made, engine, mean ? dnnl_forward_training : inference, x, y, mean, p->epsilon, affine, attr);
    default: return dnnl_unimplemented;
    }
}

/* oneDNN's average for SSE4.1 faults on an operand that is not aligned to 16 bytes. */
static bool is_unsafe(const_dnnl_primitive_desc_t chosen, const problem *p) {
    const char *name = "";
    dnnl_primitive_desc_query(chosen, dnnl_query_impl_info_str, 0, &name);
    return p->kind == dnnl_pooling && p->algorithm != dnnl_pooling_max && !strcmp(name, "jit:sse41");
}

dnnl_status_t kiln_dnnl_describe(dnnl_primitive_desc_t *made, const problem *p, dnnl_engine_t engine) {
    parts from = {.p = p};
    dnnl_status_t status = gather(&from, p->weights);
    if (!status) status = attach_post_ops(&from);
    if (!status) status = create(made, &from, engine);
    if (!status && is_unsafe(*made, p)) status = dnnl_primitive_desc_next_impl(*made);
    discard(&from);
    return status;
}

dnnl_status_t kiln_dnnl_describe_packing(dnnl_primitive_desc_t *made, const problem *p, const_dnnl_memory_desc_t packed,
                                         dnnl_engine_t engine) {
    parts from = {.p = p};
    dnnl_status_t status = gather(&from, AS_GIVEN);
    const_dnnl_memory_desc_t given = layout(&from, DNNL_ARG_WEIGHTS);
    if (!status) status = dnnl_reorder_primitive_desc_create(made, given, engine, packed, engine, from.attr);
    discard(&from);
    return status;
}
