/* Keeps a forked child from using a driver. The child has the driver's state but not its threads, and could hang.

   The parent may have opened the driver through another library, or through one that it has unloaded since. So the mark
   of an open driver is not in this library's memory. It is a mapping named after the driver and the process, which a
   fork inherits and an exec drops. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kiln_device.h"

/* Returns the process id that follows `prefix` in a mapping's name, 0 if there is none, or -1 if /proc is missing. */
static long find_mark(const char *prefix) {
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) return -1;
    long process = 0;
    for (char line[512], *found; !process && fgets(line, sizeof line, maps);)
        if ((found = strstr(line, prefix))) process = strtol(found + strlen(prefix), NULL, 10);
    fclose(maps);
    return process;
}

static void leave_mark(const char *name) {
    int descriptor = memfd_create(name, MFD_CLOEXEC);
    if (descriptor < 0) return;
    mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, descriptor, 0);
    close(descriptor);
}

kiln_status kiln_claim_driver(const char *kind) {
    char name[64];
    int length = snprintf(name, sizeof name, "tensorkiln-%s-opened-by-", kind);
    long opener = find_mark(name);
    if (opener > 0 && opener != getpid())
        return kiln_refuse(KILN_NO_DEVICE,
                           "The %s driver was opened before this process was forked, and does not survive a fork. "
                           "Fork before any model is loaded, or start a new program.",
                           kind);
    if (opener == 0) {
        snprintf(name + length, sizeof name - (size_t)length, "%ld", (long)getpid());
        leave_mark(name);
    }
    return KILN_OK;
}
