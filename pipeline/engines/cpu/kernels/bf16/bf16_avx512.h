/* bf16_block.h with AVX-512 BF16, whose one instruction adds a pair of products to each lane.
 *
 * A tile runs through the whole depth, with its panels streaming from the second-level cache. On
 * Zen 5 that reaches 93 to 99% of the peak, and blocks that fit the first level were no faster.
 */
#pragma once

#include "bf16_block.h"
#include "tile.h"

#define MOST_PANELS 4
#define MOST_ROWS(panels) ((panels) == MOST_PANELS ? 6 : 8) /* 24 of the 32 registers sum. */
#define EACH_SUM(r, p) \
    KILN_UNROLL for (int r = 0; r < rows; r++) KILN_UNROLL for (int p = 0; p < panels; p++)

typedef struct {
    const char *next;
    int64_t pace; /* Bytes in each step. */
} prefetcher;

/* `rows` and `panels` are constants. Operands are addressed as floats, each of which is a pair. */
KILN_INLINE void multiply_tile(int rows, int panels, const bf16_block *b, int64_t row,
                               int64_t panel, prefetcher *ahead) {
    if (rows > MOST_ROWS(panels)) return;
    const int64_t left_stride = b->left_stride / 2, right_stride = b->right_stride / 2;
    const float *left_thirds[3], *right_thirds[2], *left[8], *right[MOST_PANELS];
    KILN_UNROLL for (int r = 0; r < rows; r += 3)
        left_thirds[r / 3] = (const float *)b->left + (row + r) * left_stride;
    KILN_UNROLL for (int p = 0; p < panels; p += 3)
        right_thirds[p / 3] = (const float *)b->right + (panel + p) * right_stride;
    vector sums[8][MOST_PANELS];
    EACH_SUM(r, p) sums[r][p] = 0;
    prefetcher own = *ahead;
    _Pragma("nounroll") for (int64_t steps = (b->depth + 1) / 2; steps > 0; steps--) {
        __builtin_prefetch(own.next += own.pace, 0, 2);
        take_rows(rows, left_thirds, left_stride, 1, left);
        take_rows(panels, right_thirds, right_stride, BF16_PANEL, right);
        vector columns[MOST_PANELS];
        KILN_UNROLL for (int p = 0; p < panels; p++) columns[p] = vector_load(right[p]);
        KILN_UNROLL for (int r = 0; r < rows; r++) {
            vector pair = vector_broadcast(left[r]);
            KILN_UNROLL for (int p = 0; p < panels; p++)
                __asm__ volatile("vdpbf16ps %2, %1, %0"
                                 : "+v"(sums[r][p])
                                 : "v"(pair), "v"(columns[p]));
        }
    }
    ahead->next = own.next;
    const int64_t stride = b->sums_stride;
    float *to = b->sums + row * stride + panel * BF16_PANEL;
    EACH_SUM(r, p) vector_store(to + r * stride + p * BF16_PANEL, sums[r][p]);
}

/* A low tile waits on the latency of its sums, so the tiles share the rows evenly. */
KILN_INLINE void multiply_panels(int panels, const bf16_block *b, int64_t panel,
                                 prefetcher *ahead) {
    int64_t tiles = kiln_divide_up(b->rows, MOST_ROWS(panels));
    int64_t least = (uint32_t)b->rows / (uint32_t)tiles, taller = b->rows - least * tiles;
    for (int64_t row = 0, rows; row < b->rows; row += rows) {
        rows = least + (taller-- > 0);
        TILE_FOR_ROWS(rows, multiply_tile, panels, b, row, panel, ahead)
    }
}

/* Apart, since clang's time grows faster than a function's length. */
#define MULTIPLY_PANELS(count)                                                                  \
    __attribute__((noinline)) static void multiply_##count(const bf16_block *b, int64_t panel, \
                                                           prefetcher *ahead) {                 \
        multiply_panels(count, b, panel, ahead);                                                \
    }
MULTIPLY_PANELS(1) MULTIPLY_PANELS(2) MULTIPLY_PANELS(3) MULTIPLY_PANELS(4)

KILN_INLINE void multiply_on_vectors(const bf16_block *b) {
    prefetcher ahead = {b->ahead_bytes ? b->ahead : (const char *)b->sums};
    if (b->ahead_bytes) {
        int64_t tiles = kiln_divide_up(b->rows, 8) * kiln_divide_up(b->panels, MOST_PANELS);
        ahead.pace = kiln_min(LINE_BYTES, 2 * b->ahead_bytes / (tiles * b->depth + 1) + 1);
    }
    for (int64_t panel = 0, count; panel < b->panels; panel += count) {
        count = b->panels - panel == MOST_PANELS + 1 ? 3 : kiln_min(MOST_PANELS, b->panels - panel);
        if (count == 4) multiply_4(b, panel, &ahead);
        else if (count == 3) multiply_3(b, panel, &ahead);
        else if (count == 2) multiply_2(b, panel, &ahead);
        else multiply_1(b, panel, &ahead);
    }
}
