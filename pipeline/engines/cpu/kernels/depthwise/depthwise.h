/* Convolution of each channel by itself, on channels-last images. */
#pragma once

#include "convolution.h"

/* Each group is one channel and one filter. The weights are [vector of groups][tap][LANES]. */
typedef kiln_convolution_arguments kiln_depthwise_arguments;

kiln_status kiln_depthwise(const kiln_context *, const kiln_depthwise_arguments *);
void kiln_depthwise_alone(const kiln_depthwise_arguments *, window_scratch);
