/* Convolution of each channel by itself, on channels-last images. */
#ifndef KILN_DEPTHWISE_H
#define KILN_DEPTHWISE_H

#include "window.h"

typedef struct {
    const float *input;
    kiln_window window;
    const float *weights; /* [vector of channels][tap][LANES] */
    int64_t channels;
    float *output;
    int64_t output_stride;  /* From pixel to pixel. */
    kiln_epilogue epilogue; /* Its rows are the output's pixels. */
} kiln_depthwise_arguments;

kiln_status kiln_depthwise(const kiln_context *, const kiln_depthwise_arguments *);

#endif
