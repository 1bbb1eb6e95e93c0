#include "strip.h"

KILN_INLINE void run_tiles(int rows, const kiln_strip *s, int64_t row, tile_prefetcher *ahead) {
    const float *panel = s->block;
    for (int64_t done = 0; done < s->columns; done += PANEL, panel += s->depth * PANEL) {
        int64_t column = s->column + done, columns = s->columns - done;
        float *c = s->c + row * s->c_stride + done;
        tile t;
        tile_clear(&t, rows);
        const float *a = s->a + row * s->a_stride;
        tile_multiply(&t, rows, TILE_VECTORS, a, s->a_stride, panel, s->depth, ahead);
        if (s->continues) tile_add(&t, rows, c, s->c_stride, columns);
        if (!s->finishes) {
            tile_store(&t, rows, c, s->c_stride, columns);
            continue;
        }
        if (s->column_scales) {
            const float *scales = s->column_scales + column;
            TILE_EACH(rows, r, v) t.sums[r][v] *= vector_load(scales + v * LANES);
        }
        if (s->epilogue->bias) tile_add(&t, rows, s->epilogue->bias + column, 0, columns);
        const float *residual = s->epilogue->residual;
        if (residual) residual += (s->row + row) * s->epilogue->residual_stride + column;
        tile_finish_lightly(&t, rows, s->epilogue, c, s->c_stride, residual, columns);
    }
}

void kiln_strip_multiply(const kiln_strip *s) {
    tile_prefetcher ahead = {(const char *)s->block, .turns = MOST_TURNS};
    if (s->ahead_bytes) {
        int64_t tiles = kiln_divide_up(s->rows, TILE_ROWS) * kiln_divide_up(s->columns, PANEL);
        int64_t turns = kiln_max(1, s->depth / 4 * ahead.turns * tiles);
        ahead.next = s->ahead;
        ahead.pace = kiln_min(LINE_BYTES, kiln_divide_up(s->ahead_bytes, turns));
    }
    for (int64_t row = 0, rows; row < s->rows; row += rows) {
        rows = tile_height(s->rows - row);
        TILE_FOR_ROWS(rows, run_tiles, s, row, &ahead)
    }
}
