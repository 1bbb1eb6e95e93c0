/* The left operand of integer_gemm.h, quantized and laid out as its tiles read it. */
#pragma once

#include "integer_gemm.h"

typedef int32_t step __attribute__((aligned(1))); /* Four unsigned bytes. */

typedef struct {
    const step *codes;
    int64_t stride; /* In steps, from one row to the next. */
    float scale, zero_point;
    const float *row_scales; /* Null, or one for each row. `scale` is then 1. */
    char *spare;             /* Scratch memory for the caller. */
} integer_input;

/* Gives each row whole steps, in scratch memory unless A already lies so. What follows a row's
 * elements may hold anything, since its weights are zero. */
kiln_status kiln_prepare_integer_input(const kiln_context *, const kiln_integer_gemm_arguments *,
                                       int64_t spare_bytes, integer_input *);
