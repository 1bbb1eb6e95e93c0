/* A window that slides over channels-last images, and where each of its taps falls.
 *
 * Kernels work on tiles of consecutive output pixels. A table of pointers, one for each tap of
 * each pixel, hides strides, dilation, padding and the number of axes from their inner loops.
 */
#pragma once

#include "tile.h"

typedef struct {
    int64_t inputs, outputs;
    int64_t pitch; /* Floats from one input position to the next. */
    int64_t taps, stride, dilation, pad;
} kiln_axis;

/* An axis that the images lack has one input, one output and one tap. Output pixels are numbered
 * in row-major order, through all the images. */
typedef struct {
    int64_t images, image_pitch;
    kiln_axis depth, height, width;
    int64_t ring; /* If not 0, the input holds only so many lines, which take turns. */
} kiln_window;

typedef struct {
    int64_t image, z, y, x;
} window_position;

KILN_INLINE int64_t window_taps(const kiln_window *window) {
    return window->depth.taps * window->height.taps * window->width.taps;
}

KILN_INLINE int64_t window_pixels(const kiln_window *window) {
    return window->images * window->depth.outputs * window->height.outputs * window->width.outputs;
}

KILN_INLINE int64_t axis_input(const kiln_axis *axis, int64_t output, int64_t tap) {
    return output * axis->stride + tap * axis->dilation - axis->pad;
}

KILN_INLINE int axis_holds(const kiln_axis *axis, int64_t position) {
    return (uint64_t)position < (uint64_t)axis->inputs;
}

/* Where line `y` of the input starts. */
KILN_INLINE int64_t window_line(const kiln_window *window, int64_t y) {
    return (window->ring ? (uint32_t)y % (uint32_t)window->ring : y) * window->height.pitch;
}

window_position kiln_window_position(const kiln_window *, int64_t pixel);

/* Moves on by pixels that all lie in the present line. */
KILN_INLINE void window_advance(const kiln_window *window, window_position *at, int64_t pixels) {
    if ((at->x += pixels) < window->width.outputs) return;
    at->x = 0;
    if (++at->y < window->height.outputs) return;
    at->y = 0;
    if (++at->z < window->depth.outputs) return;
    at->z = 0;
    at->image++;
}

/* Fills `table[tap][TILE_ROWS]` for the `rows` pixels from `at` on, and moves `at` past them.
 * Taps that fall outside the image point at `padding`. */
void kiln_window_locate(const kiln_window *, const float *input, const float *padding,
                        window_position *at, int rows, const float **table);

/* The same for one pixel: it fills `table[tap][0]` alone. */
void kiln_window_locate_one(const kiln_window *, const float *input, const float *padding,
                            const window_position *at, const float **table);

/* Scratch memory: one pixel of zeros, a part for each thread, and one that they share. */
typedef struct {
    const float *padding;
    char *parts;
    int64_t part_bytes;
    void *shared;
} window_scratch;

/* `padding` is null when memory has run out. */
window_scratch kiln_window_scratch(const kiln_context *, int64_t channels, int64_t part_bytes,
                                   int64_t shared_bytes);

KILN_INLINE void *scratch_part(const window_scratch *scratch, int32_t thread) {
    return scratch->parts + thread * scratch->part_bytes;
}

/* Where part `part` starts when `total` things are dealt into `parts`, in whole units. */
KILN_INLINE int64_t share_start(int64_t total, int64_t unit, int64_t parts, int64_t part) {
    return kiln_min(total, kiln_divide_up(total, unit) * part / parts * unit);
}
