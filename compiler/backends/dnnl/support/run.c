/* Runs a problem, and keeps what need not be made twice:

       backend_shared   the engine
       backend_own      a stream, and one scratchpad for all primitives
       shared           constant weights, in each layout that a primitive has asked for
       own              the primitives for the latest few sizes */
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "problem.h"

enum { KEPT_SIZES = 8, CACHE_LINE = 64, HUGE_PAGE = 2 << 20 };

/* The engine and the workspace */

typedef struct workspace {
    dnnl_engine_t engine;
    dnnl_stream_t stream;
    void *scratchpad;
    size_t scratchpad_bytes;
} workspace;

static void release_engine(void *engine) { dnnl_engine_destroy(engine); }

static void release_workspace(void *value) {
    workspace *space = value;
    dnnl_stream_destroy(space->stream);
    free(space->scratchpad);
    free(space);
}

/* Returns the slot's value. On first use, that is `bytes` of newly allocated zeros. */
static void *kept_in(kiln_slot *own, size_t bytes, void (*release)(void *)) {
    if (!own->value) {
        own->release = release;
        own->value = calloc(1, bytes);
    }
    return own->value;
}

static dnnl_status_t open_workspace(workspace *space, kiln_slot *shared) {
    if (!shared->value) {
        dnnl_engine_t engine;
        TRY(dnnl_engine_create(&engine, dnnl_cpu, 0));
        shared->release = release_engine;
        if (!atomic_compare_exchange_strong(&shared->value, &(void *){NULL}, (void *)engine)) release_engine(engine);
    }
    space->engine = shared->value;
    return dnnl_stream_create(&space->stream, space->engine, dnnl_stream_default_flags);
}

/* Every run streams through all the weights, and does so faster with fewer pages to look up. */
static void *allocate(size_t bytes) {
    void *memory;
    if (posix_memalign(&memory, bytes < HUGE_PAGE ? CACHE_LINE : HUGE_PAGE, bytes)) return NULL;
    if (bytes >= HUGE_PAGE) madvise(memory, bytes - bytes % HUGE_PAGE, MADV_HUGEPAGE);
    return memory;
}

static dnnl_status_t reserve(workspace *space, size_t bytes) {
    if (bytes <= space->scratchpad_bytes) return dnnl_success;
    void *larger = allocate(bytes);
    if (!larger) return dnnl_out_of_memory;
    free(space->scratchpad);
    space->scratchpad = larger;
    space->scratchpad_bytes = bytes;
    return dnnl_success;
}

/* A step is a primitive with its arguments, the last of which is the scratchpad. */

typedef struct step {
    dnnl_primitive_desc_t description;
    dnnl_primitive_t primitive;
    int count;
    dnnl_exec_arg_t args[MAX_TENSORS + 1];
} step;

static const_dnnl_memory_desc_t layout_in(const step *s, int role) {
    return dnnl_primitive_desc_query_md(s->description, dnnl_query_exec_arg_md, role);
}

static dnnl_status_t add_argument(step *s, int role, const workspace *space) {
    dnnl_exec_arg_t *arg = &s->args[s->count++];
    arg->arg = role;
    return dnnl_memory_create(&arg->memory, layout_in(s, role), space->engine, DNNL_MEMORY_NONE);
}

/* Creates the arguments and the primitive of a step that already has its description. */
static dnnl_status_t complete(step *s, const tensor *tensors, workspace *space) {
    for (const tensor *t = tensors; t->role; t++) TRY(add_argument(s, t->role, space));
    TRY(add_argument(s, DNNL_ARG_SCRATCHPAD, space));
    TRY(reserve(space, dnnl_memory_desc_get_size(layout_in(s, DNNL_ARG_SCRATCHPAD))));
    return dnnl_primitive_create(&s->primitive, s->description);
}

static dnnl_status_t execute(const step *s, void *const *data, const workspace *space) {
    for (int i = 0; i < s->count; i++)
        TRY(dnnl_memory_set_data_handle(s->args[i].memory, i < s->count - 1 ? data[i] : space->scratchpad));
    TRY(dnnl_primitive_execute(s->primitive, space->stream, s->count, s->args));
    return dnnl_stream_wait(space->stream);
}

static void destroy_step(step *s) {
    for (int i = 0; i < s->count; i++) dnnl_memory_destroy(s->args[i].memory);
    dnnl_primitive_destroy(s->primitive);
    dnnl_primitive_desc_destroy(s->description);
}

/* Packed weights. A slot holds a list of them that only grows, at its head. */

typedef struct packed {
    struct packed *next;
    dnnl_memory_desc_t layout;
    void *data;
} packed;

static void release_packed(void *value) {
    for (packed *each = value, *next; each; each = next) {
        next = each->next;
        dnnl_memory_desc_destroy(each->layout);
        free(each->data);
        free(each);
    }
}

static const packed *find_packed(const packed *list, const_dnnl_memory_desc_t layout) {
    while (list && !dnnl_memory_desc_equal(list->layout, layout)) list = list->next;
    return list;
}

/* Adds `copy` to the slot and returns it. If another context has added the same layout first, returns that instead. */
static const packed *publish(kiln_slot *shared, packed *copy) {
    shared->release = release_packed;
    for (void *head = shared->value;;) {
        const packed *earlier = find_packed(head, copy->layout);
        copy->next = earlier ? NULL : head;
        if (earlier) {
            release_packed(copy);
            return earlier;
        }
        if (atomic_compare_exchange_strong(&shared->value, &head, (void *)copy)) return copy;
    }
}

/* An instance is a problem that has been prepared for one set of sizes. */

typedef struct instance {
    step main, packer;
    const packed *weights; /* This is NULL if the weights are read as given. */
    packed *own_weights;   /* This equals `weights` while they are not shared, and so are this instance's to fill. */
    int32_t threads;
    kiln_size sizes[];
} instance;

static void destroy_instance(instance *it) {
    if (!it) return;
    destroy_step(&it->main);
    destroy_step(&it->packer);
    release_packed(it->own_weights);
    free(it);
}

static dnnl_status_t pack(const instance *it, const problem *p, const workspace *space) {
    const tensor *given = p->tensors;
    while (given->role != DNNL_ARG_WEIGHTS) given++;
    return execute(&it->packer, (void *[]){given->data, it->own_weights->data}, space);
}

static dnnl_status_t prepare_weights(instance *it, const problem *p, kiln_slot *shared, workspace *space) {
    const_dnnl_memory_desc_t wanted = layout_in(&it->main, DNNL_ARG_WEIGHTS);
    if ((it->weights = find_packed(shared->value, wanted))) return dnnl_success;
    TRY(kiln_dnnl_describe_packing(&it->packer.description, p, wanted, space->engine));
    if (dnnl_memory_desc_equal(layout_in(&it->packer, DNNL_ARG_FROM), wanted)) return dnnl_success;

    TRY(complete(&it->packer, (tensor[]){{.role = DNNL_ARG_FROM}, {.role = DNNL_ARG_TO}, {0}}, space));
    packed *copy = calloc(1, sizeof *copy);
    it->weights = it->own_weights = copy;
    if (!copy || !(copy->data = allocate(dnnl_memory_desc_get_size(wanted)))) return dnnl_out_of_memory;
    TRY(dnnl_memory_desc_clone(&copy->layout, wanted));
    if (p->weights == PACKED_EACH_RUN) return dnnl_success;

    TRY(pack(it, p, space));
    it->weights = publish(shared, copy);
    it->own_weights = NULL;
    return dnnl_success;
}

static dnnl_status_t prepare(instance *it, const problem *p, const kiln_call *call, workspace *space) {
    it->threads = call->threads;
    for (int i = 0; i < p->size_count; i++) it->sizes[i] = call->sizes[i];
    TRY(kiln_dnnl_describe(&it->main.description, p, space->engine));
    TRY(complete(&it->main, p->tensors, space));
    return p->weights == AS_GIVEN ? dnnl_success : prepare_weights(it, p, call->shared, space);
}

/* The thread count must match too, since a primitive divides its work among the threads when it is created. */
static bool suits(const instance *it, const problem *p, const kiln_call *call) {
    for (int i = 0; i < p->size_count; i++)
        if (it->sizes[i] != call->sizes[i]) return false;
    return it->threads == call->threads;
}

static void release_instances(void *value) {
    instance **latest = value;
    for (int i = 0; i < KEPT_SIZES; i++) destroy_instance(latest[i]);
    free(latest);
}

/* Brings the instance for this call to the front. A new one displaces the one that has been unused for longest. */
static dnnl_status_t promote(instance **latest, const problem *p, const kiln_call *call, workspace *space) {
    int place = 0;
    while (place < KEPT_SIZES - 1 && latest[place] && !suits(latest[place], p, call)) place++;
    instance *it = latest[place];
    if (!it || !suits(it, p, call)) {
        it = calloc(1, sizeof *it + (size_t)p->size_count * sizeof *it->sizes);
        const dnnl_status_t status = it ? prepare(it, p, call, space) : dnnl_out_of_memory;
        destroy_instance(status ? it : latest[place]);
        TRY(status);
    }
    memmove(latest + 1, latest, (size_t)place * sizeof *latest);
    latest[0] = it;
    return dnnl_success;
}

static dnnl_status_t run(const kiln_call *call, const problem *p) {
    workspace *space = kept_in(call->backend_own, sizeof *space, release_workspace);
    instance **latest = kept_in(call->own, KEPT_SIZES * sizeof *latest, release_instances);
    if (!space || !latest) return dnnl_out_of_memory;
    if (!space->stream) TRY(open_workspace(space, call->backend_shared));
    TRY(promote(latest, p, call, space));

    const instance *it = latest[0];
    if (it->own_weights) TRY(pack(it, p, space));
    void *data[MAX_TENSORS];
    for (int i = 0; p->tensors[i].role; i++)
        data[i] = p->tensors[i].role == DNNL_ARG_WEIGHTS && it->weights ? it->weights->data : p->tensors[i].data;
    TRY(execute(&it->main, data, space));
    kiln_dnnl_repair(p);
    return dnnl_success;
}

const char *kiln_dnnl_run(const kiln_call *call, const problem *p) {
    switch (run(call, p)) {
    case dnnl_success: return NULL;
    case dnnl_out_of_memory: return "there is not enough memory for oneDNN";
    case dnnl_unimplemented: return "oneDNN has no primitive for it on this CPU";
    default: return "oneDNN failed; set ONEDNN_VERBOSE=all to see why";
    }
}
