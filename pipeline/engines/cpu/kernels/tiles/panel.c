#include "panel.h"

typedef float quad __attribute__((ext_vector_type(4), aligned(4)));

/* Transposes 8 x 4, as two squares in the halves of the vectors. */
KILN_INLINE void transpose_octets(float *to, int64_t to_stride, const float *from, int64_t stride) {
    typedef float octet __attribute__((ext_vector_type(8), aligned(4)));
    octet x[4], low[2], high[2];
    KILN_UNROLL for (int i = 0; i < 4; i++) {
        quad upper = *(const quad *)(from + i * stride);
        quad lower = *(const quad *)(from + (i + 4) * stride);
        x[i] = __builtin_shufflevector(upper, lower, 0, 1, 2, 3, 4, 5, 6, 7);
    }
    KILN_UNROLL for (int i = 0; i < 2; i++) {
        low[i] = __builtin_shufflevector(x[2 * i], x[2 * i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        high[i] = __builtin_shufflevector(x[2 * i], x[2 * i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    KILN_UNROLL for (int i = 0; i < 2; i++, to += 2 * to_stride) {
        octet a = (i ? high : low)[0], b = (i ? high : low)[1];
        *(octet *)to = __builtin_shufflevector(a, b, 0, 1, 8, 9, 4, 5, 12, 13);
        *(octet *)(to + to_stride) = __builtin_shufflevector(a, b, 2, 3, 10, 11, 6, 7, 14, 15);
    }
}

void kiln_transpose(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                    int64_t rows, int64_t columns) {
    int64_t whole_rows = rows & -8, whole_columns = columns & -4;
    for (int64_t i = 0; i < whole_rows; i += 8)
        for (int64_t j = 0; j < whole_columns; j += 4)
            transpose_octets(to + j * to_stride + i, to_stride, from + i * from_stride + j,
                             from_stride);
    for (int64_t i = whole_columns < columns ? 0 : whole_rows; i < rows; i++) {
        KILN_SCALAR for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; j++)
            to[j * to_stride + i] = from[i * from_stride + j];
    }
}

void kiln_pack_panel(float *panel, const float *from, int64_t step_stride, int64_t column_stride,
                     int64_t depth, int64_t columns) {
    columns = kiln_min(columns, PANEL);
    if (column_stride == 1) {
        for (int64_t k = 0; k < depth; k++) {
            KILN_UNROLL for (int c = 0; c < PANEL; c += LANES)
                vector_store(panel + k * PANEL + c,
                             vector_load_first(from + k * step_stride + c, columns - c));
        }
        return;
    }
    if (columns < PANEL)
        for (int64_t at = 0; at < depth * PANEL; at += LANES) vector_store(panel + at, 0);
    if (step_stride == 1) {
        kiln_transpose(panel, PANEL, from, column_stride, columns, depth);
        return;
    }
    for (int64_t k = 0; k < depth; k++) {
        KILN_SCALAR for (int64_t c = 0; c < columns; c++)
            panel[k * PANEL + c] = from[k * step_stride + c * column_stride];
    }
}

#define ROW_VECTORS 8 /* Enough sums to hide the latency of their additions. */

KILN_INLINE void row_times_columns(int vectors, float *to, const float *x, const float *matrix,
                                   int64_t stride, int64_t depth, int64_t columns) {
    vector sums[ROW_VECTORS] = {0};
    for (int64_t k = 0; k < depth; k++, matrix += stride) {
        KILN_UNROLL for (int v = 0; v < vectors; v++)
            sums[v] += x[k] * vector_load_first(matrix + v * LANES, columns - v * LANES);
    }
    KILN_UNROLL for (int v = 0; v < vectors; v++)
        vector_store_first(to + v * LANES, sums[v], columns - v * LANES);
}

void kiln_row_times_matrix(float *to, const float *x, const float *matrix, int64_t stride,
                           int64_t depth, int64_t columns) {
    int64_t c = 0;
    for (; c + ROW_VECTORS * LANES <= columns; c += ROW_VECTORS * LANES)
        row_times_columns(ROW_VECTORS, to + c, x, matrix + c, stride, depth, ROW_VECTORS * LANES);
    for (; c < columns; c += 2 * LANES)
        row_times_columns(2, to + c, x, matrix + c, stride, depth, columns - c);
}
