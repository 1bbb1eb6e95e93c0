/* A convolution of channels-last images, with bfloat16 operands and fp32 sums. A product with a
 * constant matrix is the case of one tap, on one line whose pixels are its rows. */
#pragma once

#include "bf16_finish.h"
#include "window.h"

typedef struct {
    const void *input;
    int32_t input_is_narrow;
    kiln_window window;
    const bf16 *weights; /* [group][panel] of bf16_block.h, whose depth is [tap][channel]. */
    int64_t groups;
    int64_t channels, filters; /* Of one group. */
    bf16_result output;        /* Its rows are the pixels. */
    int64_t band_kilobytes;    /* Of the left operand, that share one reading of large weights. */
} kiln_bf16_gemm_arguments;

kiln_status kiln_bf16_gemm(const kiln_context *, const kiln_bf16_gemm_arguments *);

/* The same on this thread alone, for small weights and at least one pixel. The scratch is aligned,
 * and its size depends on the taps times the channels. */
void kiln_bf16_gemm_alone(const kiln_bf16_gemm_arguments *, void *scratch);
int64_t kiln_bf16_gemm_alone_bytes(int64_t depth);
