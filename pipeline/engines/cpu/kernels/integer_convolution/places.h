/* Where a window's pixels lie in an image, as tables that a whole band of them shares. */
#pragma once

#include "requantize.h"
#include "window.h"

/* Elements from one output pixel to the next, along each axis. */
typedef struct {
    int64_t image, depth, height, width;
} kiln_pitches;

/* The same for the first tap of a window that has no padding. */
KILN_INLINE kiln_pitches input_pitches(const kiln_window *w) {
    return (kiln_pitches){w->image_pitch, w->depth.stride * w->depth.pitch,
                          w->height.stride * w->height.pitch, w->width.stride * w->width.pitch};
}

/* Lists `count` pixels of one line, and up to SPARE_PLACES - 1 more. */
KILN_INLINE void list_line(kiln_pitches pitches, window_position at, int64_t count, int64_t *to) {
    typedef int64_t places __attribute__((ext_vector_type(SPARE_PLACES), aligned(8)));
    places next = (places){0, 1, 2, 3, 4, 5, 6, 7} * pitches.width + at.x * pitches.width;
    next += at.image * pitches.image + at.z * pitches.depth + at.y * pitches.height;
    KILN_SCALAR for (int64_t n = 0; n < count; n += SPARE_PLACES) {
        *(places *)(to + n) = next;
        next += SPARE_PLACES * pitches.width;
    }
}

/* The same through any number of lines and images. */
KILN_INLINE void list_pixels(const kiln_window *w, kiln_pitches pitches, window_position at,
                             int64_t count, int64_t *to) {
    for (int64_t done = 0, run; done < count; done += run) {
        run = kiln_min(count - done, w->width.outputs - at.x);
        list_line(pitches, at, run, to + done);
        window_advance(w, &at, run);
    }
}

/* Lists each tap's distance from the first. */
KILN_INLINE void list_taps(const kiln_window *w, int64_t *to) {
    for (int64_t z = 0; z < w->depth.taps; z++) {
        for (int64_t y = 0; y < w->height.taps; y++) {
            const int64_t line =
                z * w->depth.dilation * w->depth.pitch + y * w->height.dilation * w->height.pitch;
            KILN_SCALAR for (int64_t x = 0; x < w->width.taps; x++)
                *to++ = line + x * w->width.dilation * w->width.pitch;
        }
    }
}
