/* The innermost step of every bfloat16 kernel: sums = left x right, for one block.
 *
 * Each instruction set implements it in a header of its own, which bf16_block.c includes. A sum's
 * bits depend only on its row of `left` and its column of `right`, and not on the block's shape.
 */
#pragma once

#include "amx.h"
#include "bf16.h"

/* The right operand lies in panels of BF16_PANEL columns: [depth / GROUP][BF16_PANEL][GROUP].
 * Its depth is padded with zeros to a multiple of BF16_STEP. */
#define BF16_PANEL 16
#define BF16_X86_GROUP 2
#define BF16_ARM_GROUP 4
#define BF16_GROUP (MAY_HAVE_BF16 ? BF16_ARM_GROUP : BF16_X86_GROUP)
#define BF16_STEP 32
#define BF16_TILE_ROWS 32 /* That the tile unit takes at a time. */

typedef struct {
    int64_t rows, panels, depth;
    const bf16 *left; /* Row-major. */
    int64_t left_stride;
    const bf16 *right;
    int64_t right_stride; /* From panel to panel. */
    float *sums;
    int64_t sums_stride;
    const char *ahead; /* What to prefetch meanwhile; it need not exist. */
    int64_t ahead_bytes;
} bf16_block;

/* On vectors, the rows of `left` must be padded with zeros to a multiple of BF16_GROUP. On tiles it
 * is BF16_STEP, and `left` and `sums` must have room for a multiple of BF16_TILE_ROWS rows; and the
 * call must stand between `amx_begin` and `amx_end`. */
void kiln_bf16_multiply(const bf16_block *, int on_tiles);

KILN_INLINE int64_t bf16_panel_size(int64_t depth) {
    return kiln_round_up(depth, BF16_STEP) * BF16_PANEL;
}

/* For rows that the kernel lays out itself. They have room for a vector after their padding, and
 * take an odd number of cache lines, so that they spread over the cache's sets. */
KILN_INLINE int64_t bf16_row_stride(int64_t depth) {
    return (kiln_divide_up(depth, BF16_STEP) + 1 | 1) * BF16_STEP;
}
