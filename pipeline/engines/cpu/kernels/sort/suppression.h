/* Non-maximum suppression: for each image and class, the best boxes that overlap no better one. */
#pragma once

#include "kiln.h"

typedef struct {
    float low[2], high[2];
} kiln_box;

typedef struct {
    int64_t image, class, box;
} kiln_selection;

typedef struct {
    int64_t images, classes, boxes;
    int64_t most;                 /* For each image and class. */
    const kiln_box *corners;      /* [images][boxes] */
    const float *scores;          /* [images][classes][boxes] */
    const float *score_threshold; /* May be null. */
    const float *overlap_threshold;
    kiln_selection *selected; /* With room for `most` from every image and class. */
    int64_t *count;
} kiln_suppression_arguments;

kiln_status kiln_suppression(const kiln_context *, const kiln_suppression_arguments *);
