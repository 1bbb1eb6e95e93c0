/* What happens to a sum of products before it is stored:
 *
 *     activation(sum + bias + residual) * scale + shift + late_residual
 *
 * A zeroed structure does nothing. pipeline/codegen/packing/epilogue.py is its Python side.
 */
#ifndef KILN_EPILOGUE_H
#define KILN_EPILOGUE_H

#include "vector.h"

typedef enum {
    KILN_IDENTITY,
    KILN_RELU,
    KILN_CLIP,         /* Between alpha and beta. */
    KILN_LEAKY_RELU,   /* The slope is alpha. */
    KILN_HARD_SIGMOID, /* alpha * x + beta, between 0 and 1. */
    KILN_HARD_SWISH,   /* x times its hard sigmoid. */
    KILN_SIGMOID,
    KILN_SILU, /* x * sigmoid(alpha * x). */
    KILN_TANH,
    KILN_GELU,
    KILN_GELU_TANH,
    KILN_PRECISE_GELU, /* Slower, for results that will be rounded to integers. */
} kiln_activation;

typedef struct {
    const float *bias;       /* One for each column. */
    const float *residual;   /* Shaped like the result, which must not overlap it. */
    int64_t residual_stride; /* From row to row; 0 repeats one row. */
    int32_t residual_is_late;
    kiln_activation activation;
    float alpha, beta;
    float scale, shift; /* Both apply unless scale is 0. */
} kiln_epilogue;

/* The normal distribution's tail is 1 / p^16, where p is a minimax fit. Absolute error 6e-7. */
KILN_INLINE vector vector_gelu(vector x) {
    vector t = vector_abs(vector_min(vector_splat(16), x));
    vector p = ((6.56063139e-6f * t + 4.36789051e-5f) * t + 6.08767841e-5f) * t + 0.00339527521f;
    p = ((p * t + 0.022092849f) * t + 0.0520718321f) * t + 1.04427385f;
    KILN_UNROLL for (int i = 0; i < 4; i++) p *= p;
    return vector_max(vector_splat(0), x) - t / p;
}

KILN_INLINE vector vector_activate(vector x, kiln_activation activation, float alpha, float beta) {
    switch (activation) {
    case KILN_IDENTITY: return x;
    case KILN_RELU: return vector_max(vector_splat(0), x);
    case KILN_CLIP: return vector_clamp(x, alpha, beta);
    case KILN_LEAKY_RELU: return vector_select(x < 0, x * alpha, x);
    case KILN_HARD_SIGMOID: return vector_clamp(x * alpha + beta, 0, 1);
    case KILN_HARD_SWISH: return x * vector_clamp(x * alpha + beta, 0, 1);
    case KILN_SIGMOID: return vector_sigmoid(x);
    case KILN_SILU: return x / (1.0f + vector_exp(x * -alpha));
    case KILN_TANH: return vector_tanh(x);
    case KILN_GELU: return vector_gelu(x);
    case KILN_PRECISE_GELU: return x * 0.5f * (vector_erf(x * 0.707106781f) + 1.0f);
    case KILN_GELU_TANH:
        return x * (0.5f * vector_tanh(x * (0.0356774081f * (x * x) + 0.797884561f)) + 0.5f);
    }
    __builtin_unreachable();
}

/* Whether all that follows the bias and the early residual is at most a clamp. Kernels do that
 * much in registers, and leave the rest to `kiln_epilogue_finish`. */
KILN_INLINE int epilogue_is_light(const kiln_epilogue *epilogue) {
    return epilogue->activation <= KILN_CLIP && epilogue->scale == 0 &&
           !epilogue->residual_is_late;
}

/* Applies the activation and all that follows it, in place, to a block of the result. `block`
 * points at the element (`row`, `column`), which is where the residual is read. */
void kiln_epilogue_finish(const kiln_epilogue *, float *block, int64_t stride, int64_t row,
                          int64_t column, int64_t rows, int64_t columns);

/* The same, but first adds the bias and the early residual: the whole epilogue. */
void kiln_epilogue_apply(const kiln_epilogue *, float *block, int64_t stride, int64_t row,
                         int64_t column, int64_t rows, int64_t columns);

#endif
