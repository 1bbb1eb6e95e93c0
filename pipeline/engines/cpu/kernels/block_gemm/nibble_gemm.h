/* block_gemm for 4-bit weights, with A rounded to 8 bits block by block: MatMulNBits at accuracy
 * level 4. The depth and the block are multiples of 32. */
#pragma once

#include "epilogue.h"

typedef struct {
    int64_t rows, depth, columns, block;
    const float *a;
    int64_t a_stride;
    float *c;
    int64_t c_stride;
    const uint32_t *codes; /* These three lie as in block_gemm.h. */
    const float *scales, *zero_points;
    kiln_epilogue epilogue;
} kiln_nibble_gemm_arguments;

kiln_status kiln_nibble_gemm(const kiln_context *, const kiln_nibble_gemm_arguments *);
