/* Maps weights.bin. Its numbers are little-endian, and its sections start on page boundaries. */
#include <inttypes.h>
#include <string.h>

#include "kiln_runtime.h"

#define MAGIC "KILNWGTS"
#define FORMAT 1

/* A section holds one packing of the weights, for a level or a device. */
typedef struct section {
    char name[32];
    uint64_t offset, bytes;
} section;

typedef struct header {
    char magic[8];
    uint32_t format, section_count;
    uint64_t file_bytes;
    unsigned char digest[KILN_DIGEST_BYTES]; /* The digest identifies the build. The library holds a copy of it. */
    section sections[];
} header;

static bool is_ours(const header *head) {
    return memcmp(head->digest, kiln_this_build.weights_digest, KILN_DIGEST_BYTES) == 0;
}

/* Checks the file's header, and sets `weights->section` to the section of this name. */
static kiln_status open_section(const char *path, const char *name, kiln_weights *weights) {
    const header *head = weights->file;
    size_t bytes = weights->file_bytes;
    if (bytes < sizeof(header)) return kiln_refuse(KILN_BAD_WEIGHTS, "'%s' is truncated: it has %zu bytes.", path, bytes);
    if (memcmp(head->magic, MAGIC, sizeof head->magic) != 0)
        return kiln_refuse(KILN_BAD_WEIGHTS, "'%s' is not a Tensorkiln weights file.", path);
    if (head->format != FORMAT)
        return kiln_refuse(KILN_BAD_WEIGHTS, "'%s' has format %" PRIu32 "; this library reads format %d.", path,
                           head->format, FORMAT);
    if (!is_ours(head))
        return kiln_refuse(KILN_BAD_WEIGHTS, "'%s' is from another build. Use the one that came with this library.",
                           path);
    if (head->file_bytes != bytes)
        return kiln_refuse(KILN_BAD_WEIGHTS, "'%s' is %s: it has %zu bytes, and should have %" PRIu64 ".", path,
                           bytes < head->file_bytes ? "truncated" : "damaged", bytes, head->file_bytes);
    return kiln_weights_find(path, weights, name, 0, &weights->section);
}

static kiln_status check_contents(const char *path, const char *name, const char *contents, size_t bytes) {
    const kiln_section *known = kiln_this_build.sections;
    while (known->name && strcmp(known->name, name) != 0) known++;
    if (kiln_checksum(contents, bytes) == known->checksum) return KILN_OK;
    return kiln_refuse(KILN_BAD_WEIGHTS, "'%s' is damaged: section '%s' does not match its checksum. Copy it again.",
                       path, name);
}

kiln_status kiln_weights_find(const char *path, const kiln_weights *weights, const char *name, uint64_t bytes,
                              const char **contents) {
    const header *head = weights->file;
    size_t end = weights->file_bytes, room = (end - sizeof(header)) / sizeof(section);
    for (size_t i = 0; i < head->section_count && i < room; i++) {
        const section *s = &head->sections[i];
        if (strncmp(s->name, name, sizeof s->name) != 0) continue;
        if (s->offset % KILN_ALIGNMENT != 0 || s->offset > end || s->bytes > end - s->offset || s->bytes < bytes) break;
        *contents = (const char *)head + s->offset;
        return weights->skips_checksum ? KILN_OK : check_contents(path, name, *contents, (size_t)s->bytes);
    }
    return kiln_refuse(KILN_BAD_WEIGHTS, "'%s' is damaged: it has no whole section '%s'.", path, name);
}

/* A mapping follows its file, so copying another build over it would silently change the answers. */
kiln_status kiln_weights_unchanged(const kiln_weights *weights) {
    if (is_ours(weights->file)) return KILN_OK;
    return kiln_refuse(KILN_BAD_WEIGHTS, "The weights file was overwritten while in use. Load the model again.");
}

kiln_status kiln_weights_map(const char *path, const char *name, bool skips_checksum, kiln_weights *weights) {
    kiln_file file;
    KILN_TRY(kiln_map_file(path, &file));
    *weights = (kiln_weights){file.data, file.bytes, NULL, skips_checksum};
    kiln_status status = open_section(file.name, name, weights);
    if (status != KILN_OK) kiln_weights_unmap(weights);
    return status;
}

void kiln_weights_unmap(kiln_weights *weights) { kiln_unmap_file(weights->file, weights->file_bytes); }

size_t kiln_weights_stated_bytes(const void *contents) { return (size_t)((const header *)contents)->file_bytes; }
