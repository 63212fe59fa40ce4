/* Holds the blocks of a library with open sizes. Each grows when a run needs more of it, and is kept for later runs. */
#include <stdio.h>
#include <string.h>

#include "kiln_runtime.h"

static void release(kiln_block *block) {
    kiln_release_aligned(block->data);
    *block = (kiln_block){0};
}

/* Frees the blocks that this run has not used yet, if all blocks and `more` bytes would together pass the limit. */
static void make_room(kiln_blocks *blocks, size_t more) {
    uint64_t held = more;
    for (size_t i = 0; i < blocks->count; i++) held += blocks->each[i].capacity;
    for (size_t i = 0; i < blocks->count && held > blocks->most_bytes; i++)
        if (!blocks->each[i].needed) release(&blocks->each[i]);
}

/* A block that grows again gets half as much to spare, or what the limit leaves, so that a size which creeps up causes
   few copies. Pages that are never touched take no memory. */
static bool grow(kiln_blocks *blocks, kiln_block *block, size_t bytes) {
    uint64_t total = blocks->needed - block->needed + bytes;
    uint64_t left = total < blocks->most_bytes ? blocks->most_bytes - total : 0;
    size_t spare = block->data ? (size_t)kiln_padded(bytes / 2 < left ? bytes / 2 : left) : 0;
    if (!block->needed) release(block);
    make_room(blocks, bytes);
    char *data = kiln_allocate_aligned(bytes + spare);
    if (!data && spare) data = kiln_allocate_aligned(bytes + (spare = 0));
    if (!data) return false;
    kiln_ask_for_huge_pages(data, bytes + spare);
    if (block->needed) memcpy(data, block->data, block->needed);
    kiln_release_aligned(block->data);
    block->data = data;
    block->capacity = bytes + spare;
    return true;
}

bool kiln_lack(kiln_frame *frame, const char *message, const char *site) {
    frame->failure = KILN_NO_RESOURCES;
    kiln_fail(frame, message, site);
    return false;
}

static bool is_allowed(kiln_frame *frame, double total, const char *site) {
    kiln_blocks *blocks = frame->memory;
    if (total <= (double)blocks->most_bytes) return true;
    snprintf(blocks->message, sizeof blocks->message,
             "with these sizes the run needs at least %.0f bytes of memory, and it may have %.0f; "
             "give it smaller inputs, or raise `max_memory_bytes`", total, (double)blocks->most_bytes);
    return kiln_lack(frame, blocks->message, site);
}

bool kiln_account(kiln_frame *frame, double bytes, const char *site) {
    if (frame->fault || !is_allowed(frame, (double)frame->memory->needed + bytes, site)) return false;
    frame->memory->needed += (uint64_t)bytes;
    return true;
}

bool kiln_reserve(kiln_frame *frame, int32_t number, double bytes, const char *site) {
    kiln_blocks *blocks = frame->memory;
    kiln_block *block = &blocks->each[number];
    if (frame->fault) return false;
    if (block->needed && bytes <= (double)block->needed) return true;
    double total = (double)(blocks->needed - block->needed) + bytes;
    if (!is_allowed(frame, total, site)) return false;
    size_t needed = (size_t)kiln_padded(bytes < 1 ? 1 : (uint64_t)bytes);
    if (needed > block->capacity && !grow(blocks, block, needed)) {
        snprintf(blocks->message, sizeof blocks->message,
                 "with these sizes the run needs at least %.0f bytes of memory, which the system refuses", total);
        return kiln_lack(frame, blocks->message, site);
    }
    blocks->needed += needed - block->needed;
    block->needed = needed;
    return true;
}

bool kiln_reserve_scratch(kiln_frame *frame, double bytes, const char *site) {
    kiln_blocks *blocks = frame->memory;
    const kiln_block *block = &blocks->each[blocks->count - 1];
    double all = (bytes + KILN_PART_ALIGNMENT) * (double)blocks->threads;
    if (!kiln_reserve(frame, (int32_t)blocks->count - 1, all, site)) return false;
    size_t stride = block->needed / blocks->threads / KILN_PART_ALIGNMENT * KILN_PART_ALIGNMENT;
    kiln_pool_use_scratch(frame->pool, block->data, stride);
    return true;
}

void kiln_blocks_begin(kiln_blocks *blocks) {
    blocks->needed = 0;
    for (size_t i = 0; i < blocks->count; i++) blocks->each[i].needed = 0;
}

bool kiln_blocks_hold(const kiln_blocks *blocks, const void *data) {
    for (size_t i = 0; i < blocks->count; i++)
        if ((uintptr_t)data - (uintptr_t)blocks->each[i].data < blocks->each[i].capacity) return true;
    return false;
}

void kiln_blocks_release(kiln_blocks *blocks) {
    for (size_t i = 0; i < blocks->count; i++) release(&blocks->each[i]);
}
