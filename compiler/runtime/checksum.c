/* XXH64 with the seed 0. It needs no vector instructions, and still keeps up with the memory of most machines. */
#include <string.h>

#include "kiln_runtime.h"

#define PRIME_1 UINT64_C(0x9E3779B185EBCA87)
#define PRIME_2 UINT64_C(0xC2B2AE3D27D4EB4F)
#define PRIME_3 UINT64_C(0x165667B19E3779F9)
#define PRIME_4 UINT64_C(0x85EBCA77C2B2AE63)
#define PRIME_5 UINT64_C(0x27D4EB2F165667C5)
#define STRIPE_BYTES 32

static uint64_t rotated(uint64_t word, int bits) { return word << bits | word >> (64 - bits); }

static uint64_t mixed(uint64_t lane, uint64_t word) { return rotated(lane + word * PRIME_2, 31) * PRIME_1; }

static uint64_t word_at(const char *data) {
    uint64_t word;
    memcpy(&word, data, sizeof word);
    return word;
}

kiln_checksum kiln_checksum_begin(void) { return (kiln_checksum){{PRIME_1 + PRIME_2, PRIME_2, 0, -PRIME_1}, 0}; }

void kiln_checksum_add(kiln_checksum *sum, const char *data, size_t bytes) {
    uint64_t a = sum->lanes[0], b = sum->lanes[1], c = sum->lanes[2], d = sum->lanes[3];
    for (size_t stripes = bytes / STRIPE_BYTES; stripes > 0; stripes--, data += STRIPE_BYTES) {
        a = mixed(a, word_at(data));
        b = mixed(b, word_at(data + 8));
        c = mixed(c, word_at(data + 16));
        d = mixed(d, word_at(data + 24));
    }
    *sum = (kiln_checksum){{a, b, c, d}, sum->bytes + bytes};
}

uint64_t kiln_checksum_end(const kiln_checksum *sum) {
    const uint64_t *lanes = sum->lanes;
    uint64_t hash = PRIME_5;
    if (sum->bytes >= STRIPE_BYTES) {
        hash = rotated(lanes[0], 1) + rotated(lanes[1], 7) + rotated(lanes[2], 12) + rotated(lanes[3], 18);
        for (int i = 0; i < 4; i++) hash = (hash ^ mixed(0, lanes[i])) * PRIME_1 + PRIME_4;
    }
    hash += sum->bytes;
    hash = (hash ^ hash >> 33) * PRIME_2;
    hash = (hash ^ hash >> 29) * PRIME_3;
    return hash ^ hash >> 32;
}
