/* Linux and macOS map files, align memory and start threads in the same way. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../kiln_runtime.h"

static kiln_status map_open_file(int descriptor, kiln_file *file) {
    struct stat info;
    if (fstat(descriptor, &info) != 0 || !S_ISREG(info.st_mode))
        return kiln_refuse(KILN_BAD_WEIGHTS, KILN_NO_FILE, file->name);
    file->bytes = (size_t)info.st_size;
    if ((off_t)file->bytes != info.st_size)
        return kiln_refuse(KILN_NO_RESOURCES, "'%s' is larger than this process can address.", file->name);
    if (file->bytes && (file->data = mmap(NULL, file->bytes, PROT_READ, MAP_PRIVATE, descriptor, 0)) == MAP_FAILED)
        return kiln_refuse(KILN_NO_RESOURCES, "'%s' cannot be mapped: %s.", file->name, strerror(errno));
    return KILN_OK;
}

kiln_status kiln_map_file(const char *path, kiln_file *file) {
    *file = (kiln_file){.name = path};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return kiln_refuse(KILN_BAD_WEIGHTS, "'%s' cannot be opened: %s.", path, strerror(errno));
    kiln_status status = map_open_file(descriptor, file);
    close(descriptor);
    return status;
}

void kiln_unmap_file(void *data, size_t bytes) {
    if (data) munmap(data, bytes);
}

void kiln_drop_pages(const char *start, size_t bytes) {
    size_t into_page = (uintptr_t)start % (size_t)sysconf(_SC_PAGESIZE);
    madvise((void *)(start - into_page), into_page + bytes, MADV_DONTNEED);
}

void *kiln_allocate_aligned(size_t bytes) { return aligned_alloc(KILN_PART_ALIGNMENT, bytes); }

void kiln_release_aligned(void *memory) { free(memory); }

#ifndef KILN_NO_THREADS
#include <pthread.h>
#include <sched.h>
#include <signal.h>

static void *enter(void *argument) {
    kiln_thread *thread = argument;
    thread->work(thread->argument);
    return NULL;
}

/* The thread blocks every signal, so that the program's handlers run on its own threads. */
const char *kiln_start_thread(kiln_thread *thread) {
    pthread_attr_t attributes;
    int error = pthread_attr_init(&attributes);
    if (error) return strerror(error);
    pthread_attr_setstacksize(&attributes, KILN_STACK_BYTES);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t handle;
    if (!(error = pthread_create(&handle, &attributes, enter, thread))) thread->handle = (uintptr_t)handle;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return error ? strerror(error) : NULL;
}

void kiln_join_thread(kiln_thread *thread) { pthread_join((pthread_t)thread->handle, NULL); }

void kiln_yield(void) { sched_yield(); }

uint32_t kiln_process_id(void) { return (uint32_t)getpid(); }

/* The message hangs on a key, because `_Thread_local` would make the library link against the dynamic loader. */
static pthread_key_t key;
static bool has_key;

__attribute__((constructor)) static void create_key(void) { has_key = pthread_key_create(&key, free) == 0; }

void kiln_delete_thread_key(void) {
    if (!has_key) return;
    free(pthread_getspecific(key));
    pthread_key_delete(key);
}

void *kiln_thread_value(void) { return has_key ? pthread_getspecific(key) : NULL; }

bool kiln_set_thread_value(void *value) { return has_key && pthread_setspecific(key, value) == 0; }

#endif
