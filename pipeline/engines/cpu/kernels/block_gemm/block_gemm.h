/* C = A B + bias, where B is held in 2, 4 or 8 bits and each block of its depth has a scale.
 * The weights are widened as they are used, and the sums are in fp32. */
#pragma once

#include "epilogue.h"

typedef struct {
    int64_t rows, depth, columns;
    int64_t bits, block; /* `block` is a power of two, and at least 16. */
    const float *a;
    int64_t a_stride;
    float *c;
    int64_t c_stride;
    const uint32_t *codes;    /* [panels][blocks][block * bits / 32][PANEL], low bits first. */
    const float *scales;      /* [panels][blocks][PANEL] */
    const float *zero_points; /* Likewise, or null for the middle code. */
    kiln_epilogue epilogue;
} kiln_block_gemm_arguments;

kiln_status kiln_block_gemm(const kiln_context *, const kiln_block_gemm_arguments *);
