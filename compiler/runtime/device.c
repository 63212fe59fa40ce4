/* What all drivers share: a model's devices, a context's queues, and the order of a run.

   The host queues copies and launches and goes on. It waits where the generated code says so, which is before it reads
   what a device has copied out, and at the end of the run. Only then does it learn of a check that failed there. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kiln_device.h"

#define LEAST_BYTES 256

static const kiln_device_program *const program = &kiln_compiled_devices;

typedef struct member {
    kiln_hardware *hardware;
    kiln_memory weights;
} member;

struct kiln_fleet {
    pid_t process;
    member members[];
};

typedef struct stream {
    const kiln_driver *driver;
    kiln_memory arena;
    kiln_queue *queue;
    bool is_busy;    /* Something has been queued since the last wait. */
    bool has_checks; /* So has a kernel that may set the fault word. */
    int32_t fault_word;
} stream;

/* What a context keeps of a batch. */
typedef struct tape {
    kiln_recording *recording;
    bool has_checks;
    kiln_size *recorded_sizes, *last_sizes;
} tape;

struct kiln_streams {
    const kiln_fleet *fleet;
    tape *tapes;
    int32_t first_check; /* The lowest fault word of this run, or 0. */
    kiln_status failure; /* Of a driver, in this run. */
    char message[KILN_MESSAGE_BYTES];
    stream each[];
};

/* Puts the device's name before a driver's message. */
static kiln_status blame(int32_t device, kiln_status status) {
    if (status == KILN_OK) return KILN_OK;
    char message[KILN_MESSAGE_BYTES];
    snprintf(message, sizeof message, "%s", kiln_message());
    return kiln_refuse(status, "Device '%s': %s", program->devices[device].name, message);
}

/* Models */

static bool is_forked(const kiln_fleet *fleet) { return fleet->process != getpid(); }

static kiln_status check_process(const kiln_fleet *fleet) {
    if (!is_forked(fleet)) return KILN_OK;
    return kiln_refuse(KILN_NO_DEVICE, "The model was loaded before this process was forked, and its devices do not "
                                       "survive a fork. Fork before any model is loaded, or start a new program.");
}

static kiln_status open_member(const kiln_device *device, const char *weights, member *opened) {
    const kiln_driver *driver = device->driver;
    kiln_hardware *hardware;
    kiln_memory memory;
    KILN_TRY(kiln_claim_driver(driver->kind));
    KILN_TRY(driver->open(device, &hardware));
    opened->hardware = hardware;
    uint64_t bytes = device->weights_bytes;
    KILN_TRY(driver->allocate(hardware, bytes ? bytes : LEAST_BYTES, bytes ? weights : NULL, &memory));
    opened->weights = memory;
    madvise((void *)weights, (size_t)bytes, MADV_DONTNEED); /* The host never reads them again. */
    return KILN_OK;
}

/* What belongs to the parent of a fork is left alone. */
static void close_fleet(kiln_fleet *fleet) {
    for (int32_t i = 0; i < program->device_count && !is_forked(fleet); i++) {
        const member *each = &fleet->members[i];
        if (each->weights) program->devices[i].driver->release(each->hardware, each->weights);
        if (each->hardware) program->devices[i].driver->close(each->hardware);
    }
    free(fleet);
}

static kiln_status open_fleet(const char *path, const kiln_weights *weights, kiln_fleet **fleet) {
    kiln_fleet *made = calloc(1, sizeof *made + (size_t)program->device_count * sizeof(member));
    if (!made) return kiln_refuse(KILN_NO_RESOURCES, "There is no memory for the model.");
    made->process = getpid();
    kiln_status status = KILN_OK;
    for (int32_t i = 0; i < program->device_count && status == KILN_OK; i++) {
        const kiln_device *device = &program->devices[i];
        const char *section;
        status = kiln_weights_find(path, weights, device->name, device->weights_bytes, &section);
        if (status == KILN_OK) status = blame(i, open_member(device, section, &made->members[i]));
    }
    if (status == KILN_OK) *fleet = made;
    else close_fleet(made);
    return status;
}

static kiln_identity identify(const kiln_fleet *fleet, size_t device) {
    if (device >= (size_t)program->device_count || is_forked(fleet)) return (kiln_identity){NULL, NULL};
    return program->devices[device].driver->identify(fleet->members[device].hardware);
}

/* Contexts */

static kiln_status clear_fault_word(stream *on) {
    static const int32_t zero = 0;
    KILN_TRY(on->driver->copy_in(on->queue, 0, &zero, sizeof zero));
    return on->driver->wait(on->queue);
}

static kiln_status open_stream(const kiln_device *device, const member *on, stream *opened) {
    kiln_memory arena;
    kiln_queue *queue;
    opened->driver = device->driver;
    KILN_TRY(opened->driver->allocate(on->hardware, device->arena_bytes, NULL, &arena));
    opened->arena = arena;
    KILN_TRY(opened->driver->open_queue(on->hardware, arena, on->weights, &queue));
    opened->queue = queue;
    return clear_fault_word(opened);
}

static void close_streams(kiln_streams *streams) {
    if (!is_forked(streams->fleet)) {
        for (int32_t i = 0; i < program->batch_count; i++) {
            const stream *on = &streams->each[program->batches[i].device];
            if (streams->tapes[i].recording) on->driver->forget(on->queue, streams->tapes[i].recording);
        }
        for (int32_t i = 0; i < program->device_count; i++) {
            const stream *each = &streams->each[i];
            if (each->queue) each->driver->close_queue(each->queue);
            if (each->arena) each->driver->release(streams->fleet->members[i].hardware, each->arena);
        }
    }
    free(streams);
}

/* One block: the streams, the tapes, and then the tapes' sizes. */
static kiln_streams *allocate_streams(void) {
    size_t devices = (size_t)program->device_count, batches = (size_t)program->batch_count, size_count = 0;
    for (size_t i = 0; i < batches; i++) size_count += 2 * (size_t)program->batches[i].size_count;
    kiln_streams *made =
        calloc(1, sizeof *made + devices * sizeof(stream) + batches * sizeof(tape) + size_count * sizeof(kiln_size));
    if (!made) return NULL;
    made->tapes = (tape *)(made->each + devices);
    kiln_size *sizes = (kiln_size *)(made->tapes + batches);
    for (size_t i = 0; i < batches; i++) {
        int32_t count = program->batches[i].size_count;
        made->tapes[i] = (tape){.recorded_sizes = sizes, .last_sizes = sizes + count};
        sizes += 2 * count;
    }
    return made;
}

static kiln_status open_streams(const kiln_fleet *fleet, kiln_streams **streams) {
    KILN_TRY(check_process(fleet));
    kiln_streams *made = allocate_streams();
    if (!made) return kiln_refuse(KILN_NO_RESOURCES, "There is no memory for a context.");
    made->fleet = fleet;
    kiln_status status = KILN_OK;
    for (int32_t i = 0; i < program->device_count && status == KILN_OK; i++)
        status = blame(i, open_stream(&program->devices[i], &fleet->members[i], &made->each[i]));
    if (status == KILN_OK) *streams = made;
    else close_streams(made);
    return status;
}

/* Runs */

/* Whether a driver's call went well. The first that did not ends the run. */
static bool went_well(kiln_frame *frame, int32_t device, kiln_status status) {
    kiln_streams *streams = frame->streams;
    if (status != KILN_OK && streams->failure == KILN_OK) {
        streams->failure = blame(device, status);
        snprintf(streams->message, sizeof streams->message, "%s", kiln_message());
        kiln_fail(frame, streams->message, "");
    }
    return status == KILN_OK;
}

/* Follows each call that queues work. A profile waits for it, so that the next lap is the time that it took. */
static void queued(kiln_frame *frame, int32_t device, kiln_status status) {
    stream *on = &frame->streams->each[device];
    on->is_busy = true;
    if (went_well(frame, device, status) && frame->watch) went_well(frame, device, on->driver->wait(on->queue));
}

void kiln_copy_in(kiln_frame *frame, int32_t device, uint64_t offset, const void *from, kiln_size bytes) {
    stream *on = &frame->streams->each[device];
    if (!frame->fault && bytes > 0) queued(frame, device, on->driver->copy_in(on->queue, offset, from, (size_t)bytes));
}

void kiln_copy_out(kiln_frame *frame, int32_t device, uint64_t offset, void *to, kiln_size bytes) {
    stream *on = &frame->streams->each[device];
    if (!frame->fault && bytes > 0) queued(frame, device, on->driver->copy_out(on->queue, offset, to, (size_t)bytes));
}

void kiln_enqueue(kiln_frame *frame, int32_t device, int32_t kernel, kiln_size blocks, const int64_t *numbers) {
    if (frame->fault || blocks <= 0) return;
    stream *on = &frame->streams->each[device];
    on->has_checks |= program->devices[device].kernels[kernel].has_checks;
    queued(frame, device, on->driver->launch(on->queue, kernel, blocks, numbers));
}

static void record(kiln_frame *frame, const kiln_batch *batch, tape *onto) {
    stream *on = &frame->streams->each[batch->device];
    if (onto->recording) on->driver->forget(on->queue, onto->recording);
    onto->recording = NULL;
    if (!went_well(frame, batch->device, on->driver->begin_recording(on->queue))) return;
    bool had_checks = on->has_checks;
    on->has_checks = false;
    batch->launches(frame, frame->sizes);
    onto->has_checks = on->has_checks;
    on->has_checks = had_checks;
    kiln_recording *recording;
    if (!went_well(frame, batch->device, on->driver->end_recording(on->queue, &recording))) return;
    if (frame->fault) on->driver->forget(on->queue, recording);
    else onto->recording = recording;
}

static bool are_same(const kiln_size *some, const kiln_size *others, int32_t count) {
    for (int32_t i = 0; i < count; i++)
        if (some[i] != others[i]) return false;
    return true;
}

static void keep(kiln_size *place, const kiln_size *sizes, int32_t count) {
    for (int32_t i = 0; i < count; i++) place[i] = sizes[i];
}

/* Recording costs more than launching, so sizes are recorded only when they come twice in a row. A batch that
   depends on none is recorded in the first run. */
void kiln_enqueue_batch(kiln_frame *frame, int32_t number, const kiln_size *sizes) {
    if (frame->fault) return;
    const kiln_batch *batch = &program->batches[number];
    stream *on = &frame->streams->each[batch->device];
    tape *its = &frame->streams->tapes[number];
    bool can_replay = on->driver->replay && !frame->watch;
    bool is_recorded = its->recording && are_same(sizes, its->recorded_sizes, batch->size_count);
    if (can_replay && !is_recorded && are_same(sizes, its->last_sizes, batch->size_count)) {
        record(frame, batch, its);
        keep(its->recorded_sizes, sizes, batch->size_count);
        is_recorded = its->recording != NULL;
    }
    keep(its->last_sizes, sizes, batch->size_count);
    if (can_replay && is_recorded) {
        on->has_checks |= its->has_checks;
        queued(frame, batch->device, on->driver->replay(on->queue, its->recording));
    } else {
        batch->launches(frame, frame->sizes);
    }
}

/* Nothing is queued after a fault, so a device's fault came before any that the host has met. */
static void report(kiln_frame *frame, int32_t device, int32_t word) {
    kiln_streams *streams = frame->streams;
    if (word < 0 || word > program->check_count) {
        went_well(frame, device, kiln_refuse(KILN_DEVICE_FAILED, "Its memory is corrupt: the fault word is %d.", word));
    } else if (!streams->first_check || word < streams->first_check) {
        streams->first_check = word;
        frame->fault = program->checks[word - 1].fault;
        frame->fault_site = program->checks[word - 1].site;
        frame->backend_failed = 0;
    }
}

void kiln_await(kiln_frame *frame, int32_t device) {
    stream *on = &frame->streams->each[device];
    if (!on->is_busy) return;
    on->fault_word = 0;
    bool is_read = !on->has_checks ||
                   went_well(frame, device, on->driver->copy_out(on->queue, 0, &on->fault_word, sizeof on->fault_word));
    if (!went_well(frame, device, on->driver->wait(on->queue)) || !is_read) return;
    if (on->fault_word) {
        report(frame, device, on->fault_word);
        if (!went_well(frame, device, clear_fault_word(on))) return;
    }
    on->is_busy = on->has_checks = false;
}

/* After a failure of its driver, a device may still hold the fault of the run before. */
static kiln_status begin(kiln_streams *streams) {
    KILN_TRY(check_process(streams->fleet));
    for (int32_t i = 0; i < program->device_count; i++) {
        stream *each = &streams->each[i];
        if (each->is_busy) KILN_TRY(blame(i, clear_fault_word(each)));
        each->is_busy = each->has_checks = false;
    }
    streams->first_check = 0;
    streams->failure = KILN_OK;
    return KILN_OK;
}

static kiln_status finish(kiln_frame *frame) {
    for (int32_t i = 0; i < program->device_count; i++) kiln_await(frame, i);
    const kiln_streams *streams = frame->streams;
    return streams->failure == KILN_OK ? KILN_OK : kiln_refuse(streams->failure, "%s", streams->message);
}

const kiln_offload kiln_device_offload = {
    open_fleet, close_fleet, identify, open_streams, close_streams, begin, finish,
};
