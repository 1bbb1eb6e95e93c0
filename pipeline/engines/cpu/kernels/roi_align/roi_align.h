/* Pools bilinear samples from a grid of bins laid over each region of an image. */
#pragma once

#include "kiln.h"

typedef struct {
    int64_t height, width, channels;
    int64_t regions, rows, columns;
    int64_t samples; /* Along each side of a bin. 0 asks for about one to a pixel. */
    int64_t takes_maximum;
    const float *images;          /* [images][height][width][channels] */
    const int64_t *image_numbers; /* [regions], all valid. */
    const float *starts, *sizes;  /* [regions][2]: x and then y, in pixels, and below 2^31. */
    float *pooled;                /* [regions][rows][columns][channels] */
} kiln_roi_align_arguments;

kiln_status kiln_roi_align(const kiln_context *, const kiln_roi_align_arguments *);
