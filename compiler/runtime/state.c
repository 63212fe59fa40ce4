/* Keeps a context's state: the inputs that are fed by outputs of the run before.

   A run writes a dense state into spare memory, which takes its place if the run succeeds. A growing state is written
   in place. Only its length changes on success, and whatever the run overwrites waits in the spare memory until then.

   A state that a run only copies to and from a card lies on that card, and the host never reads it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kiln_runtime.h"

#define SLACK_BYTES (KILN_STATE_BLOCK * 8) /* A kernel may read so far past a growing state, and ignores what it gets. */
#define SITE "the state"

typedef struct area {
    void *allocation;
    char *data;
    size_t bytes;
} area;

typedef struct cell {
    const kiln_kept *kept;
    kiln_tensor type; /* This has the present shape, and no data. */
    area own, spare;
    kiln_size blocks;        /* A growing state's memory is laid out for this capacity. */
    size_t saved_at, saved;  /* The spare memory holds so many bytes of each row, from this offset on. */
} cell;

struct kiln_state {
    const kiln_program *program;
    const kiln_devices *devices;
    kiln_streams *streams;
    bool has_begun;
    kiln_tensor *tensors;
    cell cells[];
};

/* The memory is zero at first, and takes no pages until it is written. It does not keep its contents if it grows. */
static bool ensure(area *memory, uint64_t bytes) {
    if (memory->allocation && bytes <= memory->bytes) return true;
    void *fresh = bytes < PTRDIFF_MAX / 2 ? calloc(1, (size_t)bytes + SLACK_BYTES + KILN_ALIGNMENT) : NULL;
    if (!fresh) return false;
    free(memory->allocation);
    *memory = (area){fresh, (char *)fresh + -(uintptr_t)fresh % KILN_ALIGNMENT, (size_t)bytes};
    return true;
}

static void swap(area *a, area *b) {
    area old = *a;
    *a = *b;
    *b = old;
}

/* A state on a card */

/* An earlier run may still be using the memory, since it need not have waited for the card. */
static void release(const kiln_state *state, const cell *cell, area *memory) {
    if (!cell->kept->is_resident) {
        free(memory->allocation);
    } else if (memory->allocation) {
        kiln_this_build.offload->wait(state->streams);
        kiln_this_build.offload->release(state->devices, memory->allocation);
    }
}

/* Works as `ensure` does, wherever the state lies. A card is slow to allocate, so there the memory doubles. */
static bool ensure_dense(const kiln_state *state, const cell *cell, area *memory, uint64_t bytes) {
    if (!cell->kept->is_resident) return ensure(memory, bytes);
    if (memory->allocation && bytes <= memory->bytes) return true;
    const size_t room = bytes < 2 * (uint64_t)memory->bytes ? 2 * memory->bytes : (size_t)bytes;
    void *fresh;
    if (bytes >= PTRDIFF_MAX / 2 || kiln_this_build.offload->allocate(state->devices, room, &fresh)) return false;
    release(state, cell, memory);
    *memory = (area){fresh, fresh, room};
    return true;
}

/* Copies the whole state to or from its memory on the card, after the queued work. A NULL `from` gives zeros. */
static kiln_status copy_resident(const kiln_state *state, const cell *cell, void *to, const void *from) {
    KILN_TRY(kiln_this_build.offload->wait(state->streams));
    return kiln_this_build.offload->copy(state->devices, to, from, kiln_tensor_bytes(&cell->type));
}

/* The layout of a growing state */

/* It has so many `rows`, each of `length` positions. A position has `inner` elements, which take `each` bytes. */
typedef struct extents {
    size_t rows, length, inner, each;
} extents;

static extents extents_of(const cell *cell, const kiln_tensor *type) {
    const int32_t axis = cell->kept->axis;
    extents found = {1, (size_t)type->shape[axis], 1, kiln_tensor_bytes(&(kiln_tensor){.dtype = type->dtype})};
    for (int32_t i = 0; i < axis; i++) found.rows *= (size_t)type->shape[i];
    for (int32_t i = axis + 1; i < type->rank; i++) found.inner *= (size_t)type->shape[i];
    return found;
}

static size_t blocks_for(size_t length) { return (length + KILN_STATE_BLOCK - 1) / KILN_STATE_BLOCK; }

static size_t block_bytes(extents of) { return KILN_STATE_BLOCK * of.inner * of.each; }

static void copy_rows(char *to, size_t to_stride, const char *from, size_t from_stride, size_t rows, size_t bytes) {
    for (size_t row = 0; row < rows && bytes; row++) memcpy(to + row * to_stride, from + row * from_stride, bytes);
}

/* Copies the state from a dense tensor if it `is_loading`, and otherwise into one. */
static void transfer(const cell *cell, char *dense, bool is_loading) {
    const size_t bytes = kiln_tensor_bytes(&cell->type), lanes = (size_t)cell->kept->lanes;
    if (!bytes) return;
    if (!lanes) {
        memcpy(is_loading ? cell->own.data : dense, is_loading ? dense : cell->own.data, bytes);
        return;
    }
    const extents of = extents_of(cell, &cell->type);
    for (size_t row = 0; row < of.rows; row++)
        for (size_t at = 0; at < of.length; at++, dense += of.inner * of.each) {
            char *own = cell->own.data + row * (size_t)cell->blocks * block_bytes(of);
            own += (at / lanes * of.inner * lanes + at % lanes) * of.each;
            if (is_loading) copy_rows(own, lanes * of.each, dense, of.each, of.inner, of.each);
            else copy_rows(dense, of.each, own, lanes * of.each, of.inner, of.each);
        }
}

/* Lays the state out for another capacity. It keeps its contents if it `has_begun`. */
static bool resize(cell *cell, kiln_size blocks, bool has_begun) {
    const extents of = extents_of(cell, &cell->type);
    const size_t old_stride = (size_t)cell->blocks * block_bytes(of), stride = (size_t)blocks * block_bytes(of);
    if (has_begun && blocks == cell->blocks) return true;
    area fresh = {0};
    if (!ensure(has_begun ? &fresh : &cell->own, (uint64_t)of.rows * (uint64_t)blocks * block_bytes(of))) return false;
    if (has_begun) {
        copy_rows(fresh.data, stride, cell->own.data, old_stride, of.rows, blocks_for(of.length) * block_bytes(of));
        swap(&fresh, &cell->own);
        free(fresh.allocation);
    }
    cell->blocks = blocks;
    return true;
}

static void clear(const cell *cell) {
    if (!cell->kept->lanes) {
        memset(cell->own.data, 0, kiln_tensor_bytes(&cell->type));
        return;
    }
    const extents of = extents_of(cell, &cell->type);
    for (size_t row = 0; row < of.rows; row++)
        memset(cell->own.data + row * (size_t)cell->blocks * block_bytes(of), 0, blocks_for(of.length) * block_bytes(of));
}

/* The state's life */

kiln_status kiln_state_create(const kiln_program *program, const kiln_devices *devices, kiln_streams *streams,
                              kiln_state **state) {
    const size_t count = (size_t)program->state_count, ports = (size_t)(program->input_count + program->output_count);
    kiln_state *made = calloc(1, sizeof *made + count * sizeof(cell));
    if (made) *made = (kiln_state){.program = program, .devices = devices, .streams = streams};
    bool has_memory = made && (made->tensors = calloc(ports, sizeof(kiln_tensor)));
    for (size_t i = 0; i < count && made; i++) {
        cell *cell = &made->cells[i];
        cell->kept = &program->kept[i];
        has_memory = has_memory && ensure_dense(made, cell, &cell->own, cell->kept->most_bytes) &&
                     ensure_dense(made, cell, &cell->spare, cell->kept->most_bytes);
    }
    if (!has_memory) {
        kiln_state_destroy(made);
        return kiln_refuse(KILN_NO_RESOURCES, "There is no memory for the state.");
    }
    *state = made;
    return KILN_OK;
}

void kiln_state_destroy(kiln_state *state) {
    if (!state) return;
    for (int32_t i = 0; i < state->program->state_count; i++) {
        release(state, &state->cells[i], &state->cells[i].own);
        release(state, &state->cells[i], &state->cells[i].spare);
    }
    free(state->tensors);
    free(state);
}

void kiln_state_forget(kiln_state *state) { state->has_begun = false; }

/* Gives each state the shape that it has in a first run. Sizes that are out of range are refused later. */
static void find_first_shapes(kiln_state *state, int32_t visible, kiln_size *sizes, int64_t *dimensions) {
    const kiln_program *program = state->program;
    for (int32_t i = 0; i < program->dim_count; i++) {
        const kiln_dim *dim = &program->dims[i];
        const int64_t given = dim->input < visible ? state->tensors[dim->input].shape[dim->axis] : 0;
        sizes[i] = given < dim->min ? dim->min : given > dim->max ? dim->max : (kiln_size)given;
    }
    program->start(sizes);
    program->shapes(sizes, 0, dimensions);
    for (int32_t i = 0; i < program->input_count; dimensions += program->ports[i++].rank) {
        if (i < visible) continue;
        kiln_tensor *type = &state->cells[i - visible].type;
        *type = (kiln_tensor){.dtype = program->ports[i].dtype, .rank = program->ports[i].rank};
        memcpy(type->shape, dimensions, (size_t)type->rank * sizeof *dimensions);
    }
}

kiln_status kiln_state_join(kiln_state *state, const kiln_tensor *inputs, size_t input_count, const kiln_tensor *outputs,
                            size_t output_count, kiln_size *sizes, int64_t *dimensions, kiln_tensor **tensors) {
    const kiln_program *program = state->program;
    KILN_TRY(kiln_check_count("inputs", inputs, input_count, program->input_count - program->state_count));
    KILN_TRY(kiln_check_count("outputs", outputs, output_count, program->output_count - program->state_count));
    kiln_tensor *all_inputs = *tensors = state->tensors, *all_outputs = all_inputs + program->input_count;
    for (size_t i = 0; i < input_count; i++) all_inputs[i] = inputs[i];
    for (size_t i = 0; i < output_count; i++) all_outputs[i] = outputs[i];
    if (!state->has_begun) find_first_shapes(state, (int32_t)input_count, sizes, dimensions);
    for (size_t i = 0; i < (size_t)program->state_count; i++) {
        all_inputs[input_count + i] = state->cells[i].type;
        all_outputs[output_count + i] = (kiln_tensor){0};
    }
    return KILN_OK;
}

/* Returns the capacity that the growing states must have. It doubles, so that they are seldom moved. */
static kiln_size blocks_needed(const kiln_state *state, const kiln_tensor *pasts, const kiln_tensor *presents) {
    size_t held = (size_t)state->program->least_blocks, needed = 0;
    for (int32_t i = 0; i < state->program->state_count; i++) {
        const cell *cell = &state->cells[i];
        if (!cell->kept->lanes) continue;
        const int64_t old = pasts[i].shape[cell->kept->axis], length = presents[i].shape[cell->kept->axis];
        const size_t own = blocks_for((size_t)(length > old ? length : old));
        needed = own > needed ? own : needed;
        held = state->has_begun && (size_t)cell->blocks > held ? (size_t)cell->blocks : held;
    }
    return (kiln_size)(needed <= held ? held : needed > 2 * held ? needed : 2 * held);
}

static void load_resident(kiln_frame *frame, const cell *cell, const void *from) {
    kiln_status status = frame->fault ? KILN_OK : copy_resident(frame->state, cell, cell->own.data, from);
    if (status == KILN_OK) return;
    snprintf(frame->memory->message, sizeof frame->memory->message, "%.255s", kiln_message());
    kiln_fail(frame, frame->memory->message, SITE);
    frame->failure = status;
}

void kiln_state_begin(kiln_frame *frame, const kiln_tensor *inputs, const kiln_tensor *outputs, bool is_given, void **data) {
    kiln_state *state = frame->state;
    const kiln_program *program = state->program;
    const int32_t count = program->state_count, first = program->input_count - count;
    const int32_t first_output = program->input_count + program->output_count - count;
    const kiln_tensor *pasts = inputs + first, *presents = outputs + program->output_count - count;
    const kiln_size blocks = blocks_needed(state, pasts, presents);
    if (program->blocks_slot >= 0) frame->sizes[program->blocks_slot] = blocks;

    double bytes = 0;
    for (int32_t i = 0; i < count; i++) {
        bytes += (double)kiln_tensor_bytes(&presents[i]);
        bytes += state->cells[i].kept->lanes ? 0 : (double)kiln_tensor_bytes(&pasts[i]);
    }
    if (frame->memory->count && !kiln_account(frame, bytes, SITE)) return;
    for (int32_t i = 0; i < count; i++) {
        cell *cell = &state->cells[i];
        const bool grows = cell->kept->lanes;
        cell->type = pasts[i];
        cell->type.data = NULL;
        cell->type.capacity = 0;
        const bool has_room = grows ? resize(cell, blocks, state->has_begun)
                                    : ensure_dense(state, cell, &cell->own, kiln_tensor_bytes(&pasts[i])) &&
                                          ensure_dense(state, cell, &cell->spare, kiln_tensor_bytes(&presents[i]));
        if (!has_room) {
            kiln_lack(frame, "the system refuses the memory that it needs", SITE);
            return;
        }
        if (cell->kept->is_resident) {
            if (!state->has_begun) load_resident(frame, cell, is_given ? pasts[i].data : NULL);
        } else if (is_given) {
            transfer(cell, pasts[i].data, true);
        } else if (!state->has_begun) {
            clear(cell);
        }
        data[first + i] = cell->own.data;
        if (!program->ports[first_output + i].lent) data[first_output + i] = grows ? cell->own.data : cell->spare.data;
    }
}

void kiln_overwrite(kiln_frame *frame, int32_t number, int64_t position, const char *site) {
    cell *cell = &frame->state->cells[number];
    const extents of = extents_of(cell, &cell->type);
    if (position >= (int64_t)of.length || !frame->state->has_begun) return;
    const size_t start = (size_t)position / KILN_STATE_BLOCK * block_bytes(of);
    const size_t bytes = blocks_for(of.length) * block_bytes(of) - start;
    if (!ensure(&cell->spare, (uint64_t)of.rows * bytes)) {
        kiln_lack(frame, "the system refuses the memory to save the state in", site);
        return;
    }
    copy_rows(cell->spare.data, bytes, cell->own.data + start, (size_t)cell->blocks * block_bytes(of), of.rows, bytes);
    cell->saved_at = start;
    cell->saved = bytes;
}

void kiln_state_restore(kiln_state *state) {
    for (int32_t i = 0; i < state->program->state_count; i++) {
        cell *cell = &state->cells[i];
        if (!cell->saved) continue;
        const extents of = extents_of(cell, &cell->type);
        const size_t stride = (size_t)cell->blocks * block_bytes(of);
        copy_rows(cell->own.data + cell->saved_at, stride, cell->spare.data, cell->saved, of.rows, cell->saved);
        cell->saved = 0;
    }
}

kiln_status kiln_state_commit(kiln_state *state, const kiln_tensor *outputs, bool is_given) {
    const kiln_program *program = state->program;
    const int32_t count = program->state_count;
    const kiln_port *ports = program->ports + program->input_count + program->output_count - count;
    const kiln_tensor *presents = outputs + program->output_count - count;
    for (int32_t i = 0; i < count; i++) { /* What can fail comes first. A lent output lies in one of the run's blocks. */
        const size_t bytes = kiln_tensor_bytes(&presents[i]);
        if (!ports[i].lent || !bytes) continue;
        if (!ensure(&state->cells[i].spare, bytes))
            return kiln_refuse(KILN_NO_RESOURCES, "There is no memory for the state '%s'.", ports[i].name);
        memcpy(state->cells[i].spare.data, presents[i].data, bytes);
    }
    for (int32_t i = 0; i < count; i++) {
        cell *cell = &state->cells[i];
        if (cell->kept->is_optional && !kiln_tensor_bytes(&presents[i])) continue;
        memcpy(cell->type.shape, presents[i].shape, sizeof cell->type.shape);
        cell->saved = 0;
        if (!cell->kept->lanes) swap(&cell->own, &cell->spare);
        if (!is_given || ports[i].lent) continue; /* A state that was given is dropped if this copy fails. */
        if (cell->kept->is_resident) KILN_TRY(copy_resident(state, cell, presents[i].data, cell->own.data));
        else transfer(cell, presents[i].data, false);
    }
    state->has_begun = true;
    return KILN_OK;
}
