/* The inner loops of strassen.c: a band's tiles times one block of weights. */
#pragma once

#include "strassen_bands.h"

/* A block of weights, or the difference of two. A band's first tile works that out as it goes,
 * and leaves it in `difference` for the others. */
typedef struct {
    const float *block, *subtrahend;
    float *difference;
} operand;

/* One band's way through the products of one chunk. */
typedef struct {
    const strassen_plan *plan;
    const float *a; /* The next product's left operand. */
    int64_t depth;
    int continues;
    const char *ahead; /* Advances by `pace` bytes, FETCHES times in each STEP. */
    int64_t pace;
    int64_t row, end, column; /* What is still to be prefetched of the result and the residual. */
} band_state;

/* Enough for the lowest bands. With half as many, 48 rows took 10% to 30% longer on Zen 4. */
#define FETCHES (PANEL <= 16 ? 2 : 6)

/* Adds the next product to its sums. */
void kiln_strassen_multiply(band_state *, operand, float *sums);
