#include "strip.h"

/* Like `tile_multiply`, but prefetching at a pace that the caller sets. */
KILN_INLINE const char *multiply(tile *t, int rows, const float *a, int64_t stride,
                                 const float *panel, int64_t depth, const char *ahead,
                                 int64_t pace) {
    const float *starts[TILE_ROWS];
    KILN_UNROLL for (int r = 0; r < rows; r++) starts[r] = a + r * stride;
    int64_t k = 0;
    _Pragma("nounroll") for (; k + 4 <= depth; k += 4, panel += 4 * PANEL, ahead += 2 * pace) {
        __builtin_prefetch(ahead, 0, 2);
        __builtin_prefetch(ahead + pace, 0, 2);
        KILN_UNROLL for (int u = 0; u < 4; u++)
            tile_step(t, rows, starts, k + u, panel + u * PANEL);
    }
    _Pragma("nounroll") for (; k < depth; k++, panel += PANEL) tile_step(t, rows, starts, k, panel);
    return ahead;
}

KILN_INLINE void run_tiles(int rows, const kiln_strip *s, int64_t row, const char **ahead,
                           int64_t pace) {
    const float *panel = s->block;
    for (int64_t done = 0; done < s->columns; done += PANEL, panel += s->depth * PANEL) {
        int64_t column = s->column + done, columns = s->columns - done;
        float *c = s->c + row * s->c_stride + done;
        tile t;
        tile_clear(&t, rows);
        *ahead = multiply(&t, rows, s->a + row * s->a_stride, s->a_stride, panel, s->depth, *ahead,
                          pace);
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
        tile_finish(&t, rows, s->epilogue, c, s->c_stride, s->row + row, column, columns);
    }
}

void kiln_strip_multiply(const kiln_strip *s) {
    int64_t pace = 0;
    if (s->ahead_bytes) {
        int64_t tiles = kiln_divide_up(s->rows, TILE_ROWS) * kiln_divide_up(s->columns, PANEL);
        pace = kiln_min(64, kiln_divide_up(s->ahead_bytes, kiln_max(1, s->depth / 4 * 2 * tiles)));
    }
    const char *ahead = s->ahead_bytes ? s->ahead : (const char *)s->block;
    for (int64_t row = 0, rows; row < s->rows; row += rows) {
        rows = tile_height(s->rows - row);
        TILE_FOR_ROWS(rows, run_tiles, s, row, &ahead, pace)
    }
}
