/* Implements models and contexts. Unless sizes are open, a new context has all the memory that our kernels need. */
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "kiln_runtime.h"

/* Every library's handles have the same C types, so each handle starts with a pointer that identifies its library. */
struct kiln_model {
    const kiln_build *owner;
    const kiln_level *level;
    kiln_weights weights;
    kiln_slot *slots;
    kiln_devices *devices;
};

struct kiln_context {
    const kiln_build *owner;
    const kiln_program *program;
    const kiln_model *model;
    atomic_bool busy;
    bool is_timed;
    kiln_stopwatch watch;
    size_t threads;
    kiln_slot *slots;
    kiln_pool *pool;
    kiln_streams *streams;
    char *arena;
    kiln_blocks blocks;
    kiln_state *state; /* This is NULL unless the library keeps state. */
    kiln_state *given; /* A run that is given its state works on this one, which takes the other's place on success. */
    kiln_poll poll;
    kiln_size *sizes;
    int64_t *dimensions;
    void **data;   /* The address of each port's data in this run. */
    size_t *bytes; /* The size of each port's data in this run. */
};

static kiln_status check_handle(const char *what, const void *handle) {
    if (!handle) return kiln_refuse(KILN_BAD_ARGUMENT, "The %s is NULL.", what);
    if (*(const kiln_build *const *)handle != &kiln_this_build)
        return kiln_refuse(KILN_BAD_ARGUMENT, "The %s belongs to another library.", what);
    return KILN_OK;
}

/* Checks the size of a struct of options. A caller with a newer header may pass more than the `known` bytes, if the
   rest are zero. A caller with an older header may pass fewer, down to `least`. */
static kiln_status check_options(const void *options, size_t least, size_t known) {
    if (!options) return KILN_OK;
    size_t size = *(const size_t *)options;
    if (size < least || size > 4096)
        return kiln_refuse(KILN_BAD_ARGUMENT, "The options' size is %zu. Set it to the sizeof of the struct.", size);
    for (size_t i = known; i < size; i++)
        if (((const char *)options)[i])
            return kiln_refuse(KILN_BAD_ARGUMENT, "An option is set that is newer than this library.");
    return KILN_OK;
}

kiln_status kiln_open_model(const char *weights_path, const char *level_name, const kiln_load_options *options,
                            kiln_model **model) {
    if (!model) return kiln_refuse(KILN_BAD_ARGUMENT, "The place for the model is NULL.");
    *model = NULL;
    if (!weights_path) return kiln_refuse(KILN_BAD_ARGUMENT, "The path of the weights is NULL.");
    KILN_TRY(check_options(options, sizeof options->size, sizeof *options));
    bool skips_checksum = options && options->size >= sizeof *options && options->skip_checksum;
    const kiln_level *level;
    KILN_TRY(kiln_choose_among_levels(level_name, &level));
    if (kiln_this_build.team) KILN_TRY(kiln_this_build.team->open());
    kiln_weights weights;
    KILN_TRY(kiln_weights_map(weights_path, level->weights_section, skips_checksum, &weights));
    if (!(*model = calloc(1, sizeof **model + (size_t)level->program->slot_count * sizeof(kiln_slot)))) {
        kiln_weights_unmap(&weights);
        return kiln_refuse(KILN_NO_RESOURCES, "There is no memory for the model.");
    }
    **model = (kiln_model){&kiln_this_build, level, weights, (kiln_slot *)(*model + 1), NULL};
    const kiln_offload *offload = kiln_this_build.offload;
    kiln_status status = offload ? offload->open_devices(weights_path, &weights, &(*model)->devices) : KILN_OK;
    if (status != KILN_OK) {
        kiln_close_model(*model);
        *model = NULL;
    }
    return status;
}

const char *kiln_model_level(const kiln_model *model) {
    return check_handle("model", model) == KILN_OK ? model->level->name : NULL;
}

kiln_identity kiln_identify_hardware(const kiln_model *model, size_t device) {
    if (check_handle("model", model) != KILN_OK || !model->devices) return (kiln_identity){NULL, NULL};
    return kiln_this_build.offload->identify(model->devices, device);
}

void kiln_close_model(kiln_model *model) {
    if (!model || check_handle("model", model) != KILN_OK) return;
    kiln_release_slots(model->level->program, model->slots);
    if (model->devices) kiln_this_build.offload->close_devices(model->devices);
    kiln_weights_unmap(&model->weights);
    free(model);
}

/* Adds a part to the end of a block, and returns its offset. */
static uint64_t reserve(uint64_t *block_bytes, uint64_t bytes) {
    uint64_t offset = *block_bytes;
    *block_bytes += kiln_padded(bytes);
    return offset;
}

static uint64_t memory_limit(size_t asked) {
    uint64_t most = asked ? asked : kiln_this_build.most_bytes ? kiln_this_build.most_bytes : kiln_usable_memory();
    return most < PTRDIFF_MAX / 2 ? most : PTRDIFF_MAX / 2;
}

kiln_status kiln_open_context(const kiln_model *model, const kiln_context_options *options, kiln_context **context) {
    if (!context) return kiln_refuse(KILN_BAD_ARGUMENT, "The place for the context is NULL.");
    *context = NULL;
    KILN_TRY(check_handle("model", model));
    KILN_TRY(check_options(options, sizeof *options, sizeof *options));
    size_t threads = options && options->threads ? options->threads : kiln_default_threads();
    if (threads > KILN_MAX_THREADS)
        return kiln_refuse(KILN_BAD_ARGUMENT, "%zu threads were asked for; the most is %d.", threads, KILN_MAX_THREADS);

    const kiln_program *program = model->level->program;
    uint64_t ports = (uint64_t)program->input_count + (uint64_t)program->output_count, block_bytes = 0;
    uint64_t sizes = reserve(&block_bytes, (uint64_t)program->size_count * sizeof(kiln_size));
    uint64_t dimensions = reserve(&block_bytes, ports * KILN_MAX_RANK * sizeof(int64_t));
    uint64_t data = reserve(&block_bytes, ports * sizeof(void *));
    uint64_t bytes = reserve(&block_bytes, ports * sizeof(size_t));
    uint64_t slots = reserve(&block_bytes, (uint64_t)program->slot_count * sizeof(kiln_slot));
    uint64_t timings = reserve(&block_bytes, (uint64_t)program->timer_count * sizeof(kiln_timing));
    uint64_t blocks = reserve(&block_bytes, (uint64_t)program->block_count * sizeof(kiln_block));
    uint64_t scratch = reserve(&block_bytes, threads * kiln_padded(program->scratch_bytes));
    uint64_t arena = reserve(&block_bytes, program->arena_bytes);
    uint64_t total = sizeof(kiln_context) + KILN_PART_ALIGNMENT + block_bytes;
    kiln_context *made = total <= PTRDIFF_MAX ? calloc(1, (size_t)total) : NULL;
    if (!made) return kiln_refuse(KILN_NO_RESOURCES, "There is no memory for a context of %" PRIu64 " bytes.", total);

    char *block = (char *)(made + 1);
    block += -(uintptr_t)block % KILN_PART_ALIGNMENT;
    kiln_ask_for_huge_pages(block, (size_t)block_bytes);
    made->owner = &kiln_this_build;
    made->program = program;
    made->model = model;
    made->threads = threads;
    made->slots = (kiln_slot *)(block + slots);
    made->watch.timings = (kiln_timing *)(block + timings);
    made->arena = block + arena;
    made->blocks = (kiln_blocks){.each = (kiln_block *)(block + blocks), .threads = threads};
    made->blocks.count = (size_t)program->block_count;
    if (made->blocks.count) made->blocks.most_bytes = memory_limit(0);
    made->sizes = (kiln_size *)(block + sizes);
    made->dimensions = (int64_t *)(block + dimensions);
    made->data = (void **)(block + data);
    made->bytes = (size_t *)(block + bytes);
    size_t stride = (size_t)kiln_padded(program->scratch_bytes);
    kiln_status status = kiln_pool_create(threads, kiln_this_build.team, block + scratch, stride, &made->pool);
    if (status == KILN_OK && model->devices)
        status = kiln_this_build.offload->open_streams(model->devices, &made->streams);
    if (status == KILN_OK && program->state_count)
        status = kiln_state_create(program, model->devices, made->streams, &made->state);
    if (status == KILN_OK) *context = made;
    else kiln_close_context(made);
    return status;
}

void kiln_close_context(kiln_context *context) {
    if (!context || check_handle("context", context) != KILN_OK) return;
    kiln_release_slots(context->program, context->slots);
    kiln_state_destroy(context->state);
    kiln_state_destroy(context->given);
    if (context->streams) kiln_this_build.offload->close_streams(context->streams);
    if (context->pool) kiln_pool_destroy(context->pool);
    kiln_blocks_release(&context->blocks);
    free(context);
}

static kiln_status try_lock(kiln_context *context) {
    KILN_TRY(check_handle("context", context));
    if (atomic_exchange_explicit(&context->busy, true, memory_order_acquire))
        return kiln_refuse(KILN_BUSY, "The context is in another call. Create a context for each thread that calls.");
    return KILN_OK;
}

static kiln_status unlock(kiln_context *context, kiln_status status) {
    atomic_store_explicit(&context->busy, false, memory_order_release);
    return status;
}

/* These are the tensors of all ports. So many `hidden` ones at the end of each side are the state's, not the caller's. */
typedef struct call {
    const kiln_tensor *inputs;
    kiln_tensor *outputs;
    int32_t hidden;
    void *const *stream; /* This points at the caller's stream, or is NULL. */
} call;

/* Checks the shapes of a call, and works out its sizes. */
static kiln_status bind_call(kiln_context *context, const kiln_tensor *inputs, size_t input_count, kiln_tensor *outputs,
                             size_t output_count, call *bound) {
    const kiln_program *program = context->program;
    *bound = (call){.inputs = inputs, .outputs = outputs};
    if (context->state && input_count != (size_t)program->input_count) {
        kiln_tensor *all;
        KILN_TRY(kiln_state_join(context->state, inputs, input_count, outputs, output_count, context->sizes,
                                 context->dimensions, &all));
        *bound = (call){.inputs = all, .outputs = all + program->input_count, .hidden = program->state_count};
    }
    return kiln_bind_shapes(program, bound->inputs, input_count + (size_t)bound->hidden, bound->outputs,
                            output_count + (size_t)bound->hidden, context->sizes, context->dimensions);
}

static void hand_back(const call *bound, kiln_tensor *outputs, size_t output_count) {
    for (size_t i = 0; i < output_count && bound->hidden; i++) outputs[i] = bound->outputs[i];
}

kiln_status kiln_infer_shapes(kiln_context *context, const kiln_tensor *inputs, size_t input_count,
                              kiln_tensor *outputs, size_t output_count) {
    KILN_TRY(try_lock(context));
    call bound;
    kiln_status status = bind_call(context, inputs, input_count, outputs, output_count, &bound);
    if (status == KILN_OK) {
        kiln_describe_outputs(context->dimensions, bound.outputs);
        hand_back(&bound, outputs, output_count);
        for (size_t i = 0; i < output_count; i++)
            if (!outputs[i].data) outputs[i].capacity = kiln_tensor_bytes(&outputs[i]);
    }
    return unlock(context, status);
}

/* A run overwrites the context's blocks, and may move them. */
static kiln_status check_not_lent(const kiln_context *context, const kiln_tensor *inputs) {
    for (int32_t i = 0; i < context->program->input_count; i++)
        if (inputs[i].capacity && kiln_blocks_hold(&context->blocks, inputs[i].data))
            return kiln_refuse(KILN_BAD_TENSOR, "Input '%s' lies in an output that this context has lent. Copy it.",
                               context->program->ports[i].name);
    return KILN_OK;
}

/* `state` is NULL unless the library keeps one. */
static kiln_status execute(kiln_context *context, const call *bound, kiln_state *state) {
    const kiln_program *program = context->program;
    kiln_tensor *outputs = bound->outputs;
    KILN_TRY(check_not_lent(context, bound->inputs));
    KILN_TRY(kiln_bind_data(bound->inputs, outputs, bound->hidden, context->dimensions, context->data, context->bytes));
    KILN_TRY(kiln_weights_unchanged(&context->model->weights));
    if (context->streams) KILN_TRY(kiln_this_build.offload->begin(context->streams));
    KILN_TRY(kiln_pool_start(context->pool));
    if (bound->stream)
        KILN_TRY(kiln_this_build.offload->follow(context->streams, *bound->stream, bound->inputs, outputs));
    kiln_frame frame = {
        .sizes = context->sizes,
        .arena = context->arena,
        .blocks = context->blocks.each,
        .memory = &context->blocks,
        .state = state,
        .poll = context->poll.should_stop ? &context->poll : NULL,
        .weights = context->model->weights.section,
        .inputs = context->data,
        .outputs = context->data + program->input_count,
        .pool = context->pool,
        .threads = (int32_t)context->threads,
        .own = context->slots,
        .shared = context->model->slots,
        .watch = context->is_timed ? &context->watch : NULL,
        .streams = context->streams,
    };
    kiln_blocks_begin(&context->blocks);
    context->poll.due = 0;
    if (state) {
        kiln_describe_outputs(context->dimensions, outputs);
        kiln_state_begin(&frame, bound->inputs, outputs, !bound->hidden, context->data);
    }
    if (frame.watch) kiln_stopwatch_begin(frame.watch);
    if (kiln_this_build.team) kiln_this_build.team->lend(&frame, program->run);
    else program->run(&frame);
    if (frame.streams) KILN_TRY(kiln_this_build.offload->finish(&frame));
    kiln_status failure = frame.failure ? frame.failure : KILN_BAD_DATA;
    if (frame.fault) return kiln_refuse(failure, "%s: %s", frame.fault_site, frame.fault);
    if (program->size_count > program->dim_count) program->shapes(context->sizes, 1, context->dimensions);
    kiln_describe_outputs(context->dimensions, outputs);
    return kiln_deliver_outputs(program, context->blocks.each, outputs, context->data + program->input_count);
}

/* The context's state changes only if the run succeeds. */
static kiln_status advance(kiln_context *context, const call *bound) {
    const bool is_given = !bound->hidden;
    if (is_given && !context->given)
        KILN_TRY(kiln_state_create(context->program, context->model->devices, context->streams, &context->given));
    kiln_state *state = is_given ? context->given : context->state;
    if (is_given) kiln_state_forget(state);
    kiln_status status = execute(context, bound, state);
    if (status == KILN_OK) status = kiln_state_commit(state, bound->outputs, is_given);
    if (status != KILN_OK) {
        kiln_state_restore(state);
    } else if (is_given) {
        context->given = context->state;
        context->state = state;
    }
    return status;
}

kiln_status kiln_compute(kiln_context *context, const kiln_tensor *inputs, size_t input_count, kiln_tensor *outputs,
                         size_t output_count, void *const *stream) {
    KILN_TRY(try_lock(context));
    call bound;
    kiln_status status = bind_call(context, inputs, input_count, outputs, output_count, &bound);
    if (status != KILN_OK) return unlock(context, status);
    bound.stream = stream;
    status = context->state ? advance(context, &bound) : execute(context, &bound, NULL);
    hand_back(&bound, outputs, output_count);
    return unlock(context, status);
}

kiln_status kiln_await_card(kiln_context *context) {
    KILN_TRY(try_lock(context));
    return unlock(context, kiln_this_build.offload->wait(context->streams));
}

kiln_status kiln_allocate_on_card(const kiln_model *model, size_t bytes, void **memory) {
    if (!memory) return kiln_refuse(KILN_BAD_ARGUMENT, "The place for the address is NULL.");
    *memory = NULL;
    KILN_TRY(check_handle("model", model));
    return kiln_this_build.offload->allocate(model->devices, bytes, memory);
}

kiln_status kiln_copy_on_card(const kiln_model *model, void *to, const void *from, size_t bytes) {
    KILN_TRY(check_handle("model", model));
    if (bytes && !(to && from)) return kiln_refuse(KILN_BAD_ARGUMENT, "An end of the copy is NULL.");
    return kiln_this_build.offload->copy(model->devices, to, from, bytes);
}

void kiln_release_on_card(const kiln_model *model, void *memory) {
    if (memory && check_handle("model", model) == KILN_OK) kiln_this_build.offload->release(model->devices, memory);
}

kiln_status kiln_forget_state(kiln_context *context) {
    KILN_TRY(try_lock(context));
    kiln_state_forget(context->state);
    return unlock(context, KILN_OK);
}

kiln_status kiln_set_memory_limit(kiln_context *context, size_t bytes) {
    KILN_TRY(try_lock(context));
    context->blocks.most_bytes = memory_limit(bytes);
    return unlock(context, KILN_OK);
}

kiln_status kiln_set_poll(kiln_context *context, int (*should_stop)(void *), void *argument) {
    KILN_TRY(try_lock(context));
    context->poll = (kiln_poll){should_stop, argument, 0};
    return unlock(context, KILN_OK);
}

kiln_status kiln_start_timing(kiln_context *context) {
    KILN_TRY(try_lock(context));
    kiln_stopwatch_reset(context->program, &context->watch);
    context->is_timed = true;
    return unlock(context, KILN_OK);
}

kiln_status kiln_stop_timing(kiln_context *context, kiln_profile *profile) {
    if (!profile) return kiln_refuse(KILN_BAD_ARGUMENT, "The place for the profile is NULL.");
    KILN_TRY(try_lock(context));
    if (!context->is_timed) return unlock(context, kiln_refuse(KILN_BAD_ARGUMENT, "No profile has been started."));
    context->is_timed = false;
    *profile = (kiln_profile){context->watch.runs, (size_t)context->program->timer_count, context->watch.timings};
    return unlock(context, KILN_OK);
}
