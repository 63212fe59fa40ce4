/* Implements what all drivers share: a model's devices, a context's queues, and the order of a run.

   The host queues copies and launches without waiting. It waits before it reads what a device has copied out, and at
   the end of the run. Only at such a wait does it find out that a check has failed on the device. A run
   that is in the order of a caller's stream leaves the last wait to that stream, if it has no such check. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kiln_device.h"

#define LEAST_BYTES 256 /* A driver cannot allocate 0 bytes. Every buffer starts at a multiple of this too. */

static const kiln_device_program *const program = &kiln_compiled_devices;

typedef struct model_device {
    kiln_hardware *hardware;
    kiln_memory weights;
} model_device;

struct kiln_devices {
    pid_t process;
    model_device each[];
};

typedef struct stream {
    const kiln_driver *driver;
    kiln_memory arena;
    uint64_t arena_bytes;
    kiln_queue *queue;
    bool is_busy;    /* Something has been queued since the last wait. */
    bool has_checks; /* A kernel that may set the fault word has been queued since then. */
    int32_t fault_word;
} stream;

/* For each batch, a context keeps a recording, the sizes that it was recorded for, and the sizes of the last run. */
typedef struct replay_cache {
    kiln_recording *recording;
    bool has_checks;
    kiln_size *recorded_sizes, *last_sizes;
} replay_cache;

struct kiln_streams {
    const kiln_devices *devices;
    replay_cache *caches;
    int32_t first_check; /* This is the lowest fault word of this run, or 0. */
    kiln_status failure; /* This is the first failure of a driver in this run. */
    char message[KILN_MESSAGE_BYTES];
    bool has_caller; /* This run is in the order of the caller's stream. */
    void *callers_stream;
    stream each[];
};

/* Puts the device's name before the message of a driver's failure, and returns `status`. */
static kiln_status name_error(int32_t device, kiln_status status) {
    if (status == KILN_OK) return KILN_OK;
    char message[KILN_MESSAGE_BYTES];
    snprintf(message, sizeof message, "%s", kiln_message());
    return kiln_refuse(status, "Device '%s': %s", program->devices[device].name, message);
}

/* Models */

static bool is_forked(const kiln_devices *devices) { return devices->process != getpid(); }

static kiln_status check_process(const kiln_devices *devices) {
    if (!is_forked(devices)) return KILN_OK;
    return kiln_refuse(KILN_NO_DEVICE, "The model was loaded before this process was forked, and its devices do not "
                                       "survive a fork. Fork before any model is loaded, or start a new program.");
}

static kiln_status open_device(const kiln_device *device, const char *weights, model_device *opened) {
    const kiln_driver *driver = device->driver;
    kiln_hardware *hardware;
    kiln_memory memory;
    KILN_TRY(kiln_claim_driver(driver->kind));
    KILN_TRY(driver->open(device, &hardware));
    opened->hardware = hardware;
    uint64_t bytes = device->weights_bytes;
    KILN_TRY(driver->allocate(hardware, bytes ? bytes : LEAST_BYTES, bytes ? weights : NULL, &memory));
    opened->weights = memory;
    madvise((void *)weights, (size_t)bytes, MADV_DONTNEED); /* The host never reads these weights again. */
    return KILN_OK;
}

/* In a forked child, the drivers' objects belong to the parent, and are left alone. */
static void close_devices(kiln_devices *devices) {
    for (int32_t i = 0; i < program->device_count && !is_forked(devices); i++) {
        const model_device *each = &devices->each[i];
        if (each->weights) program->devices[i].driver->release(each->hardware, each->weights);
        if (each->hardware) program->devices[i].driver->close(each->hardware);
    }
    free(devices);
}

static kiln_status open_devices(const char *path, const kiln_weights *weights, kiln_devices **devices) {
    kiln_devices *made = calloc(1, sizeof *made + (size_t)program->device_count * sizeof(model_device));
    if (!made) return kiln_refuse(KILN_NO_RESOURCES, "There is no memory for the model.");
    made->process = getpid();
    kiln_status status = KILN_OK;
    for (int32_t i = 0; i < program->device_count && status == KILN_OK; i++) {
        const kiln_device *device = &program->devices[i];
        const char *section;
        status = kiln_weights_find(path, weights, device->name, device->weights_bytes, &section);
        if (status == KILN_OK) status = name_error(i, open_device(device, section, &made->each[i]));
    }
    if (status == KILN_OK) *devices = made;
    else close_devices(made);
    return status;
}

static kiln_identity identify(const kiln_devices *devices, size_t device) {
    if (device >= (size_t)program->device_count || is_forked(devices)) return (kiln_identity){NULL, NULL};
    return program->devices[device].driver->identify(devices->each[device].hardware);
}

/* Contexts */

static kiln_status clear_fault_word(stream *on) {
    static const int32_t zero = 0;
    KILN_TRY(on->driver->copy_in(on->queue, 0, &zero, sizeof zero));
    return on->driver->wait(on->queue);
}

static kiln_status open_stream(const model_device *on, uint64_t bytes, stream *opened) {
    kiln_memory arena;
    kiln_queue *queue;
    KILN_TRY(opened->driver->allocate(on->hardware, bytes, NULL, &arena));
    opened->arena = arena;
    KILN_TRY(opened->driver->open_queue(on->hardware, arena, bytes, on->weights, &queue));
    opened->queue = queue;
    KILN_TRY(clear_fault_word(opened));
    opened->arena_bytes = bytes;
    return KILN_OK;
}

static void discard_recordings(kiln_streams *streams, int32_t device) {
    const stream *on = &streams->each[device];
    for (int32_t i = 0; i < program->batch_count; i++) {
        if (program->batches[i].device != device || !streams->caches[i].recording) continue;
        on->driver->discard(on->queue, streams->caches[i].recording);
        streams->caches[i].recording = NULL;
    }
}

static void close_stream(kiln_streams *streams, int32_t device) {
    stream *on = &streams->each[device];
    discard_recordings(streams, device);
    if (on->queue) on->driver->close_queue(on->queue);
    if (on->arena) on->driver->release(streams->devices->each[device].hardware, on->arena);
    *on = (stream){.driver = on->driver};
}

static void close_streams(kiln_streams *streams) {
    for (int32_t i = 0; i < program->device_count && !is_forked(streams->devices); i++) close_stream(streams, i);
    free(streams);
}

/* Allocates one block that holds the streams, the replay caches, and then the caches' sizes. */
static kiln_streams *allocate_streams(void) {
    size_t devices = (size_t)program->device_count, batches = (size_t)program->batch_count, size_count = 0;
    for (size_t i = 0; i < batches; i++) size_count += 2 * (size_t)program->batches[i].size_count;
    size_t bytes = devices * sizeof(stream) + batches * sizeof(replay_cache) + size_count * sizeof(kiln_size);
    kiln_streams *made = calloc(1, sizeof *made + bytes);
    if (!made) return NULL;
    made->caches = (replay_cache *)(made->each + devices);
    kiln_size *sizes = (kiln_size *)(made->caches + batches);
    for (size_t i = 0; i < batches; i++) {
        int32_t count = program->batches[i].size_count;
        made->caches[i] = (replay_cache){.recorded_sizes = sizes, .last_sizes = sizes + count};
        sizes += 2 * count;
    }
    return made;
}

static kiln_status open_streams(const kiln_devices *devices, kiln_streams **streams) {
    KILN_TRY(check_process(devices));
    kiln_streams *made = allocate_streams();
    if (!made) return kiln_refuse(KILN_NO_RESOURCES, "There is no memory for a context.");
    made->devices = devices;
    kiln_status status = KILN_OK;
    for (int32_t i = 0; i < program->device_count && status == KILN_OK; i++) {
        uint64_t bytes = program->devices[i].arena_bytes;
        made->each[i].driver = program->devices[i].driver;
        status = name_error(i, open_stream(&devices->each[i], bytes ? bytes : LEAST_BYTES, &made->each[i]));
    }
    if (status == KILN_OK) *streams = made;
    else close_streams(made);
    return status;
}

/* Runs */

/* Returns whether a driver's call succeeded. The first call that fails ends the run. */
static bool succeeded(kiln_frame *frame, int32_t device, kiln_status status) {
    kiln_streams *streams = frame->streams;
    if (status != KILN_OK && streams->failure == KILN_OK) {
        streams->failure = name_error(device, status);
        snprintf(streams->message, sizeof streams->message, "%s", kiln_message());
        kiln_fail(frame, streams->message, "");
    }
    return status == KILN_OK;
}

/* A block gets a quarter to spare once it has had to grow, so that a size which creeps up seldom moves the blocks. */
void kiln_fit_arena(kiln_frame *frame, int32_t device, int32_t count, const double *bytes, kiln_size *starts) {
    stream *on = &frame->streams->each[device];
    bool fits = on->arena_bytes > 0 && starts[0] > 0, has_run = fits;
    double total = 0;
    for (int32_t i = 0; i < count; i++) {
        fits = fits && bytes[i] <= (double)(starts[i + 1] - starts[i]);
        total += bytes[i];
    }
    if (!kiln_account(frame, total, program->devices[device].name) || fits) return;
    starts[0] = LEAST_BYTES; /* The fault word comes first. */
    for (int32_t i = 0; i < count; i++)
        starts[i + 1] = starts[i] + ((kiln_size)(bytes[i] * (has_run ? 1.25 : 1)) / LEAST_BYTES + 1) * LEAST_BYTES;
    discard_recordings(frame->streams, device); /* They hold the old starts. */
    if ((uint64_t)starts[count] <= on->arena_bytes) return;
    close_stream(frame->streams, device);
    succeeded(frame, device, open_stream(&frame->streams->devices->each[device], (uint64_t)starts[count], on));
}

/* Takes the status of a call that queued work. A profiled run waits here, so that the next lap times that work. */
static void after_queuing(kiln_frame *frame, int32_t device, kiln_status status) {
    stream *on = &frame->streams->each[device];
    on->is_busy = true;
    if (succeeded(frame, device, status) && frame->watch) succeeded(frame, device, on->driver->wait(on->queue));
}

void kiln_copy_in(kiln_frame *frame, int32_t device, uint64_t offset, const void *from, kiln_size bytes) {
    stream *on = &frame->streams->each[device];
    if (frame->fault || bytes <= 0) return;
    after_queuing(frame, device, on->driver->copy_in(on->queue, offset, from, (size_t)bytes));
}

void kiln_copy_out(kiln_frame *frame, int32_t device, uint64_t offset, void *to, kiln_size bytes) {
    stream *on = &frame->streams->each[device];
    if (frame->fault || bytes <= 0) return;
    after_queuing(frame, device, on->driver->copy_out(on->queue, offset, to, (size_t)bytes));
}

void kiln_enqueue(kiln_frame *frame, int32_t device, int32_t kernel, kiln_size blocks, const int64_t *numbers) {
    if (frame->fault || blocks <= 0) return;
    stream *on = &frame->streams->each[device];
    on->has_checks |= program->devices[device].kernels[kernel].has_checks;
    after_queuing(frame, device, on->driver->launch(on->queue, kernel, blocks, numbers));
}

static void record(kiln_frame *frame, const kiln_batch *batch, replay_cache *cache) {
    stream *on = &frame->streams->each[batch->device];
    if (cache->recording) on->driver->discard(on->queue, cache->recording);
    cache->recording = NULL;
    if (!succeeded(frame, batch->device, on->driver->begin_recording(on->queue))) return;
    bool had_checks = on->has_checks;
    on->has_checks = false;
    batch->launches(frame, frame->sizes);
    cache->has_checks = on->has_checks;
    on->has_checks = had_checks;
    kiln_recording *recording;
    if (!succeeded(frame, batch->device, on->driver->end_recording(on->queue, &recording))) return;
    if (frame->fault) on->driver->discard(on->queue, recording);
    else cache->recording = recording;
}

/* Recording costs more than launching, so a batch is recorded only when the same sizes come twice in a row. A batch
   that depends on no sizes is recorded in the first run. */
void kiln_enqueue_batch(kiln_frame *frame, int32_t number, const kiln_size *sizes) {
    if (frame->fault) return;
    const kiln_batch *batch = &program->batches[number];
    stream *on = &frame->streams->each[batch->device];
    replay_cache *cache = &frame->streams->caches[number];
    size_t bytes = (size_t)batch->size_count * sizeof *sizes;
    if (!sizes) sizes = cache->last_sizes; /* memcmp and memmove take no NULL, even for 0 bytes. */
    bool can_replay = on->driver->replay && !frame->watch;
    bool is_recorded = cache->recording && memcmp(sizes, cache->recorded_sizes, bytes) == 0;
    if (can_replay && !is_recorded && memcmp(sizes, cache->last_sizes, bytes) == 0) {
        record(frame, batch, cache);
        memmove(cache->recorded_sizes, sizes, bytes);
        is_recorded = cache->recording != NULL;
    }
    memmove(cache->last_sizes, sizes, bytes);
    if (can_replay && is_recorded) {
        on->has_checks |= cache->has_checks;
        after_queuing(frame, batch->device, on->driver->replay(on->queue, cache->recording));
    } else {
        batch->launches(frame, frame->sizes);
    }
}

/* A device's fault replaces the host's, since nothing is queued after a fault, and so the device's came first. */
static void report_fault(kiln_frame *frame, int32_t device, int32_t word) {
    kiln_streams *streams = frame->streams;
    if (word < 0 || word > program->check_count) {
        succeeded(frame, device, kiln_refuse(KILN_DEVICE_FAILED, "Its memory is corrupt: the fault word is %d.", word));
    } else if (!streams->first_check || word < streams->first_check) {
        streams->first_check = word;
        frame->fault = program->checks[word - 1].fault;
        frame->fault_site = program->checks[word - 1].site;
        frame->failure = 0;
    }
}

void kiln_await(kiln_frame *frame, int32_t device) {
    stream *on = &frame->streams->each[device];
    if (!on->is_busy) return;
    on->fault_word = 0;
    bool is_read = !on->has_checks ||
                   succeeded(frame, device, on->driver->copy_out(on->queue, 0, &on->fault_word, sizeof on->fault_word));
    if (!succeeded(frame, device, on->driver->wait(on->queue)) || !is_read) return;
    if (on->fault_word) {
        report_fault(frame, device, on->fault_word);
        if (!succeeded(frame, device, clear_fault_word(on))) return;
    }
    on->is_busy = on->has_checks = false;
}

/* Prepares a run. After a failure of its driver, a device may still hold the fault word of the previous run. */
static kiln_status begin(kiln_streams *streams) {
    KILN_TRY(check_process(streams->devices));
    for (int32_t i = 0; i < program->device_count; i++) {
        stream *each = &streams->each[i];
        if (!each->queue) { /* The arena failed to grow. Its size stays 0, so that this run lays it out anew. */
            close_stream(streams, i);
            KILN_TRY(name_error(i, open_stream(&streams->devices->each[i], LEAST_BYTES, each)));
            each->arena_bytes = 0;
        }
        if (each->is_busy) KILN_TRY(name_error(i, clear_fault_word(each)));
        each->is_busy = each->has_checks = false;
    }
    streams->first_check = 0;
    streams->failure = KILN_OK;
    streams->has_caller = false;
    return KILN_OK;
}

static kiln_status finish(kiln_frame *frame) {
    kiln_streams *streams = frame->streams;
    stream *card = streams->has_caller ? &streams->each[program->card] : NULL;
    if (card && !frame->fault && !card->has_checks &&
        succeeded(frame, program->card, card->driver->hand_over(card->queue, streams->callers_stream)))
        card->is_busy = false;
    for (int32_t i = 0; i < program->device_count; i++) kiln_await(frame, i);
    return streams->failure == KILN_OK ? KILN_OK : kiln_refuse(streams->failure, "%s", streams->message);
}

/* The card */

static const kiln_driver *card_driver(void) { return program->devices[program->card].driver; }

static kiln_status check_on_host(const kiln_devices *devices, int32_t port, const kiln_tensor *tensor) {
    bool is_held;
    kiln_hardware *hardware = devices->each[program->card].hardware;
    KILN_TRY(name_error(program->card, card_driver()->holds(hardware, tensor->data, &is_held)));
    if (!is_held) return KILN_OK;
    return kiln_refuse(KILN_BAD_TENSOR, "'%s' lies on the card, and this model uses it elsewhere. Pass it in the "
                                        "host's memory.", kiln_compiled_program.ports[port].name);
}

/* The caller's stream may still be copying to or from a tensor that the host uses, so then the host waits for it too. */
static kiln_status follow(kiln_streams *streams, void *callers, const kiln_tensor *inputs, const kiln_tensor *outputs) {
    const int32_t input_count = kiln_compiled_program.input_count;
    bool host_uses_tensors = false;
    for (int32_t i = 0; i < input_count + kiln_compiled_program.output_count; i++) {
        const kiln_tensor *tensor = i < input_count ? &inputs[i] : &outputs[i - input_count];
        if (program->residents[i] || !tensor->data || !tensor->capacity) continue;
        KILN_TRY(check_on_host(streams->devices, i, tensor));
        host_uses_tensors = true;
    }
    kiln_queue *queue = streams->each[program->card].queue;
    KILN_TRY(name_error(program->card, card_driver()->follow(queue, callers)));
    if (host_uses_tensors) KILN_TRY(name_error(program->card, card_driver()->wait(queue)));
    streams->has_caller = true;
    streams->callers_stream = callers;
    return KILN_OK;
}

static kiln_status wait_for_card(kiln_streams *streams) {
    KILN_TRY(check_process(streams->devices));
    kiln_queue *queue = streams->each[program->card].queue;
    return queue ? name_error(program->card, card_driver()->wait(queue)) : KILN_OK;
}

static kiln_status allocate(const kiln_devices *devices, size_t bytes, void **memory) {
    KILN_TRY(check_process(devices));
    kiln_hardware *hardware = devices->each[program->card].hardware;
    kiln_memory address;
    KILN_TRY(name_error(program->card, card_driver()->allocate(hardware, bytes ? bytes : LEAST_BYTES, NULL, &address)));
    *memory = (void *)(uintptr_t)address;
    return KILN_OK;
}

static kiln_status copy(const kiln_devices *devices, void *to, const void *from, size_t bytes) {
    KILN_TRY(check_process(devices));
    kiln_hardware *hardware = devices->each[program->card].hardware;
    return bytes ? name_error(program->card, card_driver()->copy(hardware, to, from, bytes)) : KILN_OK;
}

static void release(const kiln_devices *devices, void *memory) {
    if (!is_forked(devices)) card_driver()->release(devices->each[program->card].hardware, (uintptr_t)memory);
}

const kiln_offload kiln_device_offload = {
    open_devices, close_devices, identify, open_streams, close_streams, begin, finish,
    follow,       wait_for_card, allocate, copy,         release,
};
