/* The left operand of integer_gemm.h, quantized and laid out as its tiles read it. */
#pragma once

#include "integer_gemm.h"

typedef int32_t step __attribute__((aligned(1))); /* Four bytes or two words, unsigned. */

/* A row's codes stand for `code * scale + low`. */
typedef struct {
    float scale, low;
} row_range;

typedef struct {
    const step *codes;
    int64_t stride; /* In steps, from one row to the next. */
    float scale, zero_point;
    const row_range *rows; /* Null, or one for each. The scale is then 1 and the zero point 0. */
} integer_input;

/* Gives each row `steps` steps, in scratch memory unless A already lies so. What follows a row's
 * elements may hold anything, since its weights are zero. */
kiln_status kiln_prepare_integer_input(const kiln_context *, const kiln_integer_gemm_arguments *,
                                       int in_words, int64_t steps, integer_input *);
