/* A convolution of one group as a split product. A row is the window of an output pixel, gathered
 * as it is split, and the direct kernel's weights are already the panels. */
#pragma once

#include "convolution.h"
#include "lifting.h"
#include "split_product.h"

/* Returns null for a tap that falls on padding. */
KILN_INLINE const float *locate_tap(const kiln_convolution_arguments *a, const window_position *at,
                                    uint32_t tap) {
    const kiln_window *w = &a->window;
    uint32_t across = w->width.taps, down = w->height.taps, line = tap / across;
    int64_t x = axis_input(&w->width, at->x, tap % across);
    int64_t y = axis_input(&w->height, at->y, line % down);
    int64_t z = axis_input(&w->depth, at->z, line / down);
    if (!axis_holds(&w->width, x) || !axis_holds(&w->height, y) || !axis_holds(&w->depth, z))
        return 0;
    return a->input + at->image * w->image_pitch + z * w->depth.pitch + window_line(w, y) +
           x * w->width.pitch;
}

static inline const float *read_window(const void *convolution, int64_t pixel, int64_t first,
                                       int64_t depth, float *buffer) {
    const kiln_convolution_arguments *a = convolution;
    window_position at = kiln_window_position(&a->window, pixel);
    int64_t tap = first / a->channels, channel = first % a->channels;
    for (int64_t done = 0, count; done < depth; done += count, tap++, channel = 0) {
        const float *from = locate_tap(a, &at, tap);
        count = kiln_min(a->channels - channel, depth - done);
        if (from && count == depth) return from + channel;
        _Pragma("nounroll") for (int64_t i = 0; i < count; i += LANES) {
            vector terms = from ? vector_load_first(from + channel + i, count - i) : 0;
            vector_store_first(buffer + done + i, terms, count - i);
        }
    }
    return buffer;
}

static inline const float *read_filters(const void *convolution, int64_t panel, int64_t first,
                                        int64_t depth, float *buffer) {
    const kiln_convolution_arguments *a = convolution;
    return a->weights + (panel * window_taps(&a->window) * a->channels + first) * PANEL;
}

KILN_INLINE kiln_split_product split_convolution(const kiln_convolution_arguments *a) {
    int32_t parts = a->groups > 1 || known_lift(a->tiny_weights) ? 0 : a->split_parts;
    return (kiln_split_product){window_pixels(&a->window), window_taps(&a->window) * a->channels,
                                a->filters, parts, a, read_window,
                                read_filters, 0, a->output, a->output_stride, a->epilogue};
}
