/* The three transforms of F(4, 3) at the points 0, 1, -1, 2, -2 and infinity, along one axis.
 * The usual fractions are left out, so the results come out 3 * 2^RESULT_SHIFT times too large. */
#pragma once

#include "integers.h"

enum { POINTS = 6, RESULTS = 4, TAPS = 3 };

#define RESULT_SHIFT(i) ((i) == 0 ? 3 : (i) == 1 ? 2 : 1)
#define INVERSE_OF_NINE 0x38E38E39 /* Modulo 2^32. */

/* Along both axes, bytes grow to at most 68 * 255. */
KILN_INLINE void transform_pixels(word_vector d[POINTS]) {
    const word_vector even = d[4] - d[2], odd = d[3] - d[1];
    const word_vector far_even = d[4] - (d[2] << 2), far_odd = d[3] - (d[1] << 2);
    d[0] = ((d[0] - d[2]) << 2) + even;
    d[5] = d[5] - d[3] - (odd << 2);
    d[1] = far_even + far_odd, d[2] = far_even - far_odd;
    d[3] = even + (odd + odd), d[4] = even - (odd + odd);
}

/* A filter's value at one point. Along both axes, bytes grow to at most 49 * 128. */
KILN_INLINE word_vector transformed_weight(int point, const word_vector g[TAPS]) {
    switch (point) {
    case 0: return g[0];
    case 1: return (g[0] + g[2]) + g[1];
    case 2: return (g[0] + g[2]) - g[1];
    case 3: return (g[0] + (g[2] << 2)) + (g[1] + g[1]);
    case 4: return (g[0] + (g[2] << 2)) - (g[1] + g[1]);
    default: return g[2];
    }
}

KILN_INLINE void transform_sums(const int_vector m[POINTS], int_vector y[RESULTS]) {
    const int_vector near_even = m[1] + m[2], near_odd = m[1] - m[2];
    const int_vector far_even = m[3] + m[4], far_odd = m[3] - m[4];
    y[0] = 6 * m[0] + far_even - (near_even << 2);
    y[1] = far_odd - (near_odd + near_odd);
    y[2] = far_even - near_even;
    y[3] = 6 * m[5] + (far_odd + far_odd) - near_odd;
}
