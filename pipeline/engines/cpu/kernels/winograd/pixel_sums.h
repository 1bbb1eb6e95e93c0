/* Direct convolution of scattered output pixels, with one group.
 *
 * Pixels are gathered into tiles. One whose window equals the last one's takes its sums, so a flat
 * region costs little more than a comparison for each pixel.
 */
#pragma once

#include "convolution.h"

typedef struct pixel_batch pixel_batch;

/* Starts an empty batch in a thread's part of the scratch, which needs so many bytes. */
pixel_batch *kiln_pixel_batch(const kiln_convolution_arguments *, const window_scratch *,
                              int32_t thread);
int64_t kiln_pixel_batch_bytes(const kiln_convolution_arguments *);

/* The pixel's results are stored, with the epilogue, by the next flush at the latest. */
void kiln_pixel_add(pixel_batch *, int64_t pixel, window_position);
void kiln_pixel_flush(pixel_batch *);
