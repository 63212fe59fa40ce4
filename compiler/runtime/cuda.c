/* Drives NVIDIA's cards through the driver API alone, so that neither building nor running needs a toolkit.

   The card's primary context is shared with whatever else in the process uses CUDA. So it is current only during a
   call, and no work goes to the default stream. A graph is built node by node instead of captured from a stream: a
   capture is ruined when any thread synchronises the context, and makes that thread's call fail too.

   While another library captures a graph of its own, as PyTorch does, CUDA forbids all threads to allocate or to wait,
   unless their capture mode is relaxed. So that is this thread's mode during each call. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kiln_device.h"

/* These declare the part of cuda.h that is used. A function has the name of the symbol that CUDA 12 links it to. */

typedef unsigned cu_result;
typedef unsigned long long cu_address;
typedef struct CUctx_st *cu_context;
typedef struct CUmod_st *cu_module;
typedef struct CUfunc_st *cu_function;
typedef struct CUstream_st *cu_stream;
typedef struct CUevent_st *cu_event;
typedef struct CUgraph_st *cu_graph;
typedef struct CUgraphNode_st *cu_node;
typedef struct CUgraphExec_st *cu_executable;

typedef struct cu_launch {
    cu_function function;
    unsigned grid[3], block[3], shared_bytes;
    void **parameters, **extra;
    void *kernel;
    cu_context context;
} cu_launch;

typedef struct cu_edge {
    unsigned char from_port, to_port, type, reserved[5];
} cu_edge;

enum { OUT_OF_MEMORY = 2, NO_DEVICE = 100, UNSUPPORTED_PTX_VERSION = 222 };
enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, MOST_SHARED_BYTES = 97, DYNAMIC_SHARED_BYTES = 8 };
enum { STREAM_NON_BLOCKING = 1, EVENT_WITHOUT_TIMING = 2, CAPTURE_RELAXED = 2 };
enum { MEMORY_TYPE = 2, PAGEABLE = 0, PINNED = 1, ON_CARD = 2 };
enum { PROGRAMMATIC_PORT = 1, PROGRAMMATIC_EDGE = 1 };
#define LEGACY_STREAM ((cu_stream)1)

#define DRIVER_FUNCTIONS(X)                                                                                    \
    X(cuInit, unsigned)                                                                                        \
    X(cuDriverGetVersion, int *)                                                                               \
    X(cuGetErrorName, cu_result, const char **)                                                                \
    X(cuGetErrorString, cu_result, const char **)                                                              \
    X(cuDeviceGetCount, int *)                                                                                 \
    X(cuDeviceGet, int *, int)                                                                                 \
    X(cuDeviceGetName, char *, int, int)                                                                       \
    X(cuDeviceGetAttribute, int *, unsigned, int)                                                              \
    X(cuDevicePrimaryCtxRetain, cu_context *, int)                                                             \
    X(cuDevicePrimaryCtxRelease_v2, int)                                                                       \
    X(cuCtxPushCurrent_v2, cu_context)                                                                         \
    X(cuCtxPopCurrent_v2, cu_context *)                                                                        \
    X(cuThreadExchangeStreamCaptureMode, unsigned *)                                                           \
    X(cuModuleLoadData, cu_module *, const void *)                                                             \
    X(cuModuleGetFunction, cu_function *, cu_module, const char *)                                             \
    X(cuModuleUnload, cu_module)                                                                               \
    X(cuFuncSetAttribute, cu_function, unsigned, int)                                                          \
    X(cuMemAlloc_v2, cu_address *, size_t)                                                                     \
    X(cuMemFree_v2, cu_address)                                                                                \
    X(cuMemHostAlloc, void **, size_t, unsigned)                                                               \
    X(cuMemFreeHost, void *)                                                                                   \
    X(cuPointerGetAttributes, unsigned, unsigned *, void **, cu_address)                                       \
    X(cuMemsetD8Async, cu_address, unsigned char, size_t, cu_stream)                                           \
    X(cuMemcpyAsync, cu_address, cu_address, size_t, cu_stream)                                                \
    X(cuMemcpyHtoDAsync_v2, cu_address, const void *, size_t, cu_stream)                                       \
    X(cuMemcpyDtoHAsync_v2, void *, cu_address, size_t, cu_stream)                                             \
    X(cuStreamCreate, cu_stream *, unsigned)                                                                   \
    X(cuStreamSynchronize, cu_stream)                                                                          \
    X(cuStreamDestroy_v2, cu_stream)                                                                           \
    X(cuStreamIsCapturing, cu_stream, unsigned *)                                                              \
    X(cuStreamWaitEvent, cu_stream, cu_event, unsigned)                                                        \
    X(cuEventCreate, cu_event *, unsigned)                                                                     \
    X(cuEventRecord, cu_event, cu_stream)                                                                      \
    X(cuEventDestroy_v2, cu_event)                                                                             \
    X(cuLaunchKernel, cu_function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,       \
      cu_stream, void **, void **)                                                                             \
    X(cuGraphCreate, cu_graph *, unsigned)                                                                     \
    X(cuGraphAddKernelNode_v2, cu_node *, cu_graph, const cu_node *, size_t, const cu_launch *)                \
    X(cuGraphInstantiateWithFlags, cu_executable *, cu_graph, unsigned long long)                              \
    X(cuGraphDestroy, cu_graph)                                                                                \
    X(cuGraphLaunch, cu_executable, cu_stream)                                                                 \
    X(cuGraphExecDestroy, cu_executable)

/* Drivers before 545 (CUDA 12.3) lack this, and their graphs start each kernel only after the previous one has ended. */
#define LATER_FUNCTIONS(X) \
    X(cuGraphAddDependencies_v2, cu_graph, const cu_node *, const cu_node *, const cu_edge *, size_t)

#define MAX_BLOCKS INT32_MAX
#define OLDEST_DRIVER "This build needs NVIDIA's driver 525 (CUDA 12.0) or later"
#define OLDEST_VERSION 12000
#define STATIC_SHARED_BYTES (48 << 10) /* A kernel that needs more must be allowed it. */

/* A queue's pinned memory is as large as its arena, within these limits. The host fills one piece of it while the card
   reads the piece before. */
#define LEAST_STAGING_BYTES (64 << 10)
#define MOST_STAGING_BYTES (16 << 20)
#define PIECE_BYTES (1 << 20)
#define MOST_DELIVERIES 64

struct kiln_hardware {
#define DECLARE(function, ...) cu_result (*function)(__VA_ARGS__);
    DRIVER_FUNCTIONS(DECLARE)
    LATER_FUNCTIONS(DECLARE)
    const kiln_device *device;
    int handle, capability; /* 86 stands for sm_86. */
    int shared_bytes;       /* A block can have this much. */
    char name[256];
    cu_context context;
    cu_module *modules;
    cu_function functions[];
};

/* A delivery is a part of the pinned memory that goes to the caller's memory, once the card has filled it. */
typedef struct delivery {
    void *to;
    const void *from;
    size_t bytes;
} delivery;

struct kiln_queue {
    kiln_hardware *card;
    cu_stream stream;
    cu_event event;
    cu_address arena, weights;
    cu_graph graph; /* This is NULL unless the queue is recording. */
    cu_node last;
    char *staging; /* Copies to and from pageable memory go through this pinned memory. */
    size_t staging_bytes;

    /* The rest says what has happened since the last wait. */
    size_t staged_bytes;
    bool uses_host;      /* A copy reads or writes the caller's memory on the host. */
    bool is_with_caller; /* The stream is tied to the caller's, and so may hold work from outside this run. */
    int32_t delivery_count;
    delivery deliveries[MOST_DELIVERIES];
};

struct kiln_recording {
    cu_executable executable;
};

/* Calls the driver with the card's context current and in the relaxed mode, and then restores the thread's own. */
#define CALL(card, function, ...)                                            \
    __extension__({                                                          \
        cu_context popped;                                                   \
        unsigned mode = CAPTURE_RELAXED;                                     \
        cu_result outcome = (card)->cuCtxPushCurrent_v2((card)->context);    \
        if (!outcome) {                                                      \
            (card)->cuThreadExchangeStreamCaptureMode(&mode);                \
            outcome = (card)->function(__VA_ARGS__);                         \
            (card)->cuThreadExchangeStreamCaptureMode(&mode);                \
            (card)->cuCtxPopCurrent_v2(&popped);                             \
        }                                                                    \
        outcome;                                                             \
    })

/* Returns KILN_OK if `result` is a success, and otherwise `status` with the message "CUDA could not VERB OBJECT". */
static kiln_status check(const kiln_hardware *card, cu_result result, kiln_status status, const char *verb,
                         const char *object) {
    if (!result) return KILN_OK;
    const char *name, *meaning;
    if (card->cuGetErrorName(result, &name) || card->cuGetErrorString(result, &meaning))
        return kiln_refuse(status, "CUDA could not %s %s: error %u.", verb, object, result);
    if (result == OUT_OF_MEMORY) status = KILN_NO_RESOURCES;
    return kiln_refuse(status, "CUDA could not %s %s: %s (%s).", verb, object, meaning, name);
}

static kiln_status check_usable(const kiln_hardware *card, cu_result result, const char *verb, const char *object) {
    return check(card, result, KILN_NO_DEVICE, verb, object);
}

static kiln_status check_done(const kiln_hardware *card, cu_result result, const char *verb, const char *object) {
    return check(card, result, KILN_DEVICE_FAILED, verb, object);
}

static kiln_status no_memory(void) { return kiln_refuse(KILN_NO_RESOURCES, "The host is out of memory."); }

/* Opening a card. */

static kiln_status open_driver(kiln_hardware *card) {
    const char *chosen = secure_getenv("KILN_CUDA_DRIVER");
    void *library = dlopen(chosen && *chosen ? chosen : "libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) return kiln_refuse(KILN_NO_DEVICE, "NVIDIA's driver cannot be loaded: %s.", dlerror());
#define FIND(function, ...)                                         \
    if (!(*(void **)&card->function = dlsym(library, #function)))   \
        return kiln_refuse(KILN_NO_DEVICE, OLDEST_DRIVER "; this one lacks %s.", #function);
    DRIVER_FUNCTIONS(FIND)
#define FIND_IF_THERE(function, ...) *(void **)&card->function = dlsym(library, #function);
    LATER_FUNCTIONS(FIND_IF_THERE)

    int version;
    KILN_TRY(check_usable(card, card->cuDriverGetVersion(&version), "start", "its driver"));
    if (version >= OLDEST_VERSION) return KILN_OK;
    return kiln_refuse(KILN_NO_DEVICE, OLDEST_DRIVER "; this one is for CUDA %d.%d.", version / 1000,
                       version % 1000 / 10);
}

static kiln_status find_card(kiln_hardware *card) {
    int count = 0, index = card->device->index, major, minor;
    cu_result result = card->cuInit(0);
    if (!result) result = card->cuDeviceGetCount(&count);
    if (result != NO_DEVICE) KILN_TRY(check_usable(card, result, "start", "its driver"));
    if (index >= count)
        return kiln_refuse(KILN_NO_DEVICE, "There is no CUDA device with the index %d: NVIDIA's driver finds %d%s.",
                           index, count, getenv("CUDA_VISIBLE_DEVICES") ? " under CUDA_VISIBLE_DEVICES" : "");

    result = card->cuDeviceGet(&card->handle, index);
    if (!result) result = card->cuDeviceGetName(card->name, sizeof card->name - 1, card->handle);
    if (!result) result = card->cuDeviceGetAttribute(&major, CAPABILITY_MAJOR, card->handle);
    if (!result) result = card->cuDeviceGetAttribute(&minor, CAPABILITY_MINOR, card->handle);
    if (!result) result = card->cuDeviceGetAttribute(&card->shared_bytes, MOST_SHARED_BYTES, card->handle);
    if (!result) card->capability = major * 10 + minor;
    return check_usable(card, result, "describe", "the card");
}

/* Returns the compute capability that the kernels were built for, as their PTX states it. Code whose target ends in
   an `a` runs on that capability alone. */
static int built_for(const kiln_module *module, bool *is_exact) {
    static const char directive[] = "\n.target sm_";
    for (int32_t i = 0; i < module->image_count; i++) {
        const kiln_image *image = &module->images[i];
        char *found = strcmp(image->suffix, "ptx") == 0 ? strstr(image->data, directive) : NULL;
        if (!found) continue;
        int capability = (int)strtol(found + strlen(directive), &found, 10);
        *is_exact = *found == 'a';
        return capability;
    }
    return 0;
}

/* A cubin runs on the cards of one generation. For later cards the driver compiles the PTX, unless it is too old to. */
static kiln_status load_module(kiln_hardware *card, const kiln_module *module, cu_module *loaded) {
    bool is_exact = false;
    int built = built_for(module, &is_exact);
    if (card->capability < built || (is_exact && card->capability != built))
        return kiln_refuse(KILN_NO_DEVICE, "This build is for sm_%d %s, and %s is sm_%d. Compile for its arch.", built,
                           is_exact ? "alone" : "or later", card->name, card->capability);

    cu_result result = 0;
    for (int32_t i = 0; i < module->image_count && !*loaded && result != OUT_OF_MEMORY; i++) {
        cu_module made;
        if (!(result = CALL(card, cuModuleLoadData, &made, module->images[i].data))) *loaded = made;
    }
    if (result != UNSUPPORTED_PTX_VERSION) return check_usable(card, result, "load the kernels on", card->name);
    return kiln_refuse(KILN_NO_DEVICE,
                       "This build is for sm_%d, and the driver is too old to compile its PTX for %s, which is sm_%d. "
                       "Compile for that arch, or install NVIDIA's driver 575 (CUDA 12.9) or later.",
                       built, card->name, card->capability);
}

static kiln_status load_kernel(kiln_hardware *card, const kiln_device_kernel *kernel, cu_function *function) {
    if (kernel->shared_bytes > card->shared_bytes)
        return kiln_refuse(KILN_NO_DEVICE,
                           "%s takes %d bytes of shared memory, and %s gives a block %d. Compile with a lower "
                           "shared_bytes.", kernel->name, kernel->shared_bytes, card->name, card->shared_bytes);
    cu_result result = CALL(card, cuModuleGetFunction, function, card->modules[kernel->module], kernel->name);
    if (!result && kernel->shared_bytes > STATIC_SHARED_BYTES)
        result = CALL(card, cuFuncSetAttribute, *function, DYNAMIC_SHARED_BYTES, kernel->shared_bytes);
    return check_done(card, result, "load", kernel->name);
}

static kiln_status prepare(kiln_hardware *card) {
    const kiln_device *device = card->device;
    KILN_TRY(open_driver(card));
    KILN_TRY(find_card(card));
    cu_context context;
    KILN_TRY(check_usable(card, card->cuDevicePrimaryCtxRetain(&context, card->handle), "open", card->name));
    card->context = context;
    for (int32_t i = 0; i < device->module_count; i++)
        KILN_TRY(load_module(card, &device->modules[i], &card->modules[i]));
    for (int32_t i = 0; i < device->kernel_count; i++)
        KILN_TRY(load_kernel(card, &device->kernels[i], &card->functions[i]));
    return KILN_OK;
}

static void close_card(kiln_hardware *card) {
    for (int32_t i = 0; i < card->device->module_count && card->modules[i]; i++)
        CALL(card, cuModuleUnload, card->modules[i]);
    if (card->context) card->cuDevicePrimaryCtxRelease_v2(card->handle);
    free(card);
}

static kiln_status open_card(const kiln_device *device, kiln_hardware **hardware) {
    size_t functions = (size_t)device->kernel_count, modules = (size_t)device->module_count;
    kiln_hardware *card = calloc(1, sizeof *card + functions * sizeof(cu_function) + modules * sizeof(cu_module));
    if (!card) return no_memory();
    card->modules = (cu_module *)(card->functions + functions);
    card->device = device;
    kiln_status status = prepare(card);
    if (status == KILN_OK) *hardware = card;
    else close_card(card);
    return status;
}

static kiln_identity identify(const kiln_hardware *card) { return (kiln_identity){card->name, "gpu"}; }

/* Memory. */

/* Has the later work of one stream wait for what another holds now. */
static cu_result order(kiln_hardware *card, cu_event event, cu_stream first, cu_stream second) {
    cu_result result = CALL(card, cuEventRecord, event, first);
    return result ? result : CALL(card, cuStreamWaitEvent, second, event, 0);
}

/* Even CUDA's synchronous copy may return while pageable memory is still in transit, and our streams do not wait for
   the default stream. So the copy has a stream of its own, and waits for it. A `from` of 0 stands for zeros. */
static cu_result copy_alone(kiln_hardware *card, cu_address to, cu_address from, size_t bytes, bool follows_default) {
    cu_stream stream;
    cu_event event;
    cu_result result = CALL(card, cuStreamCreate, &stream, STREAM_NON_BLOCKING);
    if (result) return result;
    if (follows_default && !(result = CALL(card, cuEventCreate, &event, EVENT_WITHOUT_TIMING))) {
        result = order(card, event, LEGACY_STREAM, stream);
        CALL(card, cuEventDestroy_v2, event);
    }
    if (!result && from) result = CALL(card, cuMemcpyAsync, to, from, bytes, stream);
    if (!result && !from) result = CALL(card, cuMemsetD8Async, to, 0, bytes, stream);
    if (!result) result = CALL(card, cuStreamSynchronize, stream);
    CALL(card, cuStreamDestroy_v2, stream);
    return result;
}

static kiln_status copy(kiln_hardware *card, void *to, const void *from, size_t bytes) {
    cu_result result = copy_alone(card, (uintptr_t)to, (uintptr_t)from, bytes, from != NULL);
    return check_done(card, result, "copy to or from", card->name);
}

/* The driver gives memory that it does not know the type 0. */
static kiln_status find_type(kiln_hardware *card, const void *address, unsigned *type) {
    *type = PAGEABLE;
    cu_result result =
        CALL(card, cuPointerGetAttributes, 1, (unsigned[]){MEMORY_TYPE}, (void *[]){type}, (uintptr_t)address);
    return check_done(card, result, "locate", "a tensor");
}

static kiln_status holds(kiln_hardware *card, const void *address, bool *is_held) {
    unsigned type;
    KILN_TRY(find_type(card, address, &type));
    *is_held = type == ON_CARD;
    return KILN_OK;
}

static void release(kiln_hardware *card, kiln_memory memory) { CALL(card, cuMemFree_v2, memory); }

static kiln_status allocate(kiln_hardware *card, uint64_t bytes, const void *contents, kiln_memory *memory) {
    char amount[sizeof card->name + 32];
    snprintf(amount, sizeof amount, "%llu bytes on %s", (unsigned long long)bytes, card->name);
    cu_address address;
    KILN_TRY(check_done(card, CALL(card, cuMemAlloc_v2, &address, bytes), "allocate", amount));
    cu_result result = contents ? copy_alone(card, address, (uintptr_t)contents, bytes, false) : 0;
    kiln_status status = check_done(card, result, "fill", amount);
    if (status == KILN_OK) *memory = address;
    else release(card, address);
    return status;
}

/* Queues. */

static kiln_status wait_for(kiln_queue *queue) {
    cu_result result = CALL(queue->card, cuStreamSynchronize, queue->stream);
    for (const delivery *each = queue->deliveries; !result && each < queue->deliveries + queue->delivery_count; each++)
        memcpy(each->to, each->from, each->bytes);
    queue->staged_bytes = 0;
    queue->delivery_count = 0;
    queue->uses_host = queue->is_with_caller = false;
    return check_done(queue->card, result, "finish the work on", queue->card->name);
}

static void close_queue(kiln_queue *queue) {
    if (queue->is_with_caller) CALL(queue->card, cuStreamSynchronize, queue->stream);
    if (queue->staging) CALL(queue->card, cuMemFreeHost, queue->staging);
    if (queue->event) CALL(queue->card, cuEventDestroy_v2, queue->event);
    if (queue->stream) CALL(queue->card, cuStreamDestroy_v2, queue->stream);
    free(queue);
}

static kiln_status init_queue(kiln_hardware *card, kiln_queue *queue) {
    cu_stream stream;
    cu_event event;
    void *staging;
    KILN_TRY(check_done(card, CALL(card, cuStreamCreate, &stream, STREAM_NON_BLOCKING), "create", "a stream"));
    queue->stream = stream;
    KILN_TRY(check_done(card, CALL(card, cuEventCreate, &event, EVENT_WITHOUT_TIMING), "create", "an event"));
    queue->event = event;
    KILN_TRY(check_done(card, CALL(card, cuMemHostAlloc, &staging, queue->staging_bytes, 0), "pin", "host memory"));
    queue->staging = staging;
    return KILN_OK;
}

static size_t least(uint64_t a, size_t b) { return a < b ? (size_t)a : b; }

static kiln_status open_queue(kiln_hardware *card, kiln_memory arena, uint64_t arena_bytes, kiln_memory weights,
                              kiln_queue **opened) {
    kiln_queue *queue = malloc(sizeof *queue);
    if (!queue) return no_memory();
    *queue = (kiln_queue){.card = card, .arena = arena, .weights = weights};
    queue->staging_bytes = least(arena_bytes + LEAST_STAGING_BYTES, MOST_STAGING_BYTES);
    kiln_status status = init_queue(card, queue);
    if (status == KILN_OK) *opened = queue;
    else close_queue(queue);
    return status;
}

/* Takes a piece of the pinned memory for up to `bytes`, and shortens those to what it holds. If none is left, it first
   waits for the copies that use it. */
static kiln_status stage(kiln_queue *queue, size_t *bytes, char **piece) {
    if (queue->staged_bytes >= queue->staging_bytes || queue->delivery_count == MOST_DELIVERIES)
        KILN_TRY(wait_for(queue));
    *piece = queue->staging + queue->staged_bytes;
    *bytes = least(least(*bytes, PIECE_BYTES), queue->staging_bytes - queue->staged_bytes);
    queue->staged_bytes += (size_t)kiln_padded(*bytes);
    return KILN_OK;
}

/* Copies to or from memory that the card can reach by itself: its own, or the caller's pinned memory. */
static kiln_status copy_directly(kiln_queue *queue, cu_address to, cu_address from, size_t bytes, unsigned type) {
    queue->uses_host |= type == PINNED;
    cu_result result = CALL(queue->card, cuMemcpyAsync, to, from, bytes, queue->stream);
    return check_done(queue->card, result, "copy to or from", queue->card->name);
}

static kiln_status copy_in(kiln_queue *queue, uint64_t offset, const void *from, size_t bytes) {
    unsigned type;
    KILN_TRY(find_type(queue->card, from, &type));
    if (type != PAGEABLE) return copy_directly(queue, queue->arena + offset, (uintptr_t)from, bytes, type);
    for (size_t done = 0, length = bytes; done < bytes; done += length, length = bytes - done) {
        char *piece;
        KILN_TRY(stage(queue, &length, &piece));
        memcpy(piece, (const char *)from + done, length);
        cu_address to = queue->arena + offset + done;
        cu_result result = CALL(queue->card, cuMemcpyHtoDAsync_v2, to, piece, length, queue->stream);
        KILN_TRY(check_done(queue->card, result, "copy to", queue->card->name));
    }
    return KILN_OK;
}

static kiln_status copy_out(kiln_queue *queue, uint64_t offset, void *to, size_t bytes) {
    unsigned type;
    KILN_TRY(find_type(queue->card, to, &type));
    if (type != PAGEABLE) return copy_directly(queue, (uintptr_t)to, queue->arena + offset, bytes, type);
    for (size_t done = 0, length = bytes; done < bytes; done += length, length = bytes - done) {
        char *piece;
        KILN_TRY(stage(queue, &length, &piece));
        cu_address from = queue->arena + offset + done;
        cu_result result = CALL(queue->card, cuMemcpyDtoHAsync_v2, piece, from, length, queue->stream);
        KILN_TRY(check_done(queue->card, result, "copy from", queue->card->name));
        queue->deliveries[queue->delivery_count++] = (delivery){(char *)to + done, piece, length};
        queue->uses_host = true;
    }
    return KILN_OK;
}

/* The caller's stream. The work stays on our own, which the recorded graphs and the arena's reuse count on. */

static kiln_status follow(kiln_queue *queue, void *stream) {
    kiln_hardware *card = queue->card;
    unsigned is_capturing;
    cu_result result = CALL(card, cuStreamIsCapturing, stream, &is_capturing);
    KILN_TRY(check(card, result, KILN_BAD_ARGUMENT, "use", "the caller's stream"));
    if (is_capturing)
        return kiln_refuse(KILN_BAD_ARGUMENT, "The stream is capturing a graph, which a run cannot be a part of.");
    queue->is_with_caller = true;
    return check_done(card, order(card, queue->event, stream, queue->stream), "wait for", "the caller's stream");
}

static kiln_status hand_over(kiln_queue *queue, void *stream) {
    if (queue->uses_host) return wait_for(queue);
    queue->is_with_caller = true;
    cu_result result = order(queue->card, queue->event, queue->stream, stream);
    return check_done(queue->card, result, "hand the run to", "the caller's stream");
}

/* Launches. */

/* Adds a launch to the graph that is being recorded. Each node waits for the previous node, as on a stream. One that
   starts early waits only until the previous node allows that. */
static cu_result record(kiln_queue *queue, const cu_launch *launch, bool starts_early) {
    static const cu_edge early = {.from_port = PROGRAMMATIC_PORT, .type = PROGRAMMATIC_EDGE};
    kiln_hardware *card = queue->card;
    cu_node node;
    bool overlaps = queue->last && starts_early && card->cuGraphAddDependencies_v2;
    const cu_node *before = queue->last && !overlaps ? &queue->last : NULL;
    cu_result result = CALL(card, cuGraphAddKernelNode_v2, &node, queue->graph, before, before != NULL, launch);
    if (!result && overlaps) result = CALL(card, cuGraphAddDependencies_v2, queue->graph, &queue->last, &node, &early, 1);
    if (!result) queue->last = node;
    return result;
}

static kiln_status launch(kiln_queue *queue, int32_t which, int64_t blocks, const int64_t *numbers) {
    kiln_hardware *card = queue->card;
    const kiln_device_kernel *kernel = &card->device->kernels[which];
    if (blocks > MAX_BLOCKS)
        return kiln_refuse(KILN_DEVICE_FAILED, "The kernel %s needs %lld blocks, and a CUDA grid has at most %d.",
                           kernel->name, (long long)blocks, MAX_BLOCKS);

    /* The driver copies the values before it returns, and reads only as many as the kernel has parameters. */
    cu_address no_scratch = 0;
    void *parameters[2 + kernel->number_count + 2];
    parameters[0] = &queue->arena;
    parameters[1] = &queue->weights;
    for (int32_t i = 0; i < kernel->number_count; i++) parameters[2 + i] = (void *)&numbers[i];
    parameters[2 + kernel->number_count] = parameters[3 + kernel->number_count] = &no_scratch;

    cu_function function = card->functions[which];
    unsigned grid = (unsigned)blocks, block = (unsigned)kernel->threads, shared = (unsigned)kernel->shared_bytes;
    if (queue->graph) {
        cu_launch node = {.function = function, .grid = {grid, 1, 1}, .block = {block, 1, 1}};
        node.shared_bytes = shared;
        node.parameters = parameters;
        return check_done(card, record(queue, &node, kernel->starts_early), "record", kernel->name);
    }
    cu_result result =
        CALL(card, cuLaunchKernel, function, grid, 1, 1, block, 1, 1, shared, queue->stream, parameters, NULL);
    return check_done(card, result, "launch", kernel->name);
}

/* Graphs. */

static kiln_status begin_recording(kiln_queue *queue) {
    cu_graph graph;
    KILN_TRY(check_done(queue->card, CALL(queue->card, cuGraphCreate, &graph, 0), "create", "a graph"));
    queue->graph = graph;
    return KILN_OK;
}

static kiln_status end_recording(kiln_queue *queue, kiln_recording **ended) {
    kiln_hardware *card = queue->card;
    kiln_recording *recording = calloc(1, sizeof *recording);
    kiln_status status = recording ? KILN_OK : no_memory();
    if (recording && queue->last) {
        cu_result result = CALL(card, cuGraphInstantiateWithFlags, &recording->executable, queue->graph, 0);
        status = check_done(card, result, "instantiate", "a graph");
    }
    CALL(card, cuGraphDestroy, queue->graph);
    queue->graph = NULL;
    queue->last = NULL;
    if (status == KILN_OK) *ended = recording;
    else free(recording);
    return status;
}

static kiln_status replay(kiln_queue *queue, kiln_recording *recording) {
    if (!recording->executable) return KILN_OK;
    cu_result result = CALL(queue->card, cuGraphLaunch, recording->executable, queue->stream);
    return check_done(queue->card, result, "launch", "a graph");
}

static void discard(kiln_queue *queue, kiln_recording *recording) {
    if (queue->is_with_caller) CALL(queue->card, cuStreamSynchronize, queue->stream); /* It may still be running. */
    if (recording->executable) CALL(queue->card, cuGraphExecDestroy, recording->executable);
    free(recording);
}

const kiln_driver kiln_cuda_driver = {
    .kind = "cuda",
    .open = open_card,
    .close = close_card,
    .identify = identify,
    .allocate = allocate,
    .release = release,
    .open_queue = open_queue,
    .close_queue = close_queue,
    .copy_in = copy_in,
    .copy_out = copy_out,
    .launch = launch,
    .wait = wait_for,
    .begin_recording = begin_recording,
    .end_recording = end_recording,
    .replay = replay,
    .discard = discard,
    .holds = holds,
    .copy = copy,
    .follow = follow,
    .hand_over = hand_over,
};
