/* What the convolution kernels share of lifting.h. */
#pragma once

#include "convolution.h"
#include "lifting.h"

/* Whether the weights, the bias or a sample of the input has tiny elements. `input` may be null. */
int kiln_convolution_has_tiny(const kiln_convolution_arguments *);

/* Runs a kernel, on lifted operands if they need it. `filter_slots` counts the filters that the
 * weights have room for, in all groups. */
kiln_status kiln_convolve(const kiln_context *, kiln_kernel *, const kiln_convolution_arguments *,
                          int64_t filter_slots);

KILN_INLINE int64_t panel_slots(const kiln_convolution_arguments *a) {
    return a->groups * kiln_round_up(a->filters, PANEL);
}
