/* Calls the routines that backends wrote, and releases the state that they kept in slots. */
#include "kiln_runtime.h"

void kiln_invoke(kiln_frame *frame, kiln_routine *routine, int32_t backend, int32_t slot, void *const *args,
                 const kiln_size *sizes, const char *site) {
    if (frame->fault) return;
    const kiln_call call = {
        .args = args,
        .sizes = sizes,
        .threads = frame->threads,
        .own = frame->own + slot,
        .shared = frame->shared + slot,
        .backend_own = frame->own + backend,
        .backend_shared = frame->shared + backend,
    };
    const char *fault = routine(&call);
    if (fault) {
        kiln_fail(frame, fault, site);
        frame->failure = KILN_BACKEND_FAILED;
    }
}

/* Releases the slots in reverse order. The backends' own slots come first in the array, and so are released last. */
void kiln_release_slots(const kiln_program *program, kiln_slot *slots) {
    for (int32_t i = program->slot_count; i-- > 0;)
        if (slots[i].value && slots[i].release) slots[i].release(slots[i].value);
}
