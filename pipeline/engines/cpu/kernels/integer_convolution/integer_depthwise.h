/* Depthwise convolution of channels-last images of unsigned bytes, exact in 32 bits.
 *
 * Lines of the input are spread out so that a lane holds one channel of neighbouring pixels, the
 * first in its highest bits: four as bytes, or two as words. One product then takes several taps.
 */
#pragma once

#include "places.h"

typedef struct {
    const uint8_t *input;
    kiln_window window; /* Of at most two axes. */
    int64_t channels;   /* At least LANES. */
    int32_t in_words;
    /* Step s multiplies the lanes that start `step_places[2 * s]` lines below the window's corner
     * and `step_places[2 * s + 1]` pixels to its right. */
    int64_t steps;
    const int32_t *step_places;
    const int32_t *weights; /* [step][channel] */
    const int32_t *column_sums;
    kiln_requantization ending;
    kiln_pitches output_pitches, term_pitches;
    int64_t strip_pixels; /* An item is at most so wide. At most BAND_ROWS. */
} kiln_integer_depthwise_arguments;

kiln_status kiln_integer_depthwise(const kiln_context *, const kiln_integer_depthwise_arguments *);
