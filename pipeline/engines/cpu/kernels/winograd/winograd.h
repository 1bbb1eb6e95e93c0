/* Winograd's convolution of channels-last images, with one group and up to two axes.
 *
 * The output is cut into patches. Each patch's inputs are transformed to a grid of points, each
 * point is a matrix product over the channels, and the products are transformed back.
 *
 * It reads the direct kernel's weights and transforms them as it goes. That is no slower than
 * fetching four times as many from memory, and it leaves plain sums at hand for the results that
 * winograd_guard.h doubts.
 */
#pragma once

#include "convolution.h"

typedef kiln_convolution_arguments kiln_winograd_arguments;

KILN_INLINE int form_taps(const kiln_winograd_form *form) {
    return form->points - form->outputs + 1;
}

KILN_INLINE int takes_three_taps(const kiln_axis *axis, const kiln_winograd_form *form) {
    return axis->taps == 3 && axis->stride == 1 && form->points == 6 && form_taps(form) == 3;
}

/* Whether it is F(4x4, 3x3), in one segment. */
KILN_INLINE int is_usual_form(const kiln_winograd_arguments *a) {
    return takes_three_taps(&a->window.height, &a->height_form) &&
           takes_three_taps(&a->window.width, &a->width_form);
}

kiln_status kiln_winograd(const kiln_context *, const kiln_winograd_arguments *);
