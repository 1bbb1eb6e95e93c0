/* The three transforms of winograd.c, and the layout of what they read and write. */
#pragma once

#include "winograd.h"

/* Channels and filters are transformed in strips of at most this many. */
#define STRIP 64

/*     values    [strip][point][patch][segment][channel]
 *     weights   [point][segment][channel][PANEL], for one strip of one panel
 *     products  [patch][point][STRIP]
 * All strides are in floats. */
typedef struct {
    const kiln_winograd_arguments *a;
    int64_t down, across; /* Patches in an image. */
    int64_t strip;        /* Channels in each strip but the last. */
    int64_t value_strip_stride, value_point_stride, value_patch_stride;
    int64_t weight_point_stride;
    int64_t product_patch_stride;
    const float *zeros; /* A strip of one panel. */
} winograd_layout;

void kiln_winograd_inputs(const winograd_layout *, int64_t patch, float *values);

/* `panel` points at the strip's first channel in the first tap. */
void kiln_winograd_weights(const winograd_layout *, const float *panel, int64_t channels,
                           float *weights);

/* Stores up to STRIP filters of a patch, with the epilogue. */
void kiln_winograd_outputs(const winograd_layout *, int64_t patch, const float *products,
                           int64_t filter, int64_t filters);
