/* Drives OpenCL 1.2 and later. The image is source text, which the device's own compiler builds at load time. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "kiln_device.h"
#include "opencl_api.h"

#define LIBRARY "libOpenCL.so.1"
#define MOST_PLATFORMS 32
#define MOST_DEVICES 256
#define NOT_CPUS (CL_DEVICE_TYPE_GPU | CL_DEVICE_TYPE_ACCELERATOR)
#define ANY_TYPE (NOT_CPUS | CL_DEVICE_TYPE_CPU)

typedef struct functions {
#define DECLARE(result, function, ...) result (*function)(__VA_ARGS__);
    OPENCL_FUNCTIONS(DECLARE)
} functions;

struct kiln_hardware {
    functions cl;
    const kiln_device *spec;
    void *platform, *device, *context, *program;
    char name[512];
    uint64_t type;
};

/* A kernel object holds its arguments, so no two threads can share one. */
struct kiln_queue {
    const kiln_hardware *hardware;
    void *commands, *arena;
    void *kernels[];
};

static kiln_status check(const char *call, int32_t error) {
    if (error == CL_SUCCESS) return KILN_OK;
    if (error == CL_MEM_OBJECT_ALLOCATION_FAILURE || error == CL_OUT_OF_HOST_MEMORY)
        return kiln_refuse(KILN_NO_RESOURCES, "%s ran out of memory, with OpenCL's error %d.", call, error);
    return kiln_refuse(KILN_DEVICE_FAILED, "%s failed with OpenCL's error %d.", call, error);
}

#define CALL(hardware, function, ...) check(#function, (hardware)->cl.function(__VA_ARGS__))

/* Finding the device */

static kiln_status find_functions(functions *cl) {
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_NODELETE);
    if (!library)
        return kiln_refuse(KILN_NO_DEVICE, "OpenCL cannot be loaded: %s. Install its loader and the device's driver.",
                           dlerror());
#define FIND(result, function, ...)                  \
    if (!(cl->function = dlsym(library, #function))) \
        return kiln_refuse(KILN_NO_DEVICE, LIBRARY " lacks " #function ". Install one for OpenCL 1.2 or later.");
    OPENCL_FUNCTIONS(FIND)
    return KILN_OK;
}

/* Returns a property that is a `cl_ulong` or a bit field, or 0 if the device does not know the property. */
static uint64_t property(const kiln_hardware *hardware, void *device, uint32_t what) {
    uint64_t value = 0;
    hardware->cl.clGetDeviceInfo(device, what, sizeof value, &value, NULL);
    return value;
}

/* The index counts the GPUs and accelerators of all platforms, and then their CPUs. */
static kiln_status find_device(kiln_hardware *hardware) {
    const functions *cl = &hardware->cl;
    void *platforms[MOST_PLATFORMS], *devices[MOST_DEVICES];
    uint32_t platform_count, count;
    if (cl->clGetPlatformIDs(MOST_PLATFORMS, platforms, &platform_count) != CL_SUCCESS) platform_count = 0;
    int32_t seen = 0;
    for (int cpus = 0; cpus <= 1; cpus++) {
        for (uint32_t p = 0; p < platform_count && p < MOST_PLATFORMS; p++) {
            if (cl->clGetDeviceIDs(platforms[p], ANY_TYPE, MOST_DEVICES, devices, &count) != CL_SUCCESS) continue;
            for (uint32_t d = 0; d < count && d < MOST_DEVICES; d++) {
                hardware->type = property(hardware, devices[d], CL_DEVICE_TYPE);
                bool is_cpu = !(hardware->type & NOT_CPUS);
                if (is_cpu != cpus || seen++ != hardware->spec->index) continue;
                hardware->platform = platforms[p];
                hardware->device = devices[d];
                return KILN_OK;
            }
        }
    }
    if (!seen)
        return kiln_refuse(KILN_NO_DEVICE, "OpenCL finds no device on this machine. Install the device's driver.");
    return kiln_refuse(KILN_NO_DEVICE, "Its index is %d, but OpenCL finds only %d %s on this machine.",
                       hardware->spec->index, seen, seen == 1 ? "device" : "devices");
}

/* PoCL 3.1 crashes if two threads make the first query for its devices at once. The threads may be in different
   libraries, which share no mutex, so they lock a folder that belongs to this process alone. */
static kiln_status find_device_locked(kiln_hardware *hardware) {
    int lock = open("/proc/self/fd", O_RDONLY | O_CLOEXEC);
    if (lock < 0) return find_device(hardware);
    while (flock(lock, LOCK_EX) != 0 && errno == EINTR) continue;
    kiln_status status = find_device(hardware);
    flock(lock, LOCK_UN); /* Closing would not unlock it if a forked child has a copy of the descriptor. */
    close(lock);
    return status;
}

static kiln_status read_name(kiln_hardware *hardware) {
    char device[250], platform[250];
    KILN_TRY(CALL(hardware, clGetDeviceInfo, hardware->device, CL_DEVICE_NAME, sizeof device, device, NULL));
    KILN_TRY(CALL(hardware, clGetPlatformInfo, hardware->platform, CL_PLATFORM_NAME, sizeof platform, platform, NULL));
    snprintf(hardware->name, sizeof hardware->name, "%s (%s)", device, platform);
    return KILN_OK;
}

/* Building */

static kiln_status check_threads(const kiln_hardware *hardware, const kiln_device_kernel *kernel, size_t most) {
    if ((size_t)kernel->threads <= most) return KILN_OK;
    return kiln_refuse(KILN_NO_DEVICE,
                       "%s has blocks of %d threads, and %s gives it %zu. Compile with a lower max_threads.",
                       kernel->name, kernel->threads, hardware->name, most);
}

static kiln_status check_device(const kiln_hardware *hardware) {
    const kiln_device *spec = hardware->spec;
    if (spec->refuses_cpu && !(hardware->type & NOT_CPUS))
        return kiln_refuse(KILN_NO_DEVICE, "%s is a CPU, and the spec has allow_cpu set to false. Install the driver "
                                           "of a GPU or an accelerator.", hardware->name);
    if (spec->needs_float64 && !property(hardware, hardware->device, CL_DEVICE_DOUBLE_FP_CONFIG))
        return kiln_refuse(KILN_NO_DEVICE, "%s lacks float64. Compile with the device's float64 set to false.",
                           hardware->name);
    void *device = hardware->device;
    size_t most;
    KILN_TRY(CALL(hardware, clGetDeviceInfo, device, CL_DEVICE_MAX_WORK_GROUP_SIZE, sizeof most, &most, NULL));
    for (int32_t i = 0; i < spec->kernel_count; i++) KILN_TRY(check_threads(hardware, &spec->kernels[i], most));
    return KILN_OK;
}

static kiln_status refuse_build(const kiln_hardware *hardware, int32_t error) {
    const functions *cl = &hardware->cl;
    if (error == CL_COMPILER_NOT_AVAILABLE || error == CL_INVALID_BUILD_OPTIONS)
        return kiln_refuse(KILN_NO_DEVICE, "%s has no compiler for OpenCL C 1.2.", hardware->name);
    if (error == CL_OUT_OF_HOST_MEMORY) return check("clBuildProgram", error);
    size_t bytes = 0;
    cl->clGetProgramBuildInfo(hardware->program, hardware->device, CL_PROGRAM_BUILD_LOG, 0, NULL, &bytes);
    char *log = calloc(1, bytes + 1);
    if (log) cl->clGetProgramBuildInfo(hardware->program, hardware->device, CL_PROGRAM_BUILD_LOG, bytes, log, NULL);
    kiln_status status = kiln_refuse(KILN_DEVICE_FAILED, "%s cannot build the kernels, with OpenCL's error %d.\n%s",
                                     hardware->name, error, log ? log : "");
    free(log);
    return status;
}

/* Creates the context and compiles the kernels. Without `-w`, some drivers print their warnings. */
static kiln_status build(kiln_hardware *hardware) {
    const functions *cl = &hardware->cl;
    const kiln_image *source = &hardware->spec->modules[0].images[0];
    const intptr_t properties[] = {CL_CONTEXT_PLATFORM, (intptr_t)hardware->platform, 0};
    int32_t error;
    hardware->context = cl->clCreateContext(properties, 1, &hardware->device, NULL, NULL, &error);
    KILN_TRY(check("clCreateContext", error));
    if (!hardware->spec->kernel_count) return KILN_OK;
    hardware->program = cl->clCreateProgramWithSource(hardware->context, 1, &source->data, NULL, &error);
    KILN_TRY(check("clCreateProgramWithSource", error));
    uint64_t floats = property(hardware, hardware->device, CL_DEVICE_SINGLE_FP_CONFIG);
    bool rounds = floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
    const char *options = rounds ? "-cl-std=CL1.2 -w -cl-fp32-correctly-rounded-divide-sqrt" : "-cl-std=CL1.2 -w";
    error = cl->clBuildProgram(hardware->program, 1, &hardware->device, options, NULL, NULL);
    return error == CL_SUCCESS ? KILN_OK : refuse_build(hardware, error);
}

/* A kernel that needs many registers may be given fewer threads than the device has. */
static kiln_status check_kernel(const kiln_hardware *hardware, const kiln_device_kernel *kernel, void *built) {
    void *device = hardware->device;
    size_t most;
    uint64_t shared, room = property(hardware, device, CL_DEVICE_LOCAL_MEM_SIZE);
    KILN_TRY(CALL(hardware, clGetKernelWorkGroupInfo, built, device, CL_KERNEL_WORK_GROUP_SIZE, sizeof most, &most,
                  NULL));
    KILN_TRY(check_threads(hardware, kernel, most));
    KILN_TRY(CALL(hardware, clGetKernelWorkGroupInfo, built, device, CL_KERNEL_LOCAL_MEM_SIZE, sizeof shared, &shared,
                  NULL));
    if (shared <= room) return KILN_OK;
    return kiln_refuse(KILN_NO_DEVICE,
                       "%s takes %" PRIu64 " bytes of local memory, and %s has %" PRIu64
                       ". Compile with a lower shared_bytes.",
                       kernel->name, shared, hardware->name, room);
}

static kiln_status prepare(kiln_hardware *hardware) {
    KILN_TRY(find_functions(&hardware->cl));
    KILN_TRY(find_device_locked(hardware));
    KILN_TRY(read_name(hardware));
    KILN_TRY(check_device(hardware));
    KILN_TRY(build(hardware));
    for (int32_t i = 0; i < hardware->spec->kernel_count; i++) {
        const kiln_device_kernel *kernel = &hardware->spec->kernels[i];
        int32_t error;
        void *built = hardware->cl.clCreateKernel(hardware->program, kernel->name, &error);
        KILN_TRY(check("clCreateKernel", error));
        kiln_status status = check_kernel(hardware, kernel, built);
        hardware->cl.clReleaseKernel(built);
        KILN_TRY(status);
    }
    return KILN_OK;
}

static void close_hardware(kiln_hardware *hardware) {
    if (hardware->program) hardware->cl.clReleaseProgram(hardware->program);
    if (hardware->context) hardware->cl.clReleaseContext(hardware->context);
    free(hardware);
}

static kiln_status open_hardware(const kiln_device *device, kiln_hardware **hardware) {
    kiln_hardware *made = calloc(1, sizeof *made);
    if (!made) return kiln_refuse(KILN_NO_RESOURCES, "There is no memory to open it.");
    made->spec = device;
    kiln_status status = prepare(made);
    if (status == KILN_OK) *hardware = made;
    else close_hardware(made);
    return status;
}

static kiln_identity identify(const kiln_hardware *hardware) {
    const char *type = hardware->type & CL_DEVICE_TYPE_GPU ? "gpu" : hardware->type & NOT_CPUS ? "accelerator" : "cpu";
    return (kiln_identity){hardware->name, type};
}

/* Memory */

static void *buffer_of(kiln_memory memory) { return (void *)(uintptr_t)memory; }

/* Uploads explicitly, since a buffer that is created with its contents may stay on the host until a run needs it. */
static kiln_status upload(const kiln_hardware *hardware, void *buffer, size_t bytes, const void *contents) {
    int32_t error;
    void *commands = hardware->cl.clCreateCommandQueue(hardware->context, hardware->device, 0, &error);
    KILN_TRY(check("clCreateCommandQueue", error));
    kiln_status status =
        CALL(hardware, clEnqueueWriteBuffer, commands, buffer, false, 0, bytes, contents, 0, NULL, NULL);
    if (status == KILN_OK) status = CALL(hardware, clFinish, commands);
    hardware->cl.clReleaseCommandQueue(commands);
    return status;
}

static kiln_status allocate(kiln_hardware *hardware, uint64_t bytes, const void *contents, kiln_memory *memory) {
    uint64_t most = property(hardware, hardware->device, CL_DEVICE_MAX_MEM_ALLOC_SIZE);
    if (most > SIZE_MAX) most = SIZE_MAX;
    if (bytes > most)
        return kiln_refuse(KILN_NO_RESOURCES, "%s %" PRIu64 " bytes, and %s allocates at most %" PRIu64 " at once.",
                           contents ? "The weights take" : "A context takes", bytes, hardware->name, most);
    int32_t error;
    uint64_t access = contents ? CL_MEM_READ_ONLY : CL_MEM_READ_WRITE;
    void *buffer = hardware->cl.clCreateBuffer(hardware->context, access, (size_t)bytes, NULL, &error);
    KILN_TRY(check("clCreateBuffer", error));
    kiln_status status = contents ? upload(hardware, buffer, (size_t)bytes, contents) : KILN_OK;
    if (status == KILN_OK) *memory = (uintptr_t)buffer;
    else hardware->cl.clReleaseMemObject(buffer);
    return status;
}

static void release(kiln_hardware *hardware, kiln_memory memory) { hardware->cl.clReleaseMemObject(buffer_of(memory)); }

/* Queues */

static void close_queue(kiln_queue *queue) {
    const kiln_hardware *hardware = queue->hardware;
    for (int32_t i = 0; i < hardware->spec->kernel_count && queue->kernels[i]; i++)
        hardware->cl.clReleaseKernel(queue->kernels[i]);
    if (queue->commands) hardware->cl.clReleaseCommandQueue(queue->commands);
    free(queue);
}

static kiln_status init_queue(kiln_queue *queue, void *weights) {
    const kiln_hardware *hardware = queue->hardware;
    int32_t error;
    queue->commands = hardware->cl.clCreateCommandQueue(hardware->context, hardware->device, 0, &error);
    KILN_TRY(check("clCreateCommandQueue", error));
    for (int32_t i = 0; i < hardware->spec->kernel_count; i++) {
        queue->kernels[i] = hardware->cl.clCreateKernel(hardware->program, hardware->spec->kernels[i].name, &error);
        KILN_TRY(check("clCreateKernel", error));
        KILN_TRY(CALL(hardware, clSetKernelArg, queue->kernels[i], 0, sizeof queue->arena, &queue->arena));
        KILN_TRY(CALL(hardware, clSetKernelArg, queue->kernels[i], 1, sizeof weights, &weights));
    }
    return KILN_OK;
}

static kiln_status open_queue(kiln_hardware *hardware, kiln_memory arena, uint64_t arena_bytes, kiln_memory weights,
                              kiln_queue **queue) {
    (void)arena_bytes;
    kiln_queue *made = calloc(1, sizeof *made + (size_t)hardware->spec->kernel_count * sizeof(void *));
    if (!made) return kiln_refuse(KILN_NO_RESOURCES, "There is no memory for a queue.");
    made->hardware = hardware;
    made->arena = buffer_of(arena);
    kiln_status status = init_queue(made, buffer_of(weights));
    if (status == KILN_OK) *queue = made;
    else close_queue(made);
    return status;
}

static kiln_status copy_in(kiln_queue *queue, uint64_t offset, const void *from, size_t bytes) {
    return CALL(queue->hardware, clEnqueueWriteBuffer, queue->commands, queue->arena, false, (size_t)offset, bytes,
                from, 0, NULL, NULL);
}

/* A region ends with its copies out. Flushing there lets the device work while the host does something else. */
static kiln_status copy_out(kiln_queue *queue, uint64_t offset, void *to, size_t bytes) {
    KILN_TRY(CALL(queue->hardware, clEnqueueReadBuffer, queue->commands, queue->arena, false, (size_t)offset, bytes, to,
                  0, NULL, NULL));
    return CALL(queue->hardware, clFlush, queue->commands);
}

static kiln_status launch(kiln_queue *queue, int32_t number, int64_t blocks, const int64_t *numbers) {
    const kiln_hardware *hardware = queue->hardware;
    const kiln_device_kernel *kernel = &hardware->spec->kernels[number];
    size_t local = (size_t)kernel->threads, global;
    if (__builtin_mul_overflow(blocks, local, &global))
        return kiln_refuse(KILN_DEVICE_FAILED, "%s has %" PRId64 " blocks, which are too many.", kernel->name, blocks);
    for (int32_t i = 0; i < kernel->number_count; i++)
        KILN_TRY(CALL(hardware, clSetKernelArg, queue->kernels[number], (uint32_t)i + 2, sizeof *numbers, numbers + i));
    return check(kernel->name, hardware->cl.clEnqueueNDRangeKernel(queue->commands, queue->kernels[number], 1, NULL,
                                                                   &global, &local, 0, NULL, NULL));
}

static kiln_status wait_for(kiln_queue *queue) { return CALL(queue->hardware, clFinish, queue->commands); }

const kiln_driver kiln_opencl_driver = {
    .kind = "opencl",
    .open = open_hardware,
    .close = close_hardware,
    .identify = identify,
    .allocate = allocate,
    .release = release,
    .open_queue = open_queue,
    .close_queue = close_queue,
    .copy_in = copy_in,
    .copy_out = copy_out,
    .launch = launch,
    .wait = wait_for,
};
