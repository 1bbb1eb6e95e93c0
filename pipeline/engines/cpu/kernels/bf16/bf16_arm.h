/* bf16_block.h with Arm's BFMMLA, which adds four steps of the depth to a square of sums.
 *
 * Whatever the floating-point mode, it rounds each product and each sum to odd, and takes and makes
 * subnormals as zero. A panel stays in the first-level cache while the rows stream past it. Joining
 * two rows in a register takes one vector instruction in nine, and spares the caller a layout.
 */
#pragma once

#include "bf16_block.h"
#include "squares.h"

_Static_assert(BF16_PANEL == PANEL && BF16_GROUP * sizeof(bf16) == 8, "A step is squares");

typedef struct {
    const char *next;
    int64_t pace; /* Bytes in every two steps. */
} prefetcher;

typedef uint64_t group __attribute__((aligned(2))); /* One step of a row. */

enum { STEP_SIZE = BF16_GROUP * BF16_PANEL };

KILN_INLINE void add_step(int pairs, pair_sums *sums, const int_vector *rows, const bf16 *right) {
    ADD_SQUARES("bfmmla %0.4s, %1.8h, %2.8h", pairs, TILE_VECTORS, sums, rows, right)
}

KILN_INLINE void take_step(int pairs, pair_sums *sums, const char *const *left, int64_t at,
                           const bf16 *right) {
    int_vector rows[TILE_PAIRS];
    EACH(p, pairs) {
        const group upper = *(const group *)(left[2 * p] + at);
        rows[p] = (int_vector)(two_halves){upper, *(const group *)(left[2 * p + 1] + at)};
    }
    add_step(pairs, sums, rows, right);
}

/* This takes half as many loads of the rows, and all 32 registers. */
KILN_INLINE void take_two_steps(int pairs, pair_sums *sums, const char *const *left, int64_t at,
                                const bf16 *right) {
    int_vector first[TILE_PAIRS], second[TILE_PAIRS];
    EACH(p, pairs) {
        const int_vector upper = load_in_order(left[2 * p] + at, 0);
        const int_vector lower = load_in_order(left[2 * p + 1] + at, 0);
        first[p] = low_halves(upper, lower), second[p] = high_halves(upper, lower);
        PIN(first[p]);
        PIN(second[p]);
    }
    add_step(pairs, sums, first, right);
    add_step(pairs, sums, second, right + STEP_SIZE);
}

/* `pairs` is a constant. An odd row is paired with itself. */
KILN_INLINE void multiply_tile(int pairs, const bf16_block *b, int64_t row, int64_t panel,
                               prefetcher *ahead) {
    const int64_t rows = b->rows - row, bytes = kiln_round_up(b->depth, BF16_GROUP) * sizeof(bf16);
    const char *left[TILE_ROWS];
    EACH(r, 2 * pairs)
        left[r] = (const char *)(b->left + (row + kiln_min(r, rows - 1)) * b->left_stride);
    const bf16 *right = b->right + panel * b->right_stride;
    pair_sums sums[TILE_PAIRS];
    EACH(p, pairs) EACH(n, PAIR_REGISTERS) sums[p][n] = 0;
    prefetcher own = *ahead;
    int64_t at = 0;
    _Pragma("nounroll") for (const int64_t end = bytes - bytes % sizeof(group[4]); at < end;) {
        EACH(half, 2) {
            __builtin_prefetch(own.next += own.pace, 0, 2);
            take_two_steps(pairs, sums, left, at, right);
            at += sizeof(group[2]), right += 2 * STEP_SIZE;
            ONE_INDEX(at);
        }
    }
    _Pragma("nounroll") for (; at < bytes; at += sizeof(group), right += STEP_SIZE)
        take_step(pairs, sums, left, at, right);
    ahead->next = own.next;
    const int64_t stride = b->sums_stride;
    float *to = b->sums + row * stride + panel * BF16_PANEL;
    EACH(r, 2 * pairs) {
        if (r == 2 * pairs - 1 && r == rows) break;
        EACH_VECTOR(v)
        vector_store(to + r * stride + v * LANES, (vector)row_of_squares(sums[r / 2], r % 2, v));
    }
}

KILN_INLINE void multiply_on_vectors(const bf16_block *b) {
    prefetcher ahead = {b->ahead_bytes ? b->ahead : (const char *)b->sums};
    if (b->ahead_bytes) {
        int64_t tiles = kiln_divide_up(b->rows, TILE_ROWS) * b->panels;
        int64_t turns = tiles * b->depth / (2 * BF16_GROUP) + 1;
        ahead.pace = kiln_min(LINE_BYTES, kiln_divide_up(b->ahead_bytes, turns));
    }
    for (int64_t panel = 0; panel < b->panels; panel++) {
        for (int64_t row = 0; row < b->rows; row += TILE_ROWS) {
            if (b->rows - row > 4) multiply_tile(3, b, row, panel, &ahead);
            else if (b->rows - row > 2) multiply_tile(2, b, row, panel, &ahead);
            else multiply_tile(1, b, row, panel, &ahead);
        }
    }
}
