/* The inner loops of strassen.c: a band's tiles times one block of weights. */
#pragma once

#include "strassen_bands.h"

/* A block of weights, or the difference of two. A band's first tile works that out as it goes,
 * and leaves it in `difference` for the others. */
typedef struct {
    const float *block, *subtrahend;
    float *difference;
} operand;

/* Rows of A, of which each tile prefetches so many cache lines. */
typedef struct {
    const float *row;
    int64_t rows, stride, floats, at, lines;
} row_stream;

/* One band's way through the products of one chunk. */
typedef struct {
    const strassen_plan *plan;
    const float *a; /* The next product's left operand. */
    int64_t depth;
    int continues;
    const char *ahead; /* Each round of a tile takes so many turns at prefetching from here. */
    int64_t turns, pace; /* A turn asks for two lines, and each moves it on by `pace` bytes. */
    int64_t row, end, column; /* What is still to be prefetched of the result and the residual. */
    row_stream next_band;
} band_state;

/* Adds the next product to its sums. */
void kiln_strassen_multiply(band_state *, operand, float *sums);
