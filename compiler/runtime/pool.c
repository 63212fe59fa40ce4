/* The thread pool runs the tasks of a kernel, with work stealing.

   A launch deals its tasks into one contiguous share for each thread, the caller included:

       tasks    0 1 2 3 | 4 5 6 7 | 8 9 10 11
                caller    worker 1  worker 2         an owner takes from the front, a thief from the back

   The same thread gets the same part of consecutive kernels, and so finds its operands in its own cache. A share is
   one word on its own cache line, which other threads touch only when they have run out of work.

   In every other trip of a loop, the two ends change places. A recurrent layer reads the same weights in each trip,
   and so begins with those that it read last, which are still in the cache even if the whole is too large for it.

   The launch ends when its tasks are done, and does not wait for every worker: the share of a worker that is asleep
   or descheduled is simply stolen. A worker may thus be arbitrarily late, and is safe because it reads the job only
   after claiming a task. That task belongs to the current launch, which cannot end until the worker has done it.

   A pool that has a team starts no workers. The team's threads take the shares, and a launch waits for them all. */
#include <stdlib.h>

#include "kiln_runtime.h"

#define POLL_NS 100000000

/* Returns the fault of a run that its caller wants stopped, or else NULL. Only the caller's thread calls this. */
static const char *stop_request(kiln_frame *frame) {
    kiln_poll *poll = frame->poll;
    if (!poll) return NULL;
    int64_t now = kiln_nanoseconds(true), due = poll->due;
    if (now < due) return NULL;
    poll->due = now + POLL_NS;
    if (!due || !poll->should_stop(poll->argument)) return NULL;
    frame->failure = KILN_STOPPED;
    return "the run was stopped by its caller";
}

static void run_in_order(kiln_frame *frame, kiln_kernel *kernel, kiln_size tasks, void *const *args, char *scratch,
                         const char *site) {
    for (kiln_size task = 0; task < tasks && !frame->fault; task++) {
        const char *fault = kernel(args, frame->sizes, scratch, frame->is_backwards ? tasks - 1 - task : task);
        if (fault || (fault = stop_request(frame))) kiln_fail(frame, fault, site);
    }
}

#ifdef KILN_NO_THREADS

struct kiln_pool {
    char *scratch;
};

size_t kiln_default_threads(void) { return 1; }

kiln_status kiln_pool_create(size_t threads, const kiln_team *team, char *scratch, size_t scratch_stride,
                             kiln_pool **pool) {
    (void)team, (void)scratch_stride;
    if (threads > 1)
        return kiln_refuse(KILN_BAD_ARGUMENT, "%zu threads were asked for; this library was built without.", threads);
    if (!(*pool = malloc(sizeof **pool))) return kiln_refuse(KILN_NO_RESOURCES, "There is no memory for a context.");
    (*pool)->scratch = scratch;
    return KILN_OK;
}

void kiln_pool_use_scratch(kiln_pool *pool, char *scratch, size_t scratch_stride) {
    (void)scratch_stride;
    pool->scratch = scratch;
}

kiln_status kiln_pool_start(kiln_pool *pool) {
    (void)pool;
    return KILN_OK;
}

void kiln_pool_destroy(kiln_pool *pool) { free(pool); }

void kiln_launch(kiln_frame *frame, kiln_kernel *kernel, kiln_size tasks, void *const *args, const char *site) {
    run_in_order(frame, kernel, tasks, args, frame->pool->scratch, site);
}

#else
#include <stdatomic.h>
#include <string.h>

#define OWN_LINE _Alignas(KILN_PART_ALIGNMENT)

/* A waiting thread first spins, and then yields its CPU between polls. A worker finally sleeps. Waking it takes tens of
   microseconds, which is a few percent of a pause that is long enough to put it to sleep. */
#define YIELD_AFTER_NS 50000
#define SLEEP_AFTER_NS 1000000

/* `kiln_pool.epoch` counts launches in steps of two. Its lowest bit says that a worker sleeps on it. */
#define SLEEPER 1u

typedef struct member {
    OWN_LINE _Atomic uint64_t share; /* The range of tasks left has its end in the high half, its front in the low. */
    atomic_bool is_backwards;        /* It decides only the order of the tasks, so a stale value does no harm. */
    OWN_LINE kiln_pool *pool;
    char *scratch;
    kiln_thread thread;
} member;

struct kiln_pool {
    size_t threads;
    const kiln_team *team;
    uint32_t process; /* The id of the process that has the workers, or 0 if there are none. */
    OWN_LINE kiln_sleepers sleepers;

    OWN_LINE _Atomic uint32_t epoch;
    atomic_bool stopping;
    struct job {
        kiln_kernel *kernel;
        void *const *args;
        const kiln_size *sizes;
        kiln_size first;
        kiln_frame *frame;
    } job;

    OWN_LINE _Atomic uint32_t unfinished;
    OWN_LINE _Atomic(const char *) fault;

    member members[]; /* The calling thread is the first member. */
};

/* Waiting */

typedef struct backoff {
    unsigned polls;
    int64_t since;
} backoff;

/* Pauses between two polls. Every 128th call returns how many nanoseconds the wait has lasted, and the others 0. */
static int64_t back_off(backoff *wait) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
    if (++wait->polls % 128 != 0) return 0;
    int64_t now = kiln_nanoseconds(false);
    if (!wait->since) wait->since = now;
    if (now - wait->since > YIELD_AFTER_NS) kiln_yield();
    return now - wait->since;
}

/* Waits until the epoch differs from `seen`, and returns the new epoch. */
static uint32_t await_epoch(kiln_pool *pool, uint32_t seen) {
    for (backoff wait = {0};;) {
        uint32_t epoch = atomic_load_explicit(&pool->epoch, memory_order_acquire);
        if ((epoch & ~SLEEPER) != seen) return epoch & ~SLEEPER;
        if (back_off(&wait) > SLEEP_AFTER_NS && atomic_compare_exchange_strong(&pool->epoch, &epoch, seen | SLEEPER))
            kiln_sleep_on(&pool->epoch, seen | SLEEPER, &pool->sleepers);
    }
}

static uint32_t current_epoch(kiln_pool *pool) {
    return atomic_load_explicit(&pool->epoch, memory_order_relaxed) & ~SLEEPER;
}

static uint32_t advance_epoch(kiln_pool *pool) {
    uint32_t next = current_epoch(pool) + 2;
    if (atomic_exchange(&pool->epoch, next) & SLEEPER) kiln_wake_all(&pool->epoch, &pool->sleepers);
    return next;
}

/* Working */

/* Takes one task from the share of `owner`. It returns false if the share is empty. */
static bool claim(member *owner, bool is_own, uint32_t *task) {
    uint64_t share = atomic_load_explicit(&owner->share, memory_order_relaxed), rest;
    do {
        bool from_front = is_own != atomic_load_explicit(&owner->is_backwards, memory_order_relaxed);
        uint32_t front = (uint32_t)share, end = (uint32_t)(share >> 32);
        if (front == end) return false;
        *task = from_front ? front : end - 1;
        rest = from_front ? share + 1 : share - (UINT64_C(1) << 32);
    } while (!atomic_compare_exchange_weak_explicit(&owner->share, &share, rest, memory_order_acquire,
                                                    memory_order_relaxed));
    return true;
}

/* Runs the tasks that are left in the share of `owner`, and then counts them all as done in one atomic step. */
static void drain(kiln_pool *pool, member *self, member *owner) {
    uint32_t done = 0;
    for (uint32_t task; claim(owner, owner == self, &task); done++) {
        const struct job *job = &pool->job;
        if (atomic_load_explicit(&pool->fault, memory_order_relaxed)) continue;
        const char *fault = job->kernel(job->args, job->sizes, self->scratch, job->first + (kiln_size)task);
        if (!fault && self == pool->members) fault = stop_request(job->frame);
        if (fault) atomic_store_explicit(&pool->fault, fault, memory_order_relaxed);
    }
    if (done) atomic_fetch_sub_explicit(&pool->unfinished, done, memory_order_release);
}

static bool is_finished(kiln_pool *pool) { return atomic_load_explicit(&pool->unfinished, memory_order_acquire) == 0; }

/* Runs the thread's own share, and then steals from the others until the launch of this epoch is over. */
static void take_part(kiln_pool *pool, member *self, uint32_t epoch) {
    member *owner = self;
    do {
        drain(pool, self, owner);
        if (++owner == pool->members + pool->threads) owner = pool->members;
    } while (owner != self && !is_finished(pool) && current_epoch(pool) == epoch);
}

static void work(void *argument) {
    member *self = argument;
    for (uint32_t epoch = 0;;) {
        epoch = await_epoch(self->pool, epoch);
        if (atomic_load_explicit(&self->pool->stopping, memory_order_relaxed)) return;
        take_part(self->pool, self, epoch);
    }
}

void kiln_pool_use_scratch(kiln_pool *pool, char *scratch, size_t scratch_stride) {
    for (size_t i = 0; i < pool->threads; i++)
        if (pool->members[i].scratch != scratch + i * scratch_stride) /* A store would take the line from its thread. */
            pool->members[i].scratch = scratch + i * scratch_stride;
}

static void join_in(kiln_pool *pool, size_t thread) { take_part(pool, pool->members + thread, current_epoch(pool)); }

static void run_in_parallel(kiln_pool *pool, struct job job, uint32_t tasks) {
    pool->job = job;
    atomic_store_explicit(&pool->unfinished, tasks, memory_order_relaxed);
    uint32_t threads = (uint32_t)pool->threads, each = tasks / threads, extra = tasks % threads;
    for (uint32_t i = 0, front = 0; front < tasks; i++) {
        uint32_t end = front + each + (i < extra);
        atomic_store_explicit(&pool->members[i].is_backwards, job.frame->is_backwards, memory_order_relaxed);
        atomic_store_explicit(&pool->members[i].share, (uint64_t)end << 32 | front, memory_order_release);
        front = end;
    }
    if (pool->team) pool->team->parallel(join_in, pool);
    else take_part(pool, pool->members, advance_epoch(pool));
    for (backoff wait = {0}; !is_finished(pool);) back_off(&wait);
}

void kiln_launch(kiln_frame *frame, kiln_kernel *kernel, kiln_size tasks, void *const *args, const char *site) {
    kiln_pool *pool = frame->pool;
    if (tasks <= 1 || pool->threads == 1) {
        run_in_order(frame, kernel, tasks, args, pool->members[0].scratch, site);
        return;
    }
    for (kiln_size first = 0, count; first < tasks && !frame->fault; first += count) {
        count = tasks - first < INT32_MAX ? tasks - first : INT32_MAX; /* A share has 32-bit counters. */
        run_in_parallel(pool, (struct job){kernel, args, frame->sizes, first, frame}, (uint32_t)count);
        const char *fault = atomic_load_explicit(&pool->fault, memory_order_relaxed);
        if (fault) {
            kiln_fail(frame, fault, site);
            atomic_store_explicit(&pool->fault, NULL, memory_order_relaxed);
        }
    }
}

/* Starting and stopping */

size_t kiln_default_threads(void) {
    size_t cpus = kiln_usable_cpus();
    return cpus < KILN_MAX_THREADS ? cpus : KILN_MAX_THREADS;
}

/* Ends the workers among the first `count` members. */
static void stop(kiln_pool *pool, size_t count) {
    atomic_store(&pool->stopping, true);
    advance_epoch(pool);
    for (size_t i = 1; i < count; i++) kiln_join_thread(&pool->members[i].thread);
}

kiln_status kiln_pool_start(kiln_pool *pool) {
    if (pool->threads == 1 || pool->team || pool->process == kiln_process_id()) return KILN_OK;
    pool->process = 0;
    atomic_store(&pool->stopping, false);
    atomic_store(&pool->epoch, 0);
    kiln_clear_sleepers(&pool->sleepers);
    for (size_t i = 1; i < pool->threads; i++) {
        pool->members[i].thread = (kiln_thread){.work = work, .argument = &pool->members[i], .number = i};
        const char *refusal = kiln_start_thread(&pool->members[i].thread);
        if (refusal) {
            stop(pool, i);
            return kiln_refuse(KILN_NO_RESOURCES, "Only %zu of %zu threads could be started: %s. Ask for fewer.", i,
                               pool->threads, refusal);
        }
    }
    pool->process = kiln_process_id();
    return KILN_OK;
}

kiln_status kiln_pool_create(size_t threads, const kiln_team *team, char *scratch, size_t scratch_stride,
                             kiln_pool **pool) {
    size_t bytes = sizeof(kiln_pool) + threads * sizeof(member);
    kiln_pool *made = kiln_allocate_aligned(bytes);
    if (!made) return kiln_refuse(KILN_NO_RESOURCES, "There is no memory for %zu threads.", threads);
    memset(made, 0, bytes);
    made->threads = threads;
    made->team = team;
    for (size_t i = 0; i < threads; i++) {
        made->members[i].pool = made;
        made->members[i].scratch = scratch + i * scratch_stride;
    }
    kiln_status status = kiln_pool_start(made);
    if (status == KILN_OK) *pool = made;
    else kiln_release_aligned(made);
    return status;
}

void kiln_pool_destroy(kiln_pool *pool) {
    if (pool->process == kiln_process_id()) stop(pool, pool->threads);
    if (pool->team && pool->threads > 1) pool->team->dismiss();
    kiln_release_aligned(pool);
}

#endif
