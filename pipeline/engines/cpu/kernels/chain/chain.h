/* Convolutions in a row, each reading the one before, whose results never leave the cache. */
#pragma once

#include "convolution.h"

#define KILN_MOST_LAYERS 6

/* A convolution along two axes. Only the first layer is given an input and its pitches, and only
 * the last an output. */
typedef struct {
    kiln_convolution_arguments a;
    int32_t is_depthwise;
    /* If not 0, the residual is the result of the layer so many before. Those after that one, up
     * to this one, must then be pointwise. */
    int32_t residual_distance;

    /* Only kiln_bf16_chain reads these. */
    const float *scales;
    const void *gate;
    int32_t input_is_narrow, output_is_narrow;
} kiln_layer;

typedef struct {
    int64_t count;
    kiln_layer layers[KILN_MOST_LAYERS];
} kiln_chain_arguments;

kiln_status kiln_chain(const kiln_context *, const kiln_chain_arguments *);

/* How the layers that are not depthwise make a line of their results, on one thread. */
typedef struct {
    int64_t (*scratch_bytes)(const kiln_layer *);
    void (*make_line)(const kiln_layer *, const kiln_convolution_arguments *line, window_scratch);
} kiln_line_method;

kiln_status kiln_chain_by_lines(const kiln_context *, const kiln_chain_arguments *,
                                kiln_line_method);
