/* Keeps the message of each thread's last error. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "kiln_runtime.h"

#ifdef KILN_NO_THREADS

static char *message_buffer(void) {
    static char buffer[KILN_MESSAGE_BYTES];
    return buffer;
}

#else
#include <pthread.h>

/* The buffer hangs on a key, because `_Thread_local` would make the library link against the dynamic loader. */
static pthread_key_t key;
static bool has_key;

__attribute__((constructor)) static void create_key(void) { has_key = pthread_key_create(&key, free) == 0; }

__attribute__((destructor)) static void delete_key(void) {
    if (!has_key) return;
    free(pthread_getspecific(key));
    pthread_key_delete(key);
}

/* A thread gets its buffer when it first needs one. */
static char *message_buffer(void) {
    if (!has_key) return NULL;
    char *buffer = pthread_getspecific(key);
    if (!buffer && (buffer = calloc(1, KILN_MESSAGE_BYTES)) && pthread_setspecific(key, buffer) != 0) {
        free(buffer);
        return NULL;
    }
    return buffer;
}

#endif

kiln_status kiln_refuse(kiln_status status, const char *format, ...) {
    char *buffer = message_buffer();
    if (buffer) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(buffer, KILN_MESSAGE_BYTES, format, arguments);
        va_end(arguments);
    }
    return status;
}

const char *kiln_message(void) {
    const char *buffer = message_buffer();
    return buffer ? buffer : "There was no memory for the error's message.";
}
