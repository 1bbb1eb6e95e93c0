/* bf16_block.h on the tile unit, in squares of 32 x 32 sums. A step of a panel is one tile. */
#pragma once

#include "bf16_block.h"
#include "tile.h"

_Static_assert(BF16_STEP * BF16_PANEL * sizeof(bf16) == AMX_TILE_BYTES, "A step is a tile");

/* `panels` is the constant 1 or 2. Tiles are not renamed, so each load comes just before its first
 * use. The rows are streamed, which leaves the first-level cache to the panels. */
KILN_INLINE void multiply_square(int panels, const bf16_block *b, int64_t row, int64_t panel,
                                 const char **ahead, int64_t ahead_lines) {
    const int64_t row_bytes = b->left_stride * sizeof(bf16), stride = b->sums_stride;
    const bf16 *upper = b->left + row * b->left_stride, *lower = upper + AMX_ROWS * b->left_stride;
    const bf16 *first = b->right + panel * b->right_stride, *second = first + b->right_stride;
    amx_zero_block();
    for (int64_t k = 0, depth = b->depth; k < depth; k += BF16_STEP) {
        amx_stream(4, upper + k, row_bytes);
        amx_load(6, first + k * BF16_PANEL, AMX_ROW_BYTES);
        amx_dot_bf16(0, 4, 6);
        if (panels == 2) {
            amx_load(7, second + k * BF16_PANEL, AMX_ROW_BYTES);
            amx_dot_bf16(1, 4, 7);
        }
        amx_stream(5, lower + k, row_bytes);
        amx_dot_bf16(2, 5, 6);
        if (panels == 2) amx_dot_bf16(3, 5, 7);
        KILN_SCALAR for (int64_t line = 0; line < ahead_lines; line++, *ahead += LINE_BYTES)
            __builtin_prefetch(*ahead, 0, 2);
    }
    float *sums = b->sums + row * stride + panel * BF16_PANEL;
    if (panels == 2) {
        amx_move_block(amx_store, sums, stride);
    } else {
        amx_store(0, sums, stride * sizeof(float));
        amx_store(2, sums + AMX_ROWS * stride, stride * sizeof(float));
    }
}

KILN_INLINE void multiply_on_tiles(const bf16_block *b) {
    int64_t squares = kiln_divide_up(b->rows, BF16_TILE_ROWS) * kiln_divide_up(b->panels, 2);
    int64_t steps = kiln_max(1, squares * kiln_divide_up(b->depth, BF16_STEP));
    int64_t lines = kiln_min(2 * AMX_ROWS, kiln_divide_up(b->ahead_bytes, steps * LINE_BYTES));
    const char *ahead = b->ahead;
    for (int64_t panel = 0; panel < b->panels; panel += 2) {
        for (int64_t row = 0; row < b->rows; row += BF16_TILE_ROWS) {
            if (panel + 1 < b->panels) multiply_square(2, b, row, panel, &ahead, lines);
            else multiply_square(1, b, row, panel, &ahead, lines);
        }
    }
}
