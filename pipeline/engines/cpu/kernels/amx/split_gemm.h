/* A GEMM as a split product. */
#pragma once

#include "gemm.h"
#include "lifting.h"
#include "split_product.h"

static inline const float *read_gemm_row(const void *gemm, int64_t row, int64_t first,
                                         int64_t depth, float *buffer) {
    const kiln_gemm_arguments *g = gemm;
    return g->a + row * g->a_stride + first;
}

static inline const float *read_gemm_panel(const void *gemm, int64_t panel, int64_t first,
                                           int64_t depth, float *buffer) {
    const kiln_gemm_arguments *g = gemm;
    return kiln_gemm_weights(g, panel * g->depth + first, depth, buffer);
}

/* The guard would sum whole columns of tiny weights again, and slowly, so those are lifted. */
KILN_INLINE kiln_split_product split_gemm(const kiln_gemm_arguments *g) {
    int32_t parts = known_lift(g->tiny_weights) ? 0 : g->split_parts;
    return (kiln_split_product){g->rows, g->depth, g->columns, parts, g, read_gemm_row,
                                read_gemm_panel, g->column_scales, g->c, g->c_stride, g->epilogue};
}
