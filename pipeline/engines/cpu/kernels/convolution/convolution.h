/* Direct convolution of channels-last images: any window, any number of groups. */
#pragma once

#include "caches.h"
#include "window.h"

/* Winograd's F(outputs, points - outputs + 1) along one axis. A window that is longer, or strided,
 * is cut into segments, which count as further channels. A segment's taps lie a stride apart. */
typedef struct {
    int64_t points, outputs, segments;
} kiln_winograd_form;

typedef struct {
    const float *input;
    kiln_window window;
    const float *weights;        /* [group][panel][tap][channel][PANEL] */
    const int32_t *tiny_weights; /* From lifting.py, or null. */
    int64_t groups;
    int64_t channels, filters; /* Of one group. */
    float *output;
    int64_t output_stride;  /* From pixel to pixel. */
    kiln_epilogue epilogue; /* Its rows are the output's pixels. */

    /* Only kiln_winograd reads these. */
    kiln_winograd_form height_form, width_form;
    /* Each channel's typical weight, in whole vectors. A negative one asks for plain sums. */
    const float *channel_sizes;
    float least_support; /* Of a window whose result stands, over the largest pixel near it. */
    float winograd_cost; /* Its estimated time, over that of the direct kernel. */

    int32_t split_parts;    /* If not 0, either may use the tile unit instead: see split.h. */
    kiln_blocking blocking; /* Its rows are pixels, or Winograd's patches. */
} kiln_convolution_arguments;

kiln_status kiln_convolution(const kiln_context *, const kiln_convolution_arguments *);

#define MOST_TABLE_PIXELS (108 / TILE_ROWS * TILE_ROWS) /* A table holds whole tiles. */

/* What this kernel or the depthwise one needs on each thread: a table, and a spare pixel. */
KILN_INLINE int64_t thread_bytes(const kiln_convolution_arguments *a) {
    int64_t entries = MOST_TABLE_PIXELS * window_taps(&a->window);
    return entries * sizeof(float *) + a->groups * sizeof(float);
}

/* The same on this thread alone, for at least one pixel, with the scratch's first part. */
void kiln_convolution_alone(const kiln_convolution_arguments *, window_scratch);
