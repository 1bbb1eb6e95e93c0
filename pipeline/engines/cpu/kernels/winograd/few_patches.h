/* F(4x4, 3x3) on an image of four patches, as in the last stage of most classifiers.
 *
 * Each transformed weight is then used only four times, and storing it would take longer than
 * that. So the weights are transformed in registers, for one row of points at a time. That
 * saved a quarter of the time on Zen 5. The arithmetic is that of winograd.c, and so are the bits.
 */
#pragma once

#include "winograd_transforms.h"

#define FEW_PATCHES 4

/* One strip of one panel, times one block of patches. */
typedef struct {
    const float *values, *weights;
    float *products;
    int64_t patches, depth, filters;
    int continues;
} strip_product;

/* It needs 32 registers, and operands that are broadcast from memory. */
KILN_INLINE int has_few_patches(const winograd_layout *layout, const strip_product *s) {
    return MASK_REGISTERS && s->patches == FEW_PATCHES && layout->value_patch_stride == STRIP &&
           is_usual_form(layout->a);
}

/* The product's weights are the plain ones, and `ahead` those of the next strip. */
void kiln_multiply_few_patches(const winograd_layout *, const strip_product *, const float *ahead);
