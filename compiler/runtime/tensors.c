/* Checks the caller's tensors against the program's ports. The generated code trusts whatever passes these checks. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "kiln_runtime.h"

/* All levels have the same ports and dimensions, so this one's tables serve. Only the chosen level's code may run. */
static const kiln_program *const program = &kiln_compiled_program;

static const struct {
    const char *name;
    size_t bytes;
} DTYPES[] = {
    [KILN_BOOL] = {"bool", 1},       [KILN_INT8] = {"int8", 1},       [KILN_UINT8] = {"uint8", 1},
    [KILN_INT16] = {"int16", 2},     [KILN_UINT16] = {"uint16", 2},   [KILN_FLOAT16] = {"float16", 2},
    [KILN_INT32] = {"int32", 4},     [KILN_UINT32] = {"uint32", 4},   [KILN_FLOAT32] = {"float32", 4},
    [KILN_INT64] = {"int64", 8},     [KILN_UINT64] = {"uint64", 8},   [KILN_FLOAT64] = {"float64", 8},
    [KILN_BFLOAT16] = {"bfloat16", 2},           [KILN_FLOAT8_E8M0FNU] = {"float8_e8m0fnu", 1},
    [KILN_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1}, [KILN_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", 1},
    [KILN_FLOAT8_E5M2] = {"float8_e5m2", 1},     [KILN_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", 1},
    [KILN_INT4] = {"int4", 1},                   [KILN_UINT4] = {"uint4", 1},
};

static const char *dtype_name(int32_t dtype) {
    bool known = (size_t)dtype < sizeof DTYPES / sizeof *DTYPES && DTYPES[dtype].name;
    return known ? DTYPES[dtype].name : "of an unknown type";
}

static const char *role(int32_t port) { return port < program->input_count ? "Input" : "Output"; }

/* A shape that has an unknown size takes no bytes yet. The product cannot overflow once `is_addressable` holds. */
static size_t dense_bytes(int32_t dtype, int32_t rank, const int64_t *shape) {
    size_t bytes = DTYPES[dtype].bytes;
    for (int32_t axis = 0; axis < rank; axis++) bytes *= shape[axis] < 0 ? 0 : (size_t)shape[axis];
    return bytes;
}

static bool is_addressable(const kiln_port *port, const int64_t *shape) {
    double bytes = (double)DTYPES[port->dtype].bytes;
    for (int32_t axis = 0; axis < port->rank; axis++) bytes *= (double)shape[axis];
    return bytes < (double)PTRDIFF_MAX;
}

size_t kiln_tensor_bytes(const kiln_tensor *tensor) { return dense_bytes(tensor->dtype, tensor->rank, tensor->shape); }

typedef struct shape_text {
    char text[KILN_MAX_RANK * sizeof ", -9223372036854775808"];
} shape_text;

static shape_text spell(int32_t rank, const int64_t *shape) {
    shape_text spelt = {""};
    for (int32_t axis = 0, used = 0; axis < rank; axis++)
        used += snprintf(spelt.text + used, sizeof spelt.text - used, "%s%" PRId64, axis ? ", " : "", shape[axis]);
    return spelt;
}

kiln_status kiln_check_count(const char *what, const kiln_tensor *tensors, size_t count, int32_t expected) {
    if (count != (size_t)expected)
        return kiln_refuse(KILN_BAD_TENSOR, "The number of %s is %zu; the model has %d.", what, count, (int)expected);
    if (count && !tensors) return kiln_refuse(KILN_BAD_ARGUMENT, "The array of %s is NULL.", what);
    return KILN_OK;
}

static kiln_status check_dtype(int32_t index, const kiln_tensor *tensor) {
    const kiln_port *port = &program->ports[index];
    if (tensor->dtype == port->dtype) return KILN_OK;
    return kiln_refuse(KILN_BAD_TENSOR, "%s '%s' is %s; it must be %s.", role(index), port->name,
                       dtype_name(tensor->dtype), dtype_name(port->dtype));
}

static kiln_status read_dim(const kiln_dim *dim, const kiln_tensor *inputs, kiln_size *size) {
    const kiln_tensor *input = &inputs[dim->input];
    int64_t given = input->shape[dim->axis];
    if (given < dim->min || given > dim->max)
        return kiln_refuse(KILN_BAD_TENSOR,
                           "Input '%s' has shape [%s], so '%s' is %" PRId64 "; the library was compiled for "
                           "%" PRId64 "..%" PRId64 ".",
                           program->ports[dim->input].name, spell(input->rank, input->shape).text, dim->name, given,
                           (int64_t)dim->min, (int64_t)dim->max);
    *size = (kiln_size)given;
    return KILN_OK;
}

kiln_status kiln_bind_shapes(const kiln_program *chosen, const kiln_tensor *inputs, size_t input_count,
                             const kiln_tensor *outputs, size_t output_count, kiln_size *sizes, int64_t *dimensions) {
    KILN_TRY(kiln_check_count("inputs", inputs, input_count, program->input_count));
    KILN_TRY(kiln_check_count("outputs", outputs, output_count, program->output_count));
    for (int32_t i = 0; i < program->input_count; i++) {
        KILN_TRY(check_dtype(i, &inputs[i]));
        if (inputs[i].rank != program->ports[i].rank)
            return kiln_refuse(KILN_BAD_TENSOR, "Input '%s' has rank %d; it must have rank %d.", program->ports[i].name,
                               (int)inputs[i].rank, (int)program->ports[i].rank);
    }
    for (int32_t i = 0; i < program->dim_count; i++) KILN_TRY(read_dim(&program->dims[i], inputs, &sizes[i]));
    chosen->shapes(sizes, 0, dimensions);
    for (int32_t i = 0; i < program->input_count + program->output_count; i++) {
        const kiln_port *port = &program->ports[i];
        for (int32_t axis = 0, rank = port->rank; axis < rank; axis++) {
            if (i < program->input_count && (inputs[i].shape[axis] != dimensions[axis] || dimensions[axis] < 0))
                return kiln_refuse(KILN_BAD_TENSOR, "Input '%s' has shape [%s]; it must have shape [%s].", port->name,
                                   spell(rank, inputs[i].shape).text, spell(rank, dimensions).text);
            if (dimensions[axis] < 0 && !port->lent)
                return kiln_refuse(KILN_BAD_TENSOR, "The inputs are too small: output '%s' would have shape [%s].",
                                   port->name, spell(rank, dimensions).text);
        }
        if (!port->lent && !is_addressable(port, dimensions))
            return kiln_refuse(KILN_NO_RESOURCES, "%s '%s' would have shape [%s], which no memory can hold.", role(i),
                               port->name, spell(port->rank, dimensions).text);
        dimensions += port->rank;
    }
    return KILN_OK;
}

static kiln_status check_memory(int32_t index, const kiln_tensor *tensor, size_t bytes) {
    const kiln_port *port = &program->ports[index];
    size_t alignment = DTYPES[port->dtype].bytes;
    if (bytes == 0) return KILN_OK;
    if (!tensor->data) return kiln_refuse(KILN_BAD_TENSOR, "%s '%s' has NULL data.", role(index), port->name);
    if ((uintptr_t)tensor->data & (alignment - 1))
        return kiln_refuse(KILN_BAD_TENSOR, "%s '%s' has data that is not aligned to %zu bytes.", role(index),
                           port->name, alignment);
    if (tensor->capacity < bytes)
        return kiln_refuse(KILN_BAD_TENSOR, "%s '%s' has a capacity of %zu bytes; it needs %zu.", role(index),
                           port->name, tensor->capacity, bytes);
    return KILN_OK;
}

/* Kernels assume that an output shares no memory with another tensor. */
static kiln_status check_no_overlap(int32_t output, void *const *data, const size_t *bytes) {
    uintptr_t start = (uintptr_t)data[output], end = start + bytes[output];
    for (int32_t other = 0; other < output && start < end; other++)
        if (bytes[other] && (uintptr_t)data[other] < end && start < (uintptr_t)data[other] + bytes[other])
            return kiln_refuse(KILN_BAD_TENSOR, "Output '%s' overlaps '%s'. Give each output its own memory.",
                               program->ports[output].name, program->ports[other].name);
    return KILN_OK;
}

kiln_status kiln_bind_data(const kiln_tensor *inputs, const kiln_tensor *outputs, int32_t hidden,
                           const int64_t *dimensions, void **data, size_t *bytes) {
    for (int32_t i = 0; i < program->input_count + program->output_count; i++) {
        const kiln_port *port = &program->ports[i];
        bool is_output = i >= program->input_count;
        const kiln_tensor *tensor = is_output ? &outputs[i - program->input_count] : &inputs[i];
        bool is_hidden = i + hidden >= program->input_count + (is_output ? program->output_count : 0);
        if (!port->lent) data[i] = tensor->data;
        bytes[i] = port->lent || is_hidden ? 0 : dense_bytes(port->dtype, port->rank, dimensions);
        dimensions += port->rank;
        if (is_output && tensor->dtype) KILN_TRY(check_dtype(i, tensor));
        KILN_TRY(check_memory(i, tensor, bytes[i]));
        if (is_output) KILN_TRY(check_no_overlap(i, data, bytes));
    }
    return KILN_OK;
}

/* `data` remembers what was lent last time, so that a caller may pass the same tensors again as they are. */
kiln_status kiln_deliver_outputs(const kiln_program *chosen, const kiln_block *blocks, kiln_tensor *outputs,
                                 void **data) {
    for (int32_t i = 0; i < chosen->output_count; i++) {
        int32_t index = chosen->input_count + i, lent = chosen->ports[index].lent;
        if (!lent) continue;
        size_t bytes = kiln_tensor_bytes(&outputs[i]);
        if (outputs[i].data && outputs[i].data != data[i]) {
            KILN_TRY(check_memory(index, &outputs[i], bytes));
            memcpy(outputs[i].data, blocks[lent - 1].data, bytes);
        } else {
            outputs[i].data = data[i] = blocks[lent - 1].data;
            outputs[i].capacity = bytes;
        }
    }
    return KILN_OK;
}

void kiln_describe_outputs(const int64_t *dimensions, kiln_tensor *outputs) {
    for (int32_t i = 0; i < program->input_count; i++) dimensions += program->ports[i].rank;
    for (int32_t i = 0; i < program->output_count; i++) {
        const kiln_port *port = &program->ports[program->input_count + i];
        outputs[i].dtype = port->dtype;
        outputs[i].rank = port->rank;
        memcpy(outputs[i].shape, dimensions, (size_t)port->rank * sizeof *dimensions);
        dimensions += port->rank;
    }
}
