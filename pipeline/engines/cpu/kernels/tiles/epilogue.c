/* The epilogue on a block that is already stored, and so is in the first-level cache. */
#include "epilogue.h"
#include "wide.h"

#define GATHERED_FLOATS 512

/* The normal distribution's tail is 1 / p^16, where p is a minimax fit. Absolute error 6e-7. */
KILN_INLINE wide gelu(wide x) {
    wide t = __builtin_elementwise_abs(wide_min(16, x));
    wide s = t + 0x1p-60f; /* Keeps a subnormal out of the products. */
    wide p = WIDE_POLYNOMIAL(s, 6.56063139e-6f, 4.36789051e-5f, 6.08767841e-5f, 0.00339527521f,
                             0.022092849f, 0.0520718321f, 1.04427385f);
    KILN_UNROLL for (int i = 0; i < 4; i++) p = wide_in_step(p * p);
    return wide_max(0, x) - t / p;
}

/* x times the sigmoid of -y. */
KILN_INLINE wide gated(wide x, wide y) { return x / (1.0f + wide_quick_exp(wide_min(89, y))); }

KILN_INLINE wide activated(wide x, kiln_activation activation, float alpha, float beta) {
    switch (activation) {
    case KILN_IDENTITY: return x;
    case KILN_RELU: return wide_max(0, x);
    case KILN_CLIP: return wide_clamp(x, alpha, beta);
    case KILN_LEAKY_RELU: return x < 0 ? x * alpha : x;
    case KILN_HARD_SIGMOID: return wide_clamp(x * alpha + beta, 0, 1);
    case KILN_HARD_SWISH: return x * wide_clamp(x * alpha + beta, 0, 1);
    case KILN_SIGMOID: return gated(1, -x);
    case KILN_SILU: return gated(x, x * -alpha);
    case KILN_TANH: return wide_tanh(x);
    case KILN_GELU: return gelu(x);
    case KILN_GELU_TANH: /* (1 + tanh u) / 2 is the sigmoid of 2u. */
        return gated(x, x * (-0.0713548163f * (x * x) - 1.59576912f));
    case KILN_PRECISE_GELU: return x * 0.5f * (wide_erf(x * 0.707106781f) + 1.0f);
    }
    __builtin_unreachable();
}

KILN_INLINE void activate_as(kiln_activation activation, const kiln_epilogue *epilogue,
                             float *block, int64_t stride, int64_t rows, int64_t columns) {
    float alpha = epilogue->alpha, beta = epilogue->beta;
    /* Adding -0 changes nothing, not even the sign of a zero. */
    float scale = epilogue->scale, shift = epilogue->shift != 0 ? epilogue->shift : -0.0f;
    for (int64_t row = 0; row < rows; row++, block += stride) {
        _Pragma("nounroll") for (float *x = block; x < block + columns; x += WIDE_LANES) {
            wide y = activated(wide_load(x), activation, alpha, beta);
            if (__builtin_expect(scale != 0, 0)) {
                y *= scale; /* Two statements round twice, as the model's two nodes do. */
                y += shift;
            }
            wide_store(x, y);
        }
    }
}

/* `columns` is a multiple of WIDE_LANES. */
static void activate_wide(const kiln_epilogue *epilogue, float *block, int64_t stride, int64_t rows,
                          int64_t columns) {
#define CASE(activation) \
    case activation: activate_as(activation, epilogue, block, stride, rows, columns); break
    switch (epilogue->activation) {
        CASE(KILN_IDENTITY);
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
}

void kiln_activate(const kiln_epilogue *epilogue, float *run, int64_t count) {
    activate_wide(epilogue, run, 0, 1, count);
}

/* A block that is at most one vector across is gathered into one run. */
KILN_INLINE void activate_narrow(const kiln_epilogue *epilogue, float *block, int64_t stride,
                                 int64_t rows, int64_t columns) {
    _Alignas(wide) float run[GATHERED_FLOATS];
    for (int64_t count; rows > 0; rows -= count, block += count * stride) {
        count = kiln_min(rows, GATHERED_FLOATS / LANES);
        int64_t floats = kiln_round_up(count * LANES, WIDE_LANES);
        wide_store(run + floats - WIDE_LANES, 0);
        for (int64_t r = 0; r < count; r++)
            vector_store(run + r * LANES, vector_load_first(block + r * stride, columns));
        activate_wide(epilogue, run, 0, 1, floats);
        for (int64_t r = 0; r < count; r++)
            vector_store_first(block + r * stride, vector_load(run + r * LANES), columns);
    }
}

static void activate(const kiln_epilogue *epilogue, float *block, int64_t stride, int64_t rows,
                     int64_t columns) {
    if (columns == stride) columns *= rows, rows = 1;
    int64_t done = columns - columns % WIDE_LANES;
    if (done) activate_wide(epilogue, block, stride, rows, done);
    for (; done + LANES <= columns; done += LANES)
        activate_narrow(epilogue, block + done, stride, rows, LANES);
    if (done < columns) activate_narrow(epilogue, block + done, stride, rows, columns - done);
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
    if (epilogue->activation != KILN_IDENTITY || epilogue->scale != 0)
        activate(epilogue, block, stride, rows, columns);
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
