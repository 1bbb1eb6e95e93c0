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

kiln_status kiln_winograd(const kiln_context *, const kiln_winograd_arguments *);
