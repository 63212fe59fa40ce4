/* The files of the runtime share these declarations, which are grouped by the file that defines them.

   A library may have any name, so no name here may end as an exported one does: `_load`, `_run`, `_wait`, ... */
#ifndef KILN_RUNTIME_H
#define KILN_RUNTIME_H

#include "kiln_program.h"
#include "kiln_types.h"

#define KILN_DIGEST_BYTES 32
#define KILN_MAX_THREADS 1024
#define KILN_MESSAGE_BYTES 4096

/* Neighbouring cache lines are fetched in pairs, so parts that different threads write are kept this far apart. */
#define KILN_PART_ALIGNMENT (2 * KILN_ALIGNMENT)

static inline uint64_t kiln_padded(uint64_t bytes) { return bytes + -bytes % KILN_PART_ALIGNMENT; }

typedef struct kiln_pool kiln_pool;

/* The files in systems/ define all that differs between operating systems. No other file asks which one it is on. */

/* Messages call a file by its `name`. An empty file has no `data`. */
typedef struct kiln_file {
    const char *name;
    void *data;
    size_t bytes;
} kiln_file;

#define KILN_NO_FILE "'%s' is not a file. Pass the path of the bundle's weights.bin."

/* Maps the whole file, read-only. */
kiln_status kiln_map_file(const char *path, kiln_file *file);
void kiln_unmap_file(void *data, size_t bytes);
/* Takes a part of a mapped file out of the process's memory, until it is read again. */
void kiln_drop_pages(const char *start, size_t bytes);
/* The system may ignore this advice. It covers only the huge pages wholly inside the range, so it costs no memory. */
void kiln_ask_for_huge_pages(char *start, size_t bytes);
/* The memory is aligned to KILN_PART_ALIGNMENT, of which `bytes` must be a multiple. */
void *kiln_allocate_aligned(size_t bytes);
void kiln_release_aligned(void *memory);

size_t kiln_usable_memory(void);
/* Reads a monotonic clock. A coarse one is cheaper to read, and may tick only every few milliseconds. */
int64_t kiln_nanoseconds(bool may_be_coarse);
/* Whether the system vouches for a CPU feature that a process cannot read from the CPU's own registers. */
bool kiln_system_reports(const char *feature);
/* Returns NULL if the process may use AMX from now on, or else a sentence without its full stop that says why not. */
const char *kiln_ask_for_amx(void);

/* Only Linux has these two. Each returns what the control groups in the file `membership` allow, or else SIZE_MAX. */
size_t kiln_cpu_quota(const char *membership, const char *mount);
size_t kiln_memory_quota(const char *membership, const char *mount);

/* A library that is built with KILN_NO_THREADS needs none of the rest of this group. */

#define KILN_STACK_BYTES (4 << 20)

/* The thread calls `work` with `argument`. It has this `number` in its pool, in which the caller's thread has 0. */
typedef struct kiln_thread {
    void (*work)(void *argument);
    void *argument;
    size_t number;
    uintptr_t handle;
} kiln_thread;

size_t kiln_usable_cpus(void);
/* Returns NULL, or the reason why there is no thread. */
const char *kiln_start_thread(kiln_thread *thread);
void kiln_join_thread(kiln_thread *thread);
void kiln_yield(void);
uint32_t kiln_process_id(void);
/* Each thread has one value, which is NULL at first, and is passed to `free` when the thread ends. */
void *kiln_thread_value(void);
bool kiln_set_thread_value(void *value);
/* Linux and macOS keep those values under a key, which each must delete as the library is unloaded. */
void kiln_delete_thread_key(void);

/* A system that cannot wait on a word itself keeps here what it needs instead. It is cleared before its first use. */
typedef struct kiln_sleepers {
    void *room[16];
} kiln_sleepers;

void kiln_clear_sleepers(kiln_sleepers *sleepers);
/* Sleeps until it is woken, unless the word has another value already. It may also return for no reason. */
void kiln_sleep_on(_Atomic uint32_t *word, uint32_t value, kiln_sleepers *sleepers);
void kiln_wake_all(_Atomic uint32_t *word, kiln_sleepers *sleepers);

/* openmp.c is only in a library whose backend uses OpenMP. */

typedef void kiln_work(kiln_pool *pool, size_t member);

/* A team is a set of threads that the pool borrows in place of its own workers. Each calling thread has its team. */
typedef struct kiln_team {
    kiln_status (*open)(void);
    /* Sets the team's size to `frame->threads` and calls `run`. It lowers that count if there cannot be so many. */
    void (*lend)(kiln_frame *frame, void (*run)(kiln_frame *));
    /* Calls `work` on each thread of the team, with the thread's number, and waits. It is only used inside `lend`. */
    void (*parallel)(kiln_work *work, kiln_pool *pool);
    void (*dismiss)(void);
} kiln_team;

extern const kiln_team kiln_openmp_team;

/* weights.c */

typedef struct kiln_weights {
    void *file;
    size_t file_bytes;
    const char *section;
    bool skips_checksum;
} kiln_weights;

kiln_status kiln_weights_map(const char *path, const char *section, bool skips_checksum, kiln_weights *weights);
/* Finds a section that holds at least `bytes`, and checks its contents. */
kiln_status kiln_weights_find(const char *path, const kiln_weights *weights, const char *name, uint64_t bytes,
                              const char **contents);
kiln_status kiln_weights_unchanged(const kiln_weights *weights);
void kiln_weights_unmap(kiln_weights *weights);
/* Returns the size that the header at the start of `contents` gives for the whole file. */
size_t kiln_weights_stated_bytes(const void *contents);

/* device.c is only in a library that uses devices. */

typedef struct kiln_devices kiln_devices; /* A model's open devices, with their kernels and weights. */
typedef struct kiln_streams kiln_streams; /* A context's queue and arena on each of those devices. */

/* A driver reports a device's name and its type: "gpu", "accelerator" or "cpu". Both are NULL if there is no device. */
typedef struct kiln_identity {
    const char *name, *type;
} kiln_identity;

typedef struct kiln_offload {
    kiln_status (*open_devices)(const char *weights_path, const kiln_weights *weights, kiln_devices **devices);
    void (*close_devices)(kiln_devices *devices);
    kiln_identity (*identify)(const kiln_devices *devices, size_t device);
    kiln_status (*open_streams)(const kiln_devices *devices, kiln_streams **streams);
    void (*close_streams)(kiln_streams *streams);
    /* These are called before and after each run. After `finish`, even a failed one, no device uses host memory. */
    kiln_status (*begin)(kiln_streams *streams);
    kiln_status (*finish)(kiln_frame *frame);

    /* The rest are only for a library that has a card, on which the caller's tensors and the state may lie. After
       `begin`, this one checks where the tensors of all ports lie, and puts the run in the order of the stream. */
    kiln_status (*follow)(kiln_streams *streams, void *stream, const kiln_tensor *inputs, const kiln_tensor *outputs);
    kiln_status (*wait)(kiln_streams *streams);
    kiln_status (*allocate)(const kiln_devices *devices, size_t bytes, void **memory);
    kiln_status (*copy)(const kiln_devices *devices, void *to, const void *from, size_t bytes); /* NULL gives zeros. */
    void (*release)(const kiln_devices *devices, void *memory);
} kiln_offload;

extern const kiln_offload kiln_device_offload;

/* exports.c holds all that differs from one library's runtime to another's. */

/* A level is the model compiled for one kind of CPU. */
typedef struct kiln_level {
    const char *name;
    const kiln_program *program;
    const char *weights_section;
    const char *const *cpu_features; /* The list ends with NULL. */
} kiln_level;

/* The section of weights.bin that has this name must have this checksum. */
typedef struct kiln_section {
    const char *name;
    uint64_t checksum;
} kiln_section;

typedef struct kiln_build {
    const kiln_level *levels; /* The best level is first. An entry without a program ends the list. */
    unsigned char weights_digest[KILN_DIGEST_BYTES];
    const kiln_section *sections; /* An entry without a name ends the list. */
    const kiln_team *team;        /* This is NULL if the pool starts its own threads. */
    const kiln_offload *offload;  /* This is NULL if no step runs on a device. */
    uint64_t most_bytes;          /* The spec leaves a context's blocks this much memory, or it is 0. */
} kiln_build;

extern const kiln_build kiln_this_build;

/* error.c */

/* Stores the message as this thread's last error, and returns `status`. */
__attribute__((format(printf, 2, 3))) kiln_status kiln_refuse(kiln_status status, const char *format, ...);
const char *kiln_message(void);

/* cpu.c */

/* Finds the level of this name, or for NULL the best that this CPU can run. It fails if the CPU lacks a feature,
   or if the level uses AMX and the system refuses that. */
kiln_status kiln_choose_among_levels(const char *name, const kiln_level **level);

/* memory.c */

/* These are a context's blocks. This run has `needed` so many bytes of them, and may have `most_bytes`. */
typedef struct kiln_blocks {
    kiln_block *each;
    size_t count, threads;
    uint64_t needed, most_bytes;
    char message[256];
} kiln_blocks;

/* Ends the run for lack of memory, and returns false. */
bool kiln_lack(kiln_frame *frame, const char *message, const char *site);
/* Counts memory outside the blocks against the run's limit. It fails as `kiln_reserve` does. */
bool kiln_account(kiln_frame *frame, double bytes, const char *site);
void kiln_blocks_begin(kiln_blocks *blocks);
bool kiln_blocks_hold(const kiln_blocks *blocks, const void *data);
void kiln_blocks_release(kiln_blocks *blocks);

/* state.c */

typedef struct kiln_state kiln_state;

/* `devices` and `streams` serve the states that lie on a card, and must outlive the result. */
kiln_status kiln_state_create(const kiln_program *program, const kiln_devices *devices, kiln_streams *streams,
                              kiln_state **state);
void kiln_state_destroy(kiln_state *state);
/* Has the next run begin with zeros again. */
void kiln_state_forget(kiln_state *state);
/* Sets `tensors` to all the inputs and then all the outputs: the caller's, with those of the state put in. */
kiln_status kiln_state_join(kiln_state *state, const kiln_tensor *inputs, size_t input_count, const kiln_tensor *outputs,
                            size_t output_count, kiln_size *sizes, int64_t *dimensions, kiln_tensor **tensors);
/* Makes room for the run, and points `data` at the state's memory. If the state `is_given`, it is copied from `inputs`. */
void kiln_state_begin(kiln_frame *frame, const kiln_tensor *inputs, const kiln_tensor *outputs, bool is_given, void **data);
/* Takes the run's outputs as the new state. If the state `is_given`, it is copied to `outputs` too. */
kiln_status kiln_state_commit(kiln_state *state, const kiln_tensor *outputs, bool is_given);
/* Undoes what a failed run has overwritten. */
void kiln_state_restore(kiln_state *state);

/* checksum.c */

/* Hashes a section of the mapped weights. `bytes` is a multiple of 32, as the size of every section is. */
uint64_t kiln_checksum(const char *section, size_t bytes);

/* pool.c */

size_t kiln_default_threads(void);
/* Thread `i` gets the scratch memory at `scratch + i * scratch_stride`. A pool with a `team` starts no threads. */
kiln_status kiln_pool_create(size_t threads, const kiln_team *team, char *scratch, size_t scratch_stride,
                             kiln_pool **pool);
void kiln_pool_use_scratch(kiln_pool *pool, char *scratch, size_t scratch_stride);
/* Starts the threads if this process does not have them, as after a fork. */
kiln_status kiln_pool_start(kiln_pool *pool);
void kiln_pool_destroy(kiln_pool *pool);

/* Between tasks, the pool asks the caller whether to stop, once the clock has passed `due`. That is 0 at first. */
typedef struct kiln_poll {
    int (*should_stop)(void *argument);
    void *argument;
    int64_t due;
} kiln_poll;

/* routines.c */

void kiln_release_slots(const kiln_program *program, kiln_slot *slots);

/* profile.c */

typedef struct kiln_stopwatch {
    uint64_t runs;
    double last;
    kiln_timing *timings;
} kiln_stopwatch;

void kiln_stopwatch_reset(const kiln_program *program, kiln_stopwatch *watch);
void kiln_stopwatch_begin(kiln_stopwatch *watch);

/* tensors.c. In all of these, `dimensions` is the array that `kiln_program.shapes` writes. */

kiln_status kiln_check_count(const char *what, const kiln_tensor *tensors, size_t count, int32_t expected);
/* Checks the inputs' types and shapes, and fills in `sizes` and `dimensions` from them. */
kiln_status kiln_bind_shapes(const kiln_program *chosen, const kiln_tensor *inputs, size_t input_count,
                             const kiln_tensor *outputs, size_t output_count, kiln_size *sizes, int64_t *dimensions);
/* Checks the memory of every tensor. It lists the addresses in `data` and the sizes in `bytes`, the inputs first.
   It skips so many `hidden` tensors at the end of each side. */
kiln_status kiln_bind_data(const kiln_tensor *inputs, const kiln_tensor *outputs, int32_t hidden,
                           const int64_t *dimensions, void **data, size_t *bytes);
/* After a run, copies each lent output into the caller's memory, or else points the caller's tensor at its block. */
kiln_status kiln_deliver_outputs(const kiln_program *chosen, const kiln_block *blocks, kiln_tensor *outputs,
                                 void **data);
void kiln_describe_outputs(const int64_t *dimensions, kiln_tensor *outputs);
/* Returns the bytes that a tensor of this dtype and shape takes. */
size_t kiln_tensor_bytes(const kiln_tensor *tensor);

/* api.c implements the C API, which the library's header describes. */

kiln_status kiln_open_model(const char *weights_path, const char *level_name, const kiln_load_options *options,
                            kiln_model **model);
const char *kiln_model_level(const kiln_model *model);
kiln_status kiln_open_context(const kiln_model *model, const kiln_context_options *options, kiln_context **context);
kiln_status kiln_infer_shapes(kiln_context *context, const kiln_tensor *inputs, size_t input_count,
                              kiln_tensor *outputs, size_t output_count);
/* Unless `stream` is NULL, it points at the caller's stream. */
kiln_status kiln_compute(kiln_context *context, const kiln_tensor *inputs, size_t input_count, kiln_tensor *outputs,
                         size_t output_count, void *const *stream);
kiln_status kiln_await_card(kiln_context *context);
kiln_status kiln_allocate_on_card(const kiln_model *model, size_t bytes, void **memory);
kiln_status kiln_copy_on_card(const kiln_model *model, void *to, const void *from, size_t bytes);
void kiln_release_on_card(const kiln_model *model, void *memory);
kiln_status kiln_forget_state(kiln_context *context);
kiln_status kiln_set_memory_limit(kiln_context *context, size_t bytes);
kiln_status kiln_set_poll(kiln_context *context, int (*should_stop)(void *), void *argument);
kiln_status kiln_start_timing(kiln_context *context);
kiln_status kiln_stop_timing(kiln_context *context, kiln_profile *profile);
kiln_identity kiln_identify_hardware(const kiln_model *model, size_t device);
void kiln_close_context(kiln_context *context);
void kiln_close_model(kiln_model *model);

/* Returns from the calling function if `call` fails. */
#define KILN_TRY(call)                            \
    do {                                          \
        kiln_status tried = (call);               \
        if (tried != KILN_OK) return tried;       \
    } while (0)

#endif
