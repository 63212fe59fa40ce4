/* This header has the types with which the generated code describes devices, and the interface of a driver. Only a
   library that runs a step on a device has it. device.c implements the part that all drivers share. */
#ifndef KILN_DEVICE_H
#define KILN_DEVICE_H

#include "kiln_runtime.h"

/* An image holds kernels in a form that a driver can load. A zero byte follows, so a text image is a C string. */
typedef struct kiln_image {
    const char *suffix; /* The suffix of the image's file, such as "cl" or "ptx". */
    const char *data;   /* The data is aligned to KILN_ALIGNMENT. */
} kiln_image;

/* A module holds kernels that are loaded together. Each of its images has them all, and the first that loads is used. */
typedef struct kiln_module {
    int32_t image_count;
    const kiln_image *images;
} kiln_module;

/* A kernel's parameters are the arena, the weights, and then `number_count` 64-bit integers. Triton adds two pointers
   to scratch memory after those, which none of our kernels use. */
typedef struct kiln_device_kernel {
    const char *name;
    int32_t module;
    int32_t shared_bytes; /* A launch must ask for this much shared memory, beyond what the kernel declares. */
    int32_t threads;      /* The number of threads in a block. */
    int32_t number_count;
    bool has_checks;   /* A kernel with checks may set the fault word, which is the first 32 bits of the arena. */
    bool starts_early; /* The kernel itself waits for the previous one, so it may be started before that has ended. */
} kiln_device_kernel;

/* This describes a device of the spec, and the kernels that the library runs on it. */
typedef struct kiln_device {
    const char *name; /* The name from the spec also names the device's section in weights.bin. */
    const struct kiln_driver *driver;
    int32_t index; /* This picks one of the devices that the driver finds on the machine. */
    bool needs_float64;
    bool refuses_cpu; /* If this is set, the device must be a GPU or an accelerator. */
    int32_t module_count, kernel_count; /* There may be no kernels. An OpenCL device has one module. */
    const kiln_module *modules;
    const kiln_device_kernel *kernels;
    uint64_t weights_bytes, arena_bytes; /* With open sizes the second is 0, and `kiln_fit_arena` sets it. */
} kiln_device;

/* Each driver defines these three structs for itself. */
typedef struct kiln_hardware kiln_hardware;   /* An open device with its kernels. A model's contexts share it. */
typedef struct kiln_queue kiln_queue;         /* A queue does its work in order, and serves one thread at a time. */
typedef struct kiln_recording kiln_recording; /* A sequence of launches that can be queued again in one call. */
typedef uint64_t kiln_memory;                 /* The address or handle of device memory. It is never 0. */

/* Any thread may call a driver's functions, which leave the thread's state as it was. A forked child calls none.

   A function that fails returns the result of `kiln_refuse`, and leaves nothing to be freed. Its message is a sentence,
   before which the caller puts the device's name. The status is KILN_NO_DEVICE if this machine has no such driver or
   device, or one that cannot run this build; KILN_NO_RESOURCES if memory is refused; otherwise KILN_DEVICE_FAILED. */
typedef struct kiln_driver {
    const char *kind; /* The kind is spelt as in a spec, such as "cuda". */

    /* Loads the driver's library, which is never unloaded, and then the device's modules and kernels. */
    kiln_status (*open)(const kiln_device *device, kiln_hardware **hardware);
    void (*close)(kiln_hardware *hardware);
    /* Returns the driver's name and type for the device. The strings are valid while the hardware is open. */
    kiln_identity (*identify)(const kiln_hardware *hardware);

    /* `bytes` is above 0. Unless `contents` is NULL, the function uploads that many bytes from it before it returns. */
    kiln_status (*allocate)(kiln_hardware *hardware, uint64_t bytes, const void *contents, kiln_memory *memory);
    void (*release)(kiln_hardware *hardware, kiln_memory memory);

    /* The queue's copies are to and from this arena, and its kernels get this arena and these weights. */
    kiln_status (*open_queue)(kiln_hardware *hardware, kiln_memory arena, uint64_t arena_bytes, kiln_memory weights,
                              kiln_queue **queue);
    void (*close_queue)(kiln_queue *queue);

    /* These three may return before the work is done. The host's buffer is in use until the next `wait`, but `numbers`
       is copied at once. `bytes` and `blocks` are above 0, and `kernel` indexes the device's `kernels`. */
    kiln_status (*copy_in)(kiln_queue *queue, uint64_t offset, const void *from, size_t bytes);
    kiln_status (*copy_out)(kiln_queue *queue, uint64_t offset, void *to, size_t bytes);
    kiln_status (*launch)(kiln_queue *queue, int32_t kernel, int64_t blocks, const int64_t *numbers);
    /* Returns when all that was queued is done. */
    kiln_status (*wait)(kiln_queue *queue);

    /* These four are NULL if the driver cannot record. The launches between the first two calls, perhaps none, are
       recorded instead of run. Nothing else comes between them. A recording is ended even if a launch failed. */
    kiln_status (*begin_recording)(kiln_queue *queue);
    kiln_status (*end_recording)(kiln_queue *queue, kiln_recording **recording);
    kiln_status (*replay)(kiln_queue *queue, kiln_recording *recording);
    /* Frees a recording. No replay of it may have been queued in this run. */
    void (*discard)(kiln_queue *queue, kiln_recording *recording);

    /* These four are NULL unless a `kiln_memory` is an address. The far end of `copy_in` and `copy_out` may then lie in
       a device's memory too, which `holds` tells. */
    kiln_status (*holds)(kiln_hardware *hardware, const void *address, bool *is_held);
    /* Copies between any two memories, or with a NULL `from` fills the device's with zeros, and waits for that. */
    kiln_status (*copy)(kiln_hardware *hardware, void *to, const void *from, size_t bytes);
    /* Has the queue's later work wait for what the caller's stream holds now. */
    kiln_status (*follow)(kiln_queue *queue, void *stream);
    /* Has the caller's stream wait for what the queue holds now. If any of that uses the caller's memory on the host,
       the host waits instead. Closing the queue waits for work that is left in it. */
    kiln_status (*hand_over)(kiln_queue *queue, void *stream);
} kiln_driver;

extern const kiln_driver kiln_opencl_driver, kiln_cuda_driver;

/* The rest of this header is the interface between the generated code and device.c. */

/* Defines an image's data. The assembler copies the file in, which spares the compiler parsing megabytes of numbers. */
#define KILN_EMBED(symbol, path)                                                          \
    __asm__(".pushsection .rodata\n.balign 64\n.globl " #symbol "\n.hidden " #symbol "\n" \
            #symbol ":\n.incbin \"" path "\"\n.byte 0\n.popsection");                     \
    extern const char symbol[] __attribute__((visibility("hidden")))

/* Each value of the fault word stands for one check, which has a message and names its nodes. */
typedef struct kiln_check {
    const char *fault, *site;
} kiln_check;

/* A batch is a sequence of launches on one device, outside any loop, with no other step between them. */
typedef struct kiln_batch {
    int32_t device;
    int32_t size_count; /* The number of sizes that the launches depend on. */
    void (*launches)(kiln_frame *frame, kiln_size *sizes);
} kiln_batch;

typedef struct kiln_device_program {
    int32_t device_count, check_count, batch_count;
    const kiln_device *devices;
    const kiln_check *checks; /* The checks are in the order of the run. A fault word of 1 means the first. */
    const kiln_batch *batches;
    int32_t card;          /* The caller's tensors and the state may lie on this device, unless it is -1. */
    const bool *residents; /* This says of each port whether it may, which is so if a run only copies it. */
} kiln_device_program;

extern const kiln_device kiln_compiled_device_table[];
extern const kiln_device_program kiln_compiled_devices;

/* With open sizes, this is called before anything is queued. It gives each of the device's `count` blocks at least its
   `bytes`, and leaves in `starts` where each starts in the arena and where the last ends. Those last from run to run. */
void kiln_fit_arena(kiln_frame *frame, int32_t device, int32_t count, const double *bytes, kiln_size *starts);

static inline void kiln_at_least(double *bytes, double more) { *bytes = more > *bytes ? more : *bytes; }

/* These queue work on a device. They do nothing after a fault, nor for 0 bytes or 0 blocks. */
void kiln_copy_in(kiln_frame *frame, int32_t device, uint64_t offset, const void *from, kiln_size bytes);
void kiln_copy_out(kiln_frame *frame, int32_t device, uint64_t offset, void *to, kiln_size bytes);
void kiln_enqueue(kiln_frame *frame, int32_t device, int32_t kernel, kiln_size blocks, const int64_t *numbers);
void kiln_enqueue_batch(kiln_frame *frame, int32_t batch, const kiln_size *sizes);

/* Waits until the device has done all its queued work. A check that failed on the device becomes the frame's fault. */
void kiln_await(kiln_frame *frame, int32_t device);

/* Fails if this process is a fork of one in which any Tensorkiln library had opened the driver. It is in lineage.c. */
kiln_status kiln_claim_driver(const char *kind);

#endif
