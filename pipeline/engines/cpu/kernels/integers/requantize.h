/* What becomes of the integer sums of a convolution. Each step is optional:
 *
 *     x = sum * input_scale * scales + bias
 *     x = the value that x has after the `early` rounding, + early_bias
 *     x = the epilogue of x, with `term` as its residual
 *     result = table[x after the `last` rounding]
 *
 * With an early rounding, the result is bytes, the term too, and the epilogue has only a bias.
 * The result may overwrite a term of its own type.
 */
#pragma once

#include "integer_band.h"

/* round(x / scale), between `least` and `most`, plus the zero point. None has no scales. */
typedef struct {
    const float *scales;
    int32_t least, most, zero_point;
} kiln_rounding;

/* The input has one scale and one zero point. The other numbers go by column. */
typedef struct {
    const uint8_t *input_zero_point;
    const int32_t *offsets; /* What each column's sums start from. */
    const float *input_scale;
    const float *scales; /* Without them, the result is the sums. */
    kiln_rounding early, last;
    const float *early_bias;
    kiln_epilogue epilogue; /* It has no residual of its own. */
    const void *term;       /* Floats, or if it has scales, unsigned bytes. */
    const float *term_scales;
    float term_zero_point;
    const uint8_t *table; /* Indexed by a code's bits. */
    void *output;
} kiln_requantization;

/* Tables of places are filled and read in whole vectors, so they need this much more room. */
#define SPARE_PLACES 8

/* Where the rows of some sums belong, in elements from the start of the output and of the term. */
typedef struct {
    int64_t rows;
    int64_t output[BAND_ROWS + SPARE_PLACES], term[BAND_ROWS + SPARE_PLACES];
} row_places;

/* Fills `starts[vectors * LANES]`, given the sums of the weights of the columns from `column`. */
void kiln_requantize_starts(const kiln_requantization *, const int32_t *column_sums, int64_t column,
                            int64_t columns, int32_t *starts);

/* Stores at most a panel's sums, as kiln_band_multiply leaves them, and may overwrite them. */
void kiln_requantize(const kiln_requantization *, band_sums *, row_places *, int64_t column,
                     int64_t columns);
