/* The epilogue on a block that is already stored, and so is in the first-level cache. */
#include "epilogue.h"

KILN_INLINE void activate(const kiln_epilogue *epilogue, kiln_activation activation, float *block,
                          int64_t stride, int64_t rows, int64_t columns) {
    float alpha = epilogue->alpha, beta = epilogue->beta;
    /* Adding -0 changes nothing, not even the sign of a zero. */
    float scale = epilogue->scale != 0 ? epilogue->scale : 1.0f;
    float shift = epilogue->scale != 0 ? epilogue->shift : -0.0f;
    for (int64_t row = 0; row < rows; row++, block += stride) {
        int64_t column = 0;
        for (; column + 2 * LANES <= columns; column += 2 * LANES) {
            vector low = vector_load(block + column), high = vector_load(block + column + LANES);
            low = vector_activate(low, activation, alpha, beta);
            high = vector_activate(high, activation, alpha, beta);
            vector_store(block + column, low * scale + shift);
            vector_store(block + column + LANES, high * scale + shift);
        }
        for (; column < columns; column += LANES) {
            vector x = vector_load_first(block + column, columns - column);
            x = vector_activate(x, activation, alpha, beta);
            vector_store_first(block + column, x * scale + shift, columns - column);
        }
    }
}

static void add(float *block, int64_t stride, const float *term, int64_t term_stride, int64_t rows,
                int64_t columns) {
    for (int64_t row = 0; row < rows; row++, block += stride, term += term_stride) {
        for (int64_t column = 0; column < columns; column += LANES) {
            int64_t left = columns - column;
            vector x = vector_load_first(block + column, left);
            vector_store_first(block + column, x + vector_load_first(term + column, left), left);
        }
    }
}

static void add_residual(const kiln_epilogue *epilogue, float *block, int64_t stride, int64_t row,
                         int64_t column, int64_t rows, int64_t columns) {
    const float *residual = epilogue->residual + row * epilogue->residual_stride + column;
    add(block, stride, residual, epilogue->residual_stride, rows, columns);
}

void kiln_epilogue_finish(const kiln_epilogue *epilogue, float *block, int64_t stride, int64_t row,
                          int64_t column, int64_t rows, int64_t columns) {
#define CASE(activation) \
    case activation: activate(epilogue, activation, block, stride, rows, columns); break
    switch (epilogue->activation) {
    case KILN_IDENTITY:
        if (epilogue->scale != 0) activate(epilogue, KILN_IDENTITY, block, stride, rows, columns);
        break;
        CASE(KILN_RELU);
        CASE(KILN_CLIP);
        CASE(KILN_LEAKY_RELU);
        CASE(KILN_HARD_SIGMOID);
        CASE(KILN_HARD_SWISH);
        CASE(KILN_SIGMOID);
        CASE(KILN_SILU);
        CASE(KILN_TANH);
        CASE(KILN_GELU);
        CASE(KILN_GELU_TANH);
        CASE(KILN_PRECISE_GELU);
    }
#undef CASE
    if (epilogue->residual && epilogue->residual_is_late)
        add_residual(epilogue, block, stride, row, column, rows, columns);
}

void kiln_epilogue_apply(const kiln_epilogue *epilogue, float *block, int64_t stride, int64_t row,
                         int64_t column, int64_t rows, int64_t columns) {
    if (epilogue->bias) add(block, stride, epilogue->bias + column, 0, rows, columns);
    if (epilogue->residual && !epilogue->residual_is_late)
        add_residual(epilogue, block, stride, row, column, rows, columns);
    kiln_epilogue_finish(epilogue, block, stride, row, column, rows, columns);
}
