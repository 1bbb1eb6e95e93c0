/* Takes a block of sums, which is still in the first-level cache, to its place in the result. */
#pragma once

#include "bf16.h"
#include "epilogue.h"

typedef struct {
    void *data;
    int64_t stride;
    const float *scales; /* Null, or a factor for each column's sums. */
    kiln_epilogue epilogue;
    int32_t is_narrow, residual_is_narrow;
} bf16_result;

#define BF16_MOST_SUMS 4096 /* In a block. */

typedef struct {
    const float *data;
    int64_t stride;
    int64_t row, rows, column, columns; /* Their place in the result. */
    int64_t lead; /* In rows: where to prefetch the result and the residual, or 0. */
} bf16_sums;

void kiln_bf16_finish(const bf16_result *, const bf16_sums *);
