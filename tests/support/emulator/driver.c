/* libcuda.so.1 for a card that is the CPU. The names, types and numbers are those of NVIDIA's cuda.h.

   It takes every liberty that the real one may: no work is done until someone waits for it, new memory holds
   rubbish, and the host cannot read a device's address. A call that breaks a rule counts as a misuse.

   A kernel of Triton's is handed to Triton's interpreter, in the Python of the process that has loaded this driver. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cuda.h>

#include "machine.h"

#define ON_CARD (1ull << 54) /* No address of the host has this bit. */
#define ALIGNMENT 256

/* Tests read and set these. `hook` sees each call first, and may give a result in its place. */
struct {
    int version, devices, capability, shared_bytes, misuses, live;
    int captures; /* Other libraries are capturing so many graphs, in the mode that restricts every thread. */
    CUresult (*hook)(const char *function);
} emulator = {12090, 1, 90, 227 << 10};

/* A module is the CPU's build of our own kernels, or else one kernel of Triton's, as its PTX and metadata describe it. */
struct CUmod_st {
    void *library;
    entry kernel;
    unsigned shared_bytes, allowed_shared_bytes;
    char name[256], source[4096];
};

typedef struct CUgraphNode_st {
    struct CUgraphNode_st *next;
    const entry *kernel; /* NULL for a copy, or for a wait until so many items of the stream `after` are `done`. */
    unsigned blocks, threads;
    bool is_early;
    CUstream after;
    uint64_t done;
    void *to;
    const void *from; /* NULL for zeros. */
    size_t bytes;
    int64_t parameters[MAX_PARAMETERS];
} work;

struct CUstream_st { work *first; uint64_t done; bool is_capturing; };
struct CUevent_st { CUstream stream; uint64_t done; };
struct CUgraph_st { work *first; };
struct CUgraphExec_st { work *first; };

static struct allocation {
    struct allocation *next;
    char *mapping, *start;
    size_t mapped, bytes;
} *allocations, *pinned;

static struct CUstream_st default_stream;
static _Thread_local CUstreamCaptureMode capture_mode;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pid_t started_in;
static int retained;
static _Thread_local CUcontext contexts[16];
static _Thread_local int depth;
#define PRIMARY ((CUcontext)&retained)

static CUresult misuse(const char *function, const char *rule, CUresult result) {
    fprintf(stderr, "The emulated driver was misused, in %s: %s.\n", function, rule);
    emulator.misuses++;
    return result;
}

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }

#define REQUIRE(rule, error) \
    if (!(rule)) return misuse(__func__, "it needs " #rule, CUDA_ERROR_##error)
#define ANYWHERE                                                                     \
    CUresult injected = emulator.hook ? emulator.hook(__func__) : CUDA_SUCCESS;      \
    if (injected) return injected;                                                   \
    __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define STARTED \
    ANYWHERE;   \
    REQUIRE(started_in == getpid(), NOT_INITIALIZED)
#define IN_CONTEXT \
    STARTED;       \
    REQUIRE(retained && depth && contexts[depth - 1] == PRIMARY, INVALID_CONTEXT)
#define UNSAFE_IN_CAPTURE \
    IN_CONTEXT;           \
    REQUIRE(!emulator.captures || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED, STREAM_CAPTURE_UNSUPPORTED)

static void *create(size_t bytes) { return emulator.live++, calloc(1, bytes); }

static CUresult destroy(void *object) { return emulator.live--, free(object), CUDA_SUCCESS; }

/* The driver and its cards. */

CUresult cuInit(unsigned flags) {
    ANYWHERE;
    if (!emulator.devices) return CUDA_ERROR_NO_DEVICE;
    if (!started_in) started_in = getpid();
    return started_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDriverGetVersion(int *version) { ANYWHERE; return *version = emulator.version, CUDA_SUCCESS; }

CUresult cuGetErrorName(CUresult error, const char **name) {
#define KNOWN(code) if (error == code) return *name = #code, CUDA_SUCCESS
    KNOWN(CUDA_ERROR_OUT_OF_MEMORY);
    KNOWN(CUDA_ERROR_LAUNCH_FAILED);
    KNOWN(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH);
    return *name = NULL, CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    return cuGetErrorName(error, text) ? CUDA_ERROR_INVALID_VALUE : (*text = "emulated error", CUDA_SUCCESS);
}

CUresult cuDeviceGetCount(int *count) { STARTED; return *count = emulator.devices, CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice *device, int index) {
    STARTED;
    REQUIRE(index < emulator.devices, INVALID_DEVICE);
    return *device = index, CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
    STARTED;
    return snprintf(name, room, "Emulated card %d", device), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    STARTED;
    switch (attribute) { /* The rates are an H100's. */
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = emulator.capability / 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = emulator.capability % 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = emulator.shared_bytes, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = 132, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return *value = 1980000, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return *value = 2619000, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return *value = 5120, CUDA_SUCCESS;
    default: return misuse(__func__, "it does not know the attribute", CUDA_ERROR_INVALID_VALUE);
    }
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode old = capture_mode;
    return capture_mode = *mode, *mode = old, CUDA_SUCCESS;
}

/* Contexts. */

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    STARTED;
    return retained++, emulator.live++, *context = PRIMARY, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    STARTED;
    REQUIRE(retained, INVALID_CONTEXT);
    return retained--, emulator.live--, CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    STARTED;
    REQUIRE(context && depth < 16, INVALID_CONTEXT);
    return contexts[depth++] = context, CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    STARTED;
    REQUIRE(depth, INVALID_CONTEXT);
    return *context = contexts[--depth], CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    STARTED;
    return *context = depth ? contexts[depth - 1] : NULL, CUDA_SUCCESS;
}

/* Modules. For each image, the tests leave a file in FOLDER, under the image's checksum: the CPU's build of the same
   source, or the description of a kernel of Triton's. */

static uint32_t adler32(const unsigned char *data, size_t bytes) {
    uint32_t low = 1, high = 0;
    while (bytes--) low = (low + *data++) % 65521, high = (high + low) % 65521;
    return high << 16 | low;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT;
    size_t bytes;
    if (memcmp(image, ELFMAG, SELFMAG) == 0) {
        const Elf64_Ehdr *elf = image;
        int arch = (elf->e_ident[EI_ABIVERSION] < 8 ? elf->e_flags : elf->e_flags >> 8) & 0xFF;
        if (arch / 10 != emulator.capability / 10 || arch > emulator.capability) return CUDA_ERROR_NO_BINARY_FOR_GPU;
        bytes = elf->e_phoff + elf->e_phnum * elf->e_phentsize;
    } else {
        int major, minor, arch;
        const char *head = strstr(image, ".version");
        REQUIRE(head && sscanf(head, ".version %d.%d .target sm_%d", &major, &minor, &arch) == 3, INVALID_IMAGE);
        REQUIRE(major == 8 && minor <= 8, INVALID_PTX); /* That of CUDA 12.9. */
        if (emulator.version < 12090) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
        if (arch > emulator.capability) return CUDA_ERROR_INVALID_PTX;
        bytes = strlen(image);
    }
    char path[4096];
    int stem = snprintf(path, sizeof path, FOLDER "/%zu-%u", bytes, adler32(image, bytes));
    struct CUmod_st found = {.allowed_shared_bytes = 48 << 10};
    strcpy(path + stem, ".txt");
    FILE *text = fopen(path, "r");
    if (text) {
        int fields = fscanf(text, "%255s %u %u %u %4095[^\n]", found.name, &found.kernel.parameter_count,
                            &found.kernel.max_threads, &found.shared_bytes, found.source);
        fclose(text);
        REQUIRE(fields == 5, INVALID_IMAGE);
    } else if (strcpy(path + stem, ".so"), !(found.library = dlopen(path, RTLD_NOW))) {
        return misuse(__func__, dlerror(), CUDA_ERROR_INVALID_IMAGE);
    }
    *module = create(sizeof found);
    return **module = found, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    IN_CONTEXT;
    char symbol[1024];
    snprintf(symbol, sizeof symbol, "entry_%s", name);
    *function = module->library ? dlsym(module->library, symbol) : strcmp(name, module->name) ? NULL : &module->kernel;
    REQUIRE(*function, NOT_FOUND);
    return CUDA_SUCCESS;
}

/* The module of a kernel of Triton's, or NULL for one of our own. */
static CUmodule triton_module(const entry *kernel) {
    return kernel->run ? NULL : (CUmodule)((char *)kernel - offsetof(struct CUmod_st, kernel));
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    IN_CONTEXT;
    CUmodule module = triton_module((const entry *)function);
    REQUIRE(module && attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE);
    REQUIRE(value <= emulator.shared_bytes, INVALID_VALUE);
    return module->allowed_shared_bytes = value, CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    IN_CONTEXT;
    if (module->library) dlclose(module->library);
    return destroy(module);
}

/* Memory. It ends at a page that nothing may touch. */

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    UNSAFE_IN_CAPTURE;
    REQUIRE(bytes, INVALID_VALUE);
    size_t page = getpagesize(), usable = round_up(bytes, page);
    char *mapping = mmap(NULL, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED || mprotect(mapping + page, usable, PROT_READ | PROT_WRITE))
        return CUDA_ERROR_OUT_OF_MEMORY;
    memset(mapping + page, 0xFF, usable);
    char *start = mapping + page + usable - round_up(bytes, ALIGNMENT);
    struct allocation *added = create(sizeof *added);
    *added = (struct allocation){allocations, mapping, start, usable + 2 * page, bytes};
    allocations = added;
    return *address = (uintptr_t)start | ON_CARD, CUDA_SUCCESS;
}

static struct allocation *holding(struct allocation *list, const char *start, size_t bytes) {
    while (list && !(start >= list->start && start + bytes <= list->start + list->bytes)) list = list->next;
    return list;
}

/* Where the host finds these bytes of the card's, or NULL if they are not within one allocation. */
static char *mapped(CUdeviceptr address, size_t bytes) {
    char *start = (char *)(uintptr_t)(address ^ ON_CARD);
    return holding(allocations, start, bytes) ? start : NULL;
}

CUresult cuMemHostAlloc(void **start, size_t bytes, unsigned flags) {
    UNSAFE_IN_CAPTURE;
    struct allocation *added = create(sizeof *added);
    *added = (struct allocation){.next = pinned, .start = malloc(bytes), .bytes = bytes};
    return pinned = added, *start = added->start, CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *start) {
    UNSAFE_IN_CAPTURE;
    struct allocation **link = &pinned, *found;
    while ((found = *link) && found->start != start) link = &found->next;
    REQUIRE(found, INVALID_VALUE);
    return *link = found->next, free(start), destroy(found);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **data, CUdeviceptr address) {
    IN_CONTEXT;
    REQUIRE(count == 1 && *attributes == CU_POINTER_ATTRIBUTE_MEMORY_TYPE, NOT_SUPPORTED);
    bool is_pinned = holding(pinned, (char *)(uintptr_t)address, 1);
    *(unsigned *)*data = mapped(address, 1) ? CU_MEMORYTYPE_DEVICE : is_pinned ? CU_MEMORYTYPE_HOST : 0;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    UNSAFE_IN_CAPTURE;
    struct allocation **link = &allocations, *found;
    while ((found = *link) && ((uintptr_t)found->start | ON_CARD) != address) link = &found->next;
    REQUIRE(found, INVALID_VALUE);
    *link = found->next;
    munmap(found->mapping, found->mapped);
    return destroy(found);
}

/* Lists of work. */

static work *insert(work **link, const work *item) {
    work *added = malloc(sizeof *added);
    *added = *item;
    added->next = *link;
    return *link = added;
}

static CUresult append(work **link, const work *items) {
    while (*link) link = &(*link)->next;
    for (; items; items = items->next) link = &insert(link, items)->next;
    return CUDA_SUCCESS;
}

static void discard(work **list) {
    for (work *item; (item = *list); free(item)) *list = item->next;
}

/* Every kernel of ours takes two addresses, and then 64-bit numbers. One of Triton's has exactly its threads. */
static CUresult describe(work *item, const CUDA_KERNEL_NODE_PARAMS *launch) {
    const entry *kernel = (const entry *)launch->func;
    REQUIRE(launch->gridDimY == 1 && launch->gridDimZ == 1, INVALID_VALUE);
    REQUIRE(launch->blockDimY == 1 && launch->blockDimZ == 1, INVALID_VALUE);
    REQUIRE(launch->gridDimX >= 1 && launch->gridDimX <= INT32_MAX, INVALID_VALUE);
    REQUIRE(launch->blockDimX >= 1 && launch->blockDimX <= kernel->max_threads, INVALID_VALUE);
    CUmodule module = triton_module(kernel);
    REQUIRE(launch->sharedMemBytes == (module ? module->shared_bytes : 0) && !launch->extra, INVALID_VALUE);
    REQUIRE(!module || launch->sharedMemBytes <= module->allowed_shared_bytes, INVALID_VALUE);
    REQUIRE(!module || launch->blockDimX == kernel->max_threads, INVALID_VALUE);
    *item = (work){.kernel = kernel, .blocks = launch->gridDimX, .threads = launch->blockDimX};
    for (unsigned i = 0; i < kernel->parameter_count; i++) {
        REQUIRE(launch->kernelParams[i], INVALID_VALUE);
        int64_t value = *(int64_t *)launch->kernelParams[i];
        item->parameters[i] = i < 2 ? (intptr_t)mapped(value, 1) : value;
    }
    return CUDA_SUCCESS;
}

/* Calls `interpreter.launch` with the kernel's source, its blocks, the sizes of its two memories, and its parameters. */
static const char *interpret(CUmodule module, const work *item) {
    int (*enter)(void) = dlsym(RTLD_DEFAULT, "PyGILState_Ensure");
    int (*run)(const char *) = dlsym(RTLD_DEFAULT, "PyRun_SimpleString");
    void (*leave)(int) = dlsym(RTLD_DEFAULT, "PyGILState_Release");
    if (!enter) return "Triton's interpreter needs a process of Python";
    static char code[32768];
    char *end = code + sprintf(code, "import sys; sys.path += ['" ROOT "'][: '" ROOT "' not in sys.path]\n");
    end += sprintf(end, "from tests.support.emulator.interpreter import launch\n");
    end += sprintf(end, "launch('%s', '%s', %u, [", module->source, module->name, item->blocks);
    for (int i = 0; i < 2; i++) end += sprintf(end, "%zu, ", holding(allocations, (char *)item->parameters[i], 1)->bytes);
    end += sprintf(end, "], [");
    for (unsigned i = 0; i < module->kernel.parameter_count; i++) end += sprintf(end, "%ld, ", item->parameters[i]);
    sprintf(end, "], %d)", item->is_early);
    int state = enter(), failed = run(code);
    leave(state);
    return failed ? "Triton's interpreter failed" : NULL;
}

/* Streams. The default one is other libraries', and so is any that waits for it. Ours may only be ordered with it. */

static CUstream named(CUstream stream) { return !stream || stream == CU_STREAM_LEGACY ? &default_stream : stream; }

/* Does the stream's work until so many of its items are done. Returns NULL, or what a kernel did wrong. */
static const char *advance(CUstream stream, uint64_t done) {
    const char *wrong = NULL;
    for (work *item; !wrong && stream->done < done && (item = stream->first); free(item)) {
        stream->first = item->next;
        stream->done++;
        CUmodule module = item->kernel ? triton_module(item->kernel) : NULL;
        if (module) wrong = interpret(module, item);
        else if (item->kernel) wrong = run_grid(item->kernel, item->blocks, item->threads, item->parameters);
        else if (item->after) wrong = advance(item->after, item->done);
        else if (item->from) memcpy(item->to, item->from, item->bytes);
        else memset(item->to, 0, item->bytes);
    }
    return wrong;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == CU_STREAM_NON_BLOCKING, INVALID_VALUE);
    return *stream = create(sizeof **stream), CUDA_SUCCESS;
}

/* Another stream may still wait for this one, so its memory is kept. */
CUresult cuStreamDestroy(CUstream stream) {
    IN_CONTEXT;
    discard(&stream->first);
    return emulator.live--, CUDA_SUCCESS;
}

static void discard_all(CUstream *stream) { discard(&(*stream)->first); }

CUresult cuStreamSynchronize(CUstream given) {
    __attribute__((cleanup(discard_all))) CUstream stream = named(given); /* A wait that fails leaves no work either. */
    UNSAFE_IN_CAPTURE;
    const char *wrong = advance(stream, UINT64_MAX);
    return wrong ? misuse("a kernel", wrong, CUDA_ERROR_LAUNCH_FAILED) : CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    IN_CONTEXT;
    return stream->is_capturing = true, emulator.captures++, CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    IN_CONTEXT;
    return stream->is_capturing = false, emulator.captures--, *graph = create(sizeof **graph), CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    IN_CONTEXT;
    return *status = named(stream)->is_capturing, CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) { IN_CONTEXT; return *event = create(sizeof **event), CUDA_SUCCESS; }

CUresult cuEventDestroy(CUevent event) { IN_CONTEXT; return destroy(event); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT;
    *event = (struct CUevent_st){named(stream), named(stream)->done};
    for (work *item = event->stream->first; item; item = item->next) event->done++;
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    IN_CONTEXT;
    return append(&named(stream)->first, &(work){.after = event->stream, .done = event->done});
}

/* Copies. A run's copies must not wait for the host, which those of pageable memory do. */

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    REQUIRE(stream && mapped(to, bytes) && holding(pinned, from, bytes), INVALID_VALUE);
    return append(&stream->first, &(work){.to = mapped(to, bytes), .from = from, .bytes = bytes});
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    REQUIRE(stream && mapped(from, bytes) && holding(pinned, to, bytes), INVALID_VALUE);
    return append(&stream->first, &(work){.to = to, .from = mapped(from, bytes), .bytes = bytes});
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    void *ends[] = {(void *)(uintptr_t)to, (void *)(uintptr_t)from};
    for (int i = 0; i < 2; i++) ends[i] = (uintptr_t)ends[i] & ON_CARD ? mapped((uintptr_t)ends[i], bytes) : ends[i];
    REQUIRE(ends[0] && ends[1], INVALID_VALUE);
    return append(&named(stream)->first, &(work){.to = ends[0], .from = ends[1], .bytes = bytes});
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    REQUIRE(stream && !value && mapped(to, bytes), INVALID_VALUE);
    return append(&stream->first, &(work){.to = mapped(to, bytes), .bytes = bytes});
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void **parameters, void **extra) {
    IN_CONTEXT;
    REQUIRE(stream, INVALID_VALUE);
    work item;
    CUDA_KERNEL_NODE_PARAMS launch = {function, gx, gy, gz, bx, by, bz, shared, parameters, extra};
    return describe(&item, &launch) ?: append(&stream->first, &item);
}

/* Graphs. A node runs as early as its dependency lets it, which is before any that was added earlier. */

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
    STARTED;
    return *graph = create(sizeof **graph), CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *launch) {
    IN_CONTEXT;
    REQUIRE(count <= 1, NOT_SUPPORTED);
    work item, *before = count ? graph->first : NULL;
    while (before && before != *dependencies) before = before->next;
    REQUIRE(before || !count, INVALID_VALUE);
    return describe(&item, launch) ?: (*node = insert(before ? &before->next : &graph->first, &item), CUDA_SUCCESS);
}

/* Only a kernel that waits for the previous one itself may start early. The interpreter checks that it does so first. */
CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                   const CUgraphEdgeData *edge, size_t count) {
    STARTED;
    REQUIRE(count == 1 && *to == graph->first && edge->type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC, NOT_SUPPORTED);
    REQUIRE(edge->from_port == CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC && !edge->to_port, INVALID_VALUE);
    REQUIRE(triton_module((*to)->kernel) && emulator.capability >= 90, INVALID_VALUE);
    graph->first = (*to)->next;
    (*to)->next = (*from)->next;
    (*to)->is_early = true;
    return (*from)->next = *to, CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    IN_CONTEXT;
    *executable = create(sizeof **executable);
    return append(&(*executable)->first, graph->first);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    IN_CONTEXT;
    REQUIRE(stream, INVALID_VALUE);
    return append(&stream->first, executable->first);
}

CUresult cuGraphDestroy(CUgraph graph) { STARTED; return discard(&graph->first), destroy(graph); }

CUresult cuGraphExecDestroy(CUgraphExec graph) { STARTED; return discard(&graph->first), destroy(graph); }
