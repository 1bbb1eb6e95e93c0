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
    int64_t pace; /* Bytes in each step. */
} prefetcher;

/* `pairs` is a constant. An odd row is paired with itself. */
KILN_INLINE void multiply_tile(int pairs, const bf16_block *b, int64_t row, int64_t panel,
                               prefetcher *ahead) {
    typedef uint64_t group __attribute__((aligned(2)));
    const int64_t rows = b->rows - row, steps = kiln_divide_up(b->depth, BF16_GROUP);
    const group *left[TILE_ROWS];
    EACH(r, 2 * pairs)
        left[r] = (const group *)(b->left + (row + kiln_min(r, rows - 1)) * b->left_stride);
    const bf16 *right = b->right + panel * b->right_stride;
    pair_sums sums[TILE_PAIRS];
    EACH(p, pairs) EACH(n, PAIR_REGISTERS) sums[p][n] = 0;
    prefetcher own = *ahead;
    _Pragma("nounroll") for (int64_t k = 0; k < steps; k++, right += BF16_GROUP * BF16_PANEL) {
        __builtin_prefetch(own.next += own.pace, 0, 2);
        two_halves both[TILE_PAIRS];
        EACH(p, pairs) both[p] = (two_halves){left[2 * p][k], left[2 * p + 1][k]};
        ADD_SQUARES("bfmmla %0.4s, %1.8h, %2.8h", pairs, TILE_VECTORS, sums, both, right)
    }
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
        ahead.pace = kiln_min(LINE_BYTES, BF16_GROUP * b->ahead_bytes / (tiles * b->depth + 1) + 1);
    }
    for (int64_t panel = 0; panel < b->panels; panel++) {
        for (int64_t row = 0; row < b->rows; row += TILE_ROWS) {
            if (b->rows - row > 4) multiply_tile(3, b, row, panel, &ahead);
            else if (b->rows - row > 2) multiply_tile(2, b, row, panel, &ahead);
            else multiply_tile(1, b, row, panel, &ahead);
        }
    }
}
