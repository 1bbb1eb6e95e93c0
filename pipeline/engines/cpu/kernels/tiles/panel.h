/* Packing of an operand that is known only at run time. */
#pragma once

#include "tile.h"

/* to[j * to_stride + i] = from[i * from_stride + j] for i below `rows` and j below `columns`. */
void kiln_transpose(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                    int64_t rows, int64_t columns);

/* panel[k][c] = from[k * step_stride + c * column_stride], and 0 from `columns` on. */
void kiln_pack_panel(float *panel, const float *from, int64_t step_stride, int64_t column_stride,
                     int64_t depth, int64_t columns);

/* The sum of x[k] * y[k], for products too thin to be worth a panel. */
KILN_INLINE float dot_product(const float *x, const float *y, int64_t depth) {
    vector sums[4] = {0, 0, 0, 0};
    int64_t k = 0;
    for (; k + 4 * LANES <= depth; k += 4 * LANES) {
        KILN_UNROLL for (int u = 0; u < 4; u++)
            sums[u] += vector_load(x + k + u * LANES) * vector_load(y + k + u * LANES);
    }
    for (; k < depth; k += LANES)
        sums[0] += vector_load_first(x + k, depth - k) * vector_load_first(y + k, depth - k);
    return vector_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

/* to[c] = the sum of x[k] * matrix[k * stride + c], likewise. */
void kiln_row_times_matrix(float *to, const float *x, const float *matrix, int64_t stride,
                           int64_t depth, int64_t columns);
