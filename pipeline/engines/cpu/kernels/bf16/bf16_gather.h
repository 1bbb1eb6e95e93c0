/* Lays out the left operand of a bfloat16 product, and rounds it on the way if it is floats. */
#pragma once

#include "bf16_block.h"
#include "window.h"

/* Copies `rows` rows of `count` elements. Each may be followed by up to a vector of zeros. */
void kiln_bf16_copy_rows(bf16 *to, int64_t to_stride, const void *from, int narrow,
                         int64_t from_stride, int64_t rows, int64_t count);

/* Likewise. */
KILN_INLINE void bf16_clear_rows(bf16 *to, int64_t stride, int64_t rows, int64_t count) {
    _Pragma("nounroll") for (int64_t k = 0; k < count; k += BF16_LANES)
        _Pragma("nounroll") for (int64_t r = 0; r < rows; r++)
            *(bf16_vector *)(to + r * stride + k) = 0;
}

/* Pads rows of `depth` elements with zeros, as `kiln_bf16_multiply` wants them. */
KILN_INLINE void bf16_pad_rows(bf16 *to, int64_t stride, int64_t rows, int64_t depth) {
    bf16_clear_rows(to + depth, stride, rows, -depth & (BF16_STEP - 1));
}

/* Makes the rows of a matrix a left operand, whose stride is `bf16_row_stride(depth)`. */
KILN_INLINE void bf16_take_rows(bf16 *to, const void *from, int narrow, int64_t from_stride,
                                int64_t rows, int64_t depth) {
    kiln_bf16_copy_rows(to, bf16_row_stride(depth), from, narrow, from_stride, rows, depth);
    bf16_pad_rows(to, bf16_row_stride(depth), rows, depth);
}

typedef struct {
    const void *data; /* At the first channel that is wanted. */
    int narrow;
    int64_t channels;
    const kiln_window *window;
} bf16_image;

/* Makes a padded row of `[tap][channel]` for each of `rows` output pixels, from `pixel` on. */
void kiln_bf16_gather(bf16 *to, int64_t stride, const bf16_image *, int64_t pixel, int64_t rows);
