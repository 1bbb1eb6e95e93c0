/* Winograd's convolution of channels-last images, with one group, stride 1 and up to two axes.
 *
 * The output is cut into patches. Each patch's inputs are transformed to a grid of points, each
 * point is a matrix product over the channels, and the products are transformed back.
 */
#ifndef KILN_WINOGRAD_H
#define KILN_WINOGRAD_H

#include "convolution.h"

/* The filters whose products are transformed back together. */
#define WINOGRAD_CHUNK 64

/* F(outputs, points - outputs + 1) along one axis. A longer window is cut into segments of that
 * many taps, which then count as further channels. */
typedef struct {
    int64_t points, outputs, segments;
} kiln_winograd_form;

typedef struct {
    /* The convolution. Its own weights are read only for an image whose result is not finite:
     * the transforms would spread NaN over a patch, so that image is done again directly. */
    kiln_convolution_arguments direct;
    const float *weights; /* [chunk][point][panel][segment][channel][PANEL] */
    kiln_winograd_form height, width;
} kiln_winograd_arguments;

kiln_status kiln_winograd(const kiln_context *, const kiln_winograd_arguments *);

#endif
