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

/* A thread gets its buffer when it first needs one. */
static char *message_buffer(void) {
    char *buffer = kiln_thread_value();
    if (!buffer && (buffer = calloc(1, KILN_MESSAGE_BYTES)) && !kiln_set_thread_value(buffer)) {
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
