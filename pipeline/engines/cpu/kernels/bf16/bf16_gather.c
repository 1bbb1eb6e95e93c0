#include "bf16_gather.h"

KILN_INLINE void copy_vector(int narrow, bf16 *to, const void *from, int64_t at, int64_t count) {
    *(bf16_vector *)(to + at) = load_rounded(element_at(from, narrow, at), narrow, count);
}

KILN_INLINE void copy_rows(int narrow, bf16 *to, int64_t to_stride, const void *from,
                           int64_t from_stride, int64_t rows, int64_t count) {
    const int64_t whole = count & -BF16_LANES, rest = count - whole;
    _Pragma("nounroll") for (; rows > 0; rows--) {
        _Pragma("nounroll") for (int64_t k = 0; k < whole; k += BF16_LANES)
            copy_vector(narrow, to, from, k, BF16_LANES);
        if (rest) copy_vector(narrow, to, from, whole, rest);
        to += to_stride, from = element_at(from, narrow, from_stride);
    }
}

void kiln_bf16_copy_rows(bf16 *to, int64_t to_stride, const void *from, int narrow,
                         int64_t from_stride, int64_t rows, int64_t count) {
    if (narrow) copy_rows(1, to, to_stride, from, from_stride, rows, count);
    else copy_rows(0, to, to_stride, from, from_stride, rows, count);
}

/* Neighbouring pixels of a line, for all of which the same taps of a row of the window, from
 * `first_tap` up to `end_tap`, fall inside the image. */
typedef struct {
    int64_t pixels, first_tap, end_tap;
} pixel_run;

static pixel_run find_run(const kiln_axis *width, int64_t x, int64_t most) {
    pixel_run run = {1, 0, width->taps};
    while (run.first_tap < run.end_tap && axis_input(width, x, run.first_tap) < 0) run.first_tap++;
    while (run.first_tap < run.end_tap && axis_input(width, x, run.end_tap - 1) >= width->inputs)
        run.end_tap--;
    if (run.end_tap - run.first_tap == width->taps) {
        int64_t room = width->inputs - 1 - axis_input(width, x, width->taps - 1);
        run.pixels = kiln_min(kiln_min(most, width->outputs - x), room / width->stride + 1);
    }
    return run;
}

/* One row of the window. `line` is where that line of the image starts. */
KILN_INLINE void gather_taps(bf16 *to, int64_t stride, const bf16_image *image, int64_t line,
                             int64_t x, pixel_run run) {
    const kiln_axis *width = &image->window->width;
    const int64_t channels = image->channels, inside = run.end_tap - run.first_tap;
    const int64_t together = width->dilation * width->pitch == channels ? inside : 1;
    bf16_clear_rows(to, stride, run.pixels, run.first_tap * channels);
    for (int64_t tap = run.first_tap; tap < run.end_tap; tap += together) {
        int64_t start = line + axis_input(width, x, tap) * width->pitch;
        kiln_bf16_copy_rows(to + tap * channels, stride,
                            element_at(image->data, image->narrow, start), image->narrow,
                            width->stride * width->pitch, run.pixels, together * channels);
    }
    bf16_clear_rows(to + run.end_tap * channels, stride, run.pixels,
                    (width->taps - run.end_tap) * channels);
}

/* Each row is written from its start to its end, since a copy may overrun. */
void kiln_bf16_gather(bf16 *to, int64_t stride, const bf16_image *image, int64_t pixel,
                      int64_t rows) {
    const kiln_window *window = image->window;
    const kiln_axis *depth = &window->depth, *height = &window->height;
    const int64_t across = window->width.taps * image->channels;
    window_position at = kiln_window_position(window, pixel);
    for (int64_t row = 0; row < rows;) {
        pixel_run run = find_run(&window->width, at.x, rows - row);
        bf16 *part = to + row * stride;
        for (int64_t i = 0; i < depth->taps; i++) {
            for (int64_t j = 0; j < height->taps; j++, part += across) {
                int64_t z = axis_input(depth, at.z, i), y = axis_input(height, at.y, j);
                int64_t plane = at.image * window->image_pitch + z * depth->pitch;
                if (axis_holds(depth, z) && axis_holds(height, y))
                    gather_taps(part, stride, image, plane + window_line(window, y), at.x, run);
                else
                    bf16_clear_rows(part, stride, run.pixels, across);
            }
        }
        window_advance(window, &at, run.pixels);
        row += run.pixels;
    }
    bf16_pad_rows(to, stride, rows, window_taps(window) * image->channels);
}
