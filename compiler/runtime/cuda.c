/* Drives NVIDIA's cards through the driver API alone, so that neither building nor running needs a toolkit.

   The card's primary context is shared with whatever else in the process uses CUDA. So it is current only during a
   call, and no work goes to the default stream. A graph is built node by node instead of captured from a stream: a
   capture is ruined when any thread synchronises the context, and makes that thread's call fail too. */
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

enum { OUT_OF_MEMORY = 2, NO_DEVICE = 100, UNSUPPORTED_PTX_VERSION = 222 };
enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, STREAM_NON_BLOCKING = 1 };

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
    X(cuModuleLoadData, cu_module *, const void *)                                                             \
    X(cuModuleGetFunction, cu_function *, cu_module, const char *)                                             \
    X(cuModuleUnload, cu_module)                                                                               \
    X(cuMemAlloc_v2, cu_address *, size_t)                                                                     \
    X(cuMemFree_v2, cu_address)                                                                                \
    X(cuMemcpyHtoDAsync_v2, cu_address, const void *, size_t, cu_stream)                                       \
    X(cuMemcpyDtoHAsync_v2, void *, cu_address, size_t, cu_stream)                                             \
    X(cuStreamCreate, cu_stream *, unsigned)                                                                   \
    X(cuStreamSynchronize, cu_stream)                                                                          \
    X(cuStreamDestroy_v2, cu_stream)                                                                           \
    X(cuLaunchKernel, cu_function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,       \
      cu_stream, void **, void **)                                                                             \
    X(cuGraphCreate, cu_graph *, unsigned)                                                                     \
    X(cuGraphAddKernelNode_v2, cu_node *, cu_graph, const cu_node *, size_t, const cu_launch *)                \
    X(cuGraphInstantiateWithFlags, cu_executable *, cu_graph, unsigned long long)                              \
    X(cuGraphDestroy, cu_graph)                                                                                \
    X(cuGraphLaunch, cu_executable, cu_stream)                                                                 \
    X(cuGraphExecDestroy, cu_executable)

#define MAX_BLOCKS INT32_MAX
#define OLDEST_DRIVER "This build needs NVIDIA's driver 525 (CUDA 12.0) or later"
#define OLDEST_VERSION 12000

struct kiln_hardware {
#define DECLARE(function, ...) cu_result (*function)(__VA_ARGS__);
    DRIVER_FUNCTIONS(DECLARE)
    const kiln_device *device;
    int handle, capability; /* 86 stands for sm_86. */
    char name[256];
    cu_context context;
    cu_module module;
    cu_function functions[];
};

struct kiln_queue {
    kiln_hardware *card;
    cu_stream stream;
    cu_address arena, weights;
    cu_graph graph; /* This is NULL unless the queue is recording. */
    cu_node last;
};

struct kiln_recording {
    cu_executable executable;
};

/* Calls the driver with the card's context current, and then restores the thread's own context. */
#define CALL(card, function, ...)                                            \
    __extension__({                                                          \
        cu_context popped;                                                   \
        cu_result outcome = (card)->cuCtxPushCurrent_v2((card)->context);    \
        if (!outcome) {                                                      \
            outcome = (card)->function(__VA_ARGS__);                         \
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
    if (!result) card->capability = major * 10 + minor;
    return check_usable(card, result, "describe", "the card");
}

/* Returns the compute capability that the kernels were built for, as their PTX states it. */
static int built_for(const kiln_device *device) {
    static const char directive[] = "\n.target sm_";
    for (int32_t i = 0; i < device->image_count; i++) {
        const kiln_image *image = &device->images[i];
        const char *found = strcmp(image->suffix, "ptx") == 0 ? strstr(image->data, directive) : NULL;
        if (found) return atoi(found + strlen(directive));
    }
    return 0;
}

/* A cubin runs on the cards of one generation. For later cards the driver compiles the PTX, unless it is too old to. */
static kiln_status load_image(kiln_hardware *card) {
    const kiln_device *device = card->device;
    int built = built_for(device);
    if (card->capability < built)
        return kiln_refuse(KILN_NO_DEVICE, "This build is for sm_%d or later, and %s is sm_%d. Compile for its arch.",
                           built, card->name, card->capability);

    cu_result result = 0;
    for (int32_t i = 0; i < device->image_count && !card->module && result != OUT_OF_MEMORY; i++) {
        cu_module module;
        if (!(result = CALL(card, cuModuleLoadData, &module, device->images[i].data))) card->module = module;
    }
    if (result != UNSUPPORTED_PTX_VERSION) return check_usable(card, result, "load the kernels on", card->name);
    return kiln_refuse(KILN_NO_DEVICE,
                       "This build is for sm_%d, and the driver is too old to compile its PTX for %s, which is sm_%d. "
                       "Compile for that arch, or install NVIDIA's driver 575 (CUDA 12.9) or later.",
                       built, card->name, card->capability);
}

static kiln_status prepare(kiln_hardware *card) {
    KILN_TRY(open_driver(card));
    KILN_TRY(find_card(card));
    cu_context context;
    KILN_TRY(check_usable(card, card->cuDevicePrimaryCtxRetain(&context, card->handle), "open", card->name));
    card->context = context;
    if (card->device->kernel_count) KILN_TRY(load_image(card));
    for (int32_t i = 0; i < card->device->kernel_count; i++) {
        const char *name = card->device->kernels[i].name;
        cu_result result = CALL(card, cuModuleGetFunction, &card->functions[i], card->module, name);
        KILN_TRY(check_done(card, result, "load", name));
    }
    return KILN_OK;
}

static void close_card(kiln_hardware *card) {
    if (card->module) CALL(card, cuModuleUnload, card->module);
    if (card->context) card->cuDevicePrimaryCtxRelease_v2(card->handle);
    free(card);
}

static kiln_status open_card(const kiln_device *device, kiln_hardware **hardware) {
    kiln_hardware *card = calloc(1, sizeof *card + (size_t)device->kernel_count * sizeof(cu_function));
    if (!card) return no_memory();
    card->device = device;
    kiln_status status = prepare(card);
    if (status == KILN_OK) *hardware = card;
    else close_card(card);
    return status;
}

static kiln_identity identify(const kiln_hardware *card) { return (kiln_identity){card->name, "gpu"}; }

/* Memory. */

/* Even CUDA's synchronous copy may return while pageable memory is still in transit, and our streams do not wait for
   the default stream. So the upload has a stream of its own, and waits for it. */
static cu_result upload(kiln_hardware *card, cu_address to, const void *from, size_t bytes) {
    cu_stream stream;
    cu_result result = CALL(card, cuStreamCreate, &stream, STREAM_NON_BLOCKING);
    if (result) return result;
    result = CALL(card, cuMemcpyHtoDAsync_v2, to, from, bytes, stream);
    if (!result) result = CALL(card, cuStreamSynchronize, stream);
    CALL(card, cuStreamDestroy_v2, stream);
    return result;
}

static void release(kiln_hardware *card, kiln_memory memory) { CALL(card, cuMemFree_v2, memory); }

static kiln_status allocate(kiln_hardware *card, uint64_t bytes, const void *contents, kiln_memory *memory) {
    char amount[sizeof card->name + 32];
    snprintf(amount, sizeof amount, "%llu bytes on %s", (unsigned long long)bytes, card->name);
    cu_address address;
    KILN_TRY(check_done(card, CALL(card, cuMemAlloc_v2, &address, bytes), "allocate", amount));
    kiln_status status = contents ? check_done(card, upload(card, address, contents, bytes), "fill", amount) : KILN_OK;
    if (status == KILN_OK) *memory = address;
    else release(card, address);
    return status;
}

/* Queues. */

static kiln_status open_queue(kiln_hardware *card, kiln_memory arena, kiln_memory weights, kiln_queue **opened) {
    kiln_queue *queue = malloc(sizeof *queue);
    if (!queue) return no_memory();
    *queue = (kiln_queue){.card = card, .arena = arena, .weights = weights};
    cu_result result = CALL(card, cuStreamCreate, &queue->stream, STREAM_NON_BLOCKING);
    if (result) free(queue);
    else *opened = queue;
    return check_done(card, result, "create", "a stream");
}

static void close_queue(kiln_queue *queue) {
    CALL(queue->card, cuStreamDestroy_v2, queue->stream);
    free(queue);
}

static kiln_status copy_in(kiln_queue *queue, uint64_t offset, const void *from, size_t bytes) {
    cu_result result = CALL(queue->card, cuMemcpyHtoDAsync_v2, queue->arena + offset, from, bytes, queue->stream);
    return check_done(queue->card, result, "copy to", queue->card->name);
}

static kiln_status copy_out(kiln_queue *queue, uint64_t offset, void *to, size_t bytes) {
    cu_result result = CALL(queue->card, cuMemcpyDtoHAsync_v2, to, queue->arena + offset, bytes, queue->stream);
    return check_done(queue->card, result, "copy from", queue->card->name);
}

/* Adds a launch to the graph that is being recorded. Each node waits for the previous node, as on a stream. */
static cu_result record(kiln_queue *queue, const cu_launch *launch) {
    cu_node node;
    const cu_node *before = queue->last ? &queue->last : NULL;
    cu_result result = CALL(queue->card, cuGraphAddKernelNode_v2, &node, queue->graph, before, before != NULL, launch);
    if (!result) queue->last = node;
    return result;
}

static kiln_status launch(kiln_queue *queue, int32_t which, int64_t blocks, const int64_t *numbers) {
    kiln_hardware *card = queue->card;
    const kiln_device_kernel *kernel = &card->device->kernels[which];
    if (blocks > MAX_BLOCKS)
        return kiln_refuse(KILN_DEVICE_FAILED, "The kernel %s needs %lld blocks, and a CUDA grid has at most %d.",
                           kernel->name, (long long)blocks, MAX_BLOCKS);

    /* The driver copies the values before it returns. */
    void *parameters[2 + KILN_MAX_NUMBERS] = {&queue->arena, &queue->weights};
    for (int32_t i = 0; i < kernel->number_count; i++) parameters[2 + i] = (void *)&numbers[i];

    cu_function function = card->functions[which];
    unsigned grid = (unsigned)blocks, block = (unsigned)kernel->threads;
    if (queue->graph) {
        cu_launch node = {.function = function, .grid = {grid, 1, 1}, .block = {block, 1, 1}, .parameters = parameters};
        return check_done(card, record(queue, &node), "record", kernel->name);
    }
    cu_result result =
        CALL(card, cuLaunchKernel, function, grid, 1, 1, block, 1, 1, 0, queue->stream, parameters, NULL);
    return check_done(card, result, "launch", kernel->name);
}

static kiln_status wait_for(kiln_queue *queue) {
    cu_result result = CALL(queue->card, cuStreamSynchronize, queue->stream);
    return check_done(queue->card, result, "finish the work on", queue->card->name);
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
};
