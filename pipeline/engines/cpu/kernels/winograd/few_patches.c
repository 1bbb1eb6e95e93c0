#include "few_patches.h"

#include "winograd_points.h"

#define POINTS 6
#define TAPS 3

/* The transformed weights of one channel, in one row of points. */
KILN_INLINE void evaluate_row(int row, const float *const *lines, int64_t tap_stride,
                              vector *weights) {
    vector across[MOST_POINTS] = {0};
    KILN_UNROLL for (int j = 0; j < TAPS; j++) {
        vector down[MOST_POINTS] = {0}, column[MOST_POINTS];
        KILN_UNROLL for (int i = 0; i < TAPS; i++) down[i] = vector_load(lines[i] + j * tap_stride);
        winograd_evaluate(POINTS, down, TAPS, column);
        across[j] = column[row];
    }
    winograd_evaluate(POINTS, across, TAPS, weights);
}

/* One vector of filters, from `filter` on. The rows share out the taps that they prefetch. */
KILN_INLINE void multiply_row(int row, const winograd_layout *layout, const strip_product *s,
                              int64_t filter, const float *ahead) {
    const int64_t tap_stride = layout->a->channels * PANEL, stride = layout->value_point_stride;
    const float *lines[TAPS], *values = s->values + row * POINTS * stride;
    KILN_UNROLL for (int i = 0; i < TAPS; i++)
        lines[i] = s->weights + i * TAPS * tap_stride + filter;
    ahead += row * tap_stride + filter;
    vector sums[POINTS][FEW_PATCHES] = {0}, weights[MOST_POINTS];
    _Pragma("nounroll") for (const float *end = values + s->depth; values != end; values++) {
        __builtin_prefetch(ahead, 0, 2);
        if (row + POINTS < TAPS * TAPS) __builtin_prefetch(ahead + POINTS * tap_stride, 0, 2);
        evaluate_row(row, lines, tap_stride, weights);
        KILN_UNROLL for (int j = 0; j < POINTS; j++) {
            KILN_UNROLL for (int patch = 0; patch < FEW_PATCHES; patch++)
                sums[j][patch] += values[j * stride + patch * STRIP] * weights[j];
        }
        KILN_UNROLL for (int i = 0; i < TAPS; i++) lines[i] += PANEL;
        ahead += PANEL;
    }
    float *products = s->products + row * POINTS * STRIP + filter;
    KILN_UNROLL for (int patch = 0; patch < FEW_PATCHES; patch++) {
        float *to = products + patch * layout->product_patch_stride;
        KILN_UNROLL for (int j = 0; j < POINTS; j++, to += STRIP)
            vector_store(to, s->continues ? sums[j][patch] + vector_load(to) : sums[j][patch]);
    }
}

void kiln_multiply_few_patches(const winograd_layout *layout, const strip_product *product,
                               const float *ahead) {
    const strip_product s = *product;
    for (int64_t filter = 0; MASK_REGISTERS && filter < PANEL; filter += LANES)
        KILN_UNROLL for (int row = 0; row < POINTS; row++)
            multiply_row(row, layout, &s, filter, ahead);
}
