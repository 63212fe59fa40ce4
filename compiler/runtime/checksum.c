/* The checksum is XXH64 with the seed 0. Without vector instructions, it keeps up with the memory of most machines. */
#include <string.h>

#include "kiln_runtime.h"

#define PRIME_1 UINT64_C(0x9E3779B185EBCA87)
#define PRIME_2 UINT64_C(0xC2B2AE3D27D4EB4F)
#define PRIME_3 UINT64_C(0x165667B19E3779F9)
#define PRIME_4 UINT64_C(0x85EBCA77C2B2AE63)
#define PRIME_5 UINT64_C(0x27D4EB2F165667C5)
#define STRIPE_BYTES 32
#define PIECE_BYTES ((size_t)4 << 20)

static uint64_t rotated(uint64_t word, int bits) { return word << bits | word >> (64 - bits); }

static uint64_t mixed(uint64_t lane, uint64_t word) { return rotated(lane + word * PRIME_2, 31) * PRIME_1; }

static uint64_t word_at(const char *data) {
    uint64_t word;
    memcpy(&word, data, sizeof word);
    return word;
}

/* Each piece leaves the process's memory once it is hashed, since a run may need only a few rows of a large table. */
uint64_t kiln_checksum(const char *section, size_t bytes) {
    uint64_t a = PRIME_1 + PRIME_2, b = PRIME_2, c = 0, d = -PRIME_1;
    for (size_t done = 0, piece; done < bytes; done += piece) {
        piece = bytes - done < PIECE_BYTES ? bytes - done : PIECE_BYTES;
        const char *start = section + done, *data = start;
        for (size_t stripes = piece / STRIPE_BYTES; stripes > 0; stripes--, data += STRIPE_BYTES) {
            a = mixed(a, word_at(data));
            b = mixed(b, word_at(data + 8));
            c = mixed(c, word_at(data + 16));
            d = mixed(d, word_at(data + 24));
        }
        kiln_drop_pages(start, piece);
    }
    uint64_t hash = PRIME_5, lanes[] = {a, b, c, d};
    if (bytes >= STRIPE_BYTES) {
        hash = rotated(a, 1) + rotated(b, 7) + rotated(c, 12) + rotated(d, 18);
        for (int i = 0; i < 4; i++) hash = (hash ^ mixed(0, lanes[i])) * PRIME_1 + PRIME_4;
    }
    hash += bytes;
    hash = (hash ^ hash >> 33) * PRIME_2;
    hash = (hash ^ hash >> 29) * PRIME_3;
    return hash ^ hash >> 32;
}
