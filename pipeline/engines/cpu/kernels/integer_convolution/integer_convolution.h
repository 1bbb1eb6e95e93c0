/* Convolution of channels-last images of unsigned bytes, exact in 32 bits. Each output pixel is a
 * row of a band, which reads its window where it lies: a tap is a run. */
#pragma once

#include "places.h"

typedef struct {
    /* Holds its own padding, and can be read in whole steps at any tap. */
    const uint8_t *input;
    kiln_window window;
    int64_t groups;
    int64_t channels, filters; /* Of one group. */
    kiln_integer_matrix b;     /* [tap][channel, in whole steps] by [group][filter, in panels] */
    kiln_requantization ending;
    kiln_pitches output_pitches, term_pitches;
    int64_t band_rows;    /* At most BAND_ROWS. */
    int64_t band_patches; /* Only for integer_winograd.h. */
} kiln_integer_convolution_arguments;

kiln_status kiln_integer_convolution(const kiln_context *,
                                     const kiln_integer_convolution_arguments *);
