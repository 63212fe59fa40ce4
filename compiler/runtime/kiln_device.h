/* Devices: what the generated code says of them, and what a driver must do. Only a library that runs a step on a
   device has this file. device.c is the part that all drivers share. */
#ifndef KILN_DEVICE_H
#define KILN_DEVICE_H

#include "kiln_runtime.h"

/* Kernels in a form that a driver can load. A zero byte follows the data, so an image that is text is a C string. */
typedef struct kiln_image {
    const char *suffix; /* Of its file, as in "cl" or "ptx". */
    const char *data;   /* Aligned to KILN_ALIGNMENT. */
} kiln_image;

/* Its parameters are the arena, the weights, and then `number_count` 64-bit integers. */
typedef struct kiln_device_kernel {
    const char *name;
    int32_t threads; /* In a block. */
    int32_t number_count;
    bool has_checks; /* Whether it may set the fault word, which is the first 32 bits of the arena. */
} kiln_device_kernel;

#define KILN_MAX_NUMBERS 126

/* A device of the spec, and what the library runs on it. */
typedef struct kiln_device {
    const char *name; /* The spec's, which is also that of its section in weights.bin. */
    const struct kiln_driver *driver;
    int32_t index; /* Among the machine's devices of this driver. */
    bool needs_float64;
    bool refuses_cpu; /* Whether it must be a GPU or an accelerator. */
    int32_t image_count, kernel_count; /* There may be no kernels. */
    const kiln_image *images;          /* Each holds all the kernels. The first that the device takes is used. */
    const kiln_device_kernel *kernels;
    uint64_t weights_bytes, arena_bytes;
} kiln_device;

/* Each driver defines these for itself. */
typedef struct kiln_hardware kiln_hardware;   /* An open device with its kernels. A model's contexts share it. */
typedef struct kiln_queue kiln_queue;         /* Work that is done in order. It serves one thread at a time. */
typedef struct kiln_recording kiln_recording; /* Launches that can be queued again as one. */
typedef uint64_t kiln_memory;                 /* An address or a handle. It is never 0. */

/* Any thread may call any of these, and is left as it was found. None is called in the child of a fork.

   A function that fails returns what `kiln_refuse` does, and leaves nothing to be freed. Its message is a sentence,
   before which the caller puts the device's name. The status is KILN_NO_DEVICE if this machine has no such driver or
   device, or one that cannot run this build; KILN_NO_RESOURCES if memory is refused; otherwise KILN_DEVICE_FAILED. */
typedef struct kiln_driver {
    const char *kind; /* As in a spec. */

    /* Loads the driver's library, which is never unloaded, and then the device's image and kernels. */
    kiln_status (*open)(const kiln_device *device, kiln_hardware **hardware);
    void (*close)(kiln_hardware *hardware);
    /* What the driver says that it is. The texts last as long as the hardware is open. */
    kiln_identity (*identify)(const kiln_hardware *hardware);

    /* `bytes` is above 0. Unless `contents` is NULL, all of them have been uploaded from it on return. */
    kiln_status (*allocate)(kiln_hardware *hardware, uint64_t bytes, const void *contents, kiln_memory *memory);
    void (*release)(kiln_hardware *hardware, kiln_memory memory);

    /* The queue's copies are to and from this arena, and its kernels get this arena and these weights. */
    kiln_status (*open_queue)(kiln_hardware *hardware, kiln_memory arena, kiln_memory weights, kiln_queue **queue);
    void (*close_queue)(kiln_queue *queue);

    /* These three may return before the work is done. The host's memory stays as it is until the next `wait`, but
       `numbers` does not. `bytes` and `blocks` are above 0, and `kernel` is a place in the device's `kernels`. */
    kiln_status (*copy_in)(kiln_queue *queue, uint64_t offset, const void *from, size_t bytes);
    kiln_status (*copy_out)(kiln_queue *queue, uint64_t offset, void *to, size_t bytes);
    kiln_status (*launch)(kiln_queue *queue, int32_t kernel, int64_t blocks, const int64_t *numbers);
    /* Returns when all that was queued is done. */
    kiln_status (*wait)(kiln_queue *queue);

    /* All four are NULL if the driver cannot record. Between the first two there are only launches, perhaps none, and
       they are recorded instead of run. A recording that was begun is always ended, even if a launch failed. */
    kiln_status (*begin_recording)(kiln_queue *queue);
    kiln_status (*end_recording)(kiln_queue *queue, kiln_recording **recording);
    kiln_status (*replay)(kiln_queue *queue, kiln_recording *recording);
    /* No replay of it is still queued. */
    void (*forget)(kiln_queue *queue, kiln_recording *recording);
} kiln_driver;

extern const kiln_driver kiln_opencl_driver, kiln_cuda_driver;

/* The rest is between the generated code and device.c. */

/* Defines the data of an image. The assembler copies the file in, where a compiler would parse megabytes of numbers. */
#define KILN_EMBED(symbol, path)                                                          \
    __asm__(".pushsection .rodata\n.balign 64\n.globl " #symbol "\n.hidden " #symbol "\n" \
            #symbol ":\n.incbin \"" path "\"\n.byte 0\n.popsection");                     \
    extern const char symbol[] __attribute__((visibility("hidden")))

/* What a value of the fault word stands for. */
typedef struct kiln_check {
    const char *fault, *site;
} kiln_check;

/* Launches on one device, in no loop, with no other step between them. */
typedef struct kiln_batch {
    int32_t device;
    int32_t size_count; /* How many sizes they depend on. */
    void (*launches)(kiln_frame *frame, kiln_size *sizes);
} kiln_batch;

typedef struct kiln_device_program {
    int32_t device_count, check_count, batch_count;
    const kiln_device *devices;
    const kiln_check *checks; /* In the order of the run. The first is for the value 1. */
    const kiln_batch *batches;
} kiln_device_program;

extern const kiln_device kiln_compiled_device_table[];
extern const kiln_device_program kiln_compiled_devices;

/* These queue work on a device. They do nothing after a fault, nor for 0 bytes or 0 blocks. */
void kiln_copy_in(kiln_frame *frame, int32_t device, uint64_t offset, const void *from, kiln_size bytes);
void kiln_copy_out(kiln_frame *frame, int32_t device, uint64_t offset, void *to, kiln_size bytes);
void kiln_enqueue(kiln_frame *frame, int32_t device, int32_t kernel, kiln_size blocks, const int64_t *numbers);
void kiln_enqueue_batch(kiln_frame *frame, int32_t batch, const kiln_size *sizes);

/* Waits until the device has done it all. A check that failed there becomes the frame's fault. */
void kiln_await(kiln_frame *frame, int32_t device);

/* lineage.c. Fails if this process is a fork of one in which any Tensorkiln library had opened the driver. */
kiln_status kiln_claim_driver(const char *kind);

#endif
