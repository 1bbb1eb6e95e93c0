/* What happens to a sum of products before it is stored:
 *
 *     activation(sum + bias + residual) * scale + shift + late_residual
 *
 * A zeroed structure does nothing. epilogue.py is its Python side.
 */
#pragma once

#include "vector.h"

/* The toolchain defines the list from `Activation` in ops/epilogues.py: KILN_RELU and so on. */
typedef enum { KILN_ACTIVATIONS } kiln_activation;

typedef struct {
    const float *bias;       /* One for each column. */
    const float *residual;   /* Shaped like the result, which must not overlap it. */
    int64_t residual_stride; /* From row to row; 0 repeats one row. */
    int32_t residual_is_late;
    kiln_activation activation;
    float alpha, beta;
    float scale, shift; /* Both apply unless scale is 0. */
} kiln_epilogue;

/* Whether all that follows the bias and the early residual is at most a clamp. Kernels do that
 * much in registers, and leave the rest to `kiln_epilogue_finish`. */
KILN_INLINE int epilogue_is_light(const kiln_epilogue *epilogue) {
    return epilogue->activation <= KILN_CLIP && epilogue->scale == 0 &&
           !epilogue->residual_is_late;
}

typedef struct {
    float low, high;
} kiln_bounds;

/* A light epilogue's activation, as a clamp. */
KILN_INLINE kiln_bounds epilogue_bounds(const kiln_epilogue *light) {
    if (light->activation == KILN_CLIP) return (kiln_bounds){light->alpha, light->beta};
    return (kiln_bounds){light->activation == KILN_RELU ? 0 : -KILN_INFINITY, KILN_INFINITY};
}

/* All of a light epilogue, or what comes before the activation of a heavy one. The rest is then
 * for `kiln_epilogue_finish`, which is faster on a whole block than tile by tile. */
KILN_INLINE kiln_epilogue epilogue_for_tiles(const kiln_epilogue *whole) {
    if (epilogue_is_light(whole)) return *whole;
    const float *residual = whole->residual_is_late ? 0 : whole->residual;
    return (kiln_epilogue){whole->bias, residual, whole->residual_stride};
}

/* Applies the activation, the scale and the shift, in place, to a multiple of WIDE_LANES floats. */
void kiln_activate(const kiln_epilogue *, float *run, int64_t count);

/* Applies the activation and all that follows it, in place, to a block of the result. `block`
 * points at the element (`row`, `column`), which is where the residual is read. */
void kiln_epilogue_finish(const kiln_epilogue *, float *block, int64_t stride, int64_t row,
                          int64_t column, int64_t rows, int64_t columns);

/* The same, but first adds the bias and the early residual: the whole epilogue. */
void kiln_epilogue_apply(const kiln_epilogue *, float *block, int64_t stride, int64_t row,
                         int64_t column, int64_t rows, int64_t columns);
