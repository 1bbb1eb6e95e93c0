/* Each pass ends with a vector that overlaps the one before it, so nothing is loaded or stored
 * under a mask. That vector is loaded first, since the result may be overwriting the row. */
#include "softmax.h"
#include "scalar.h"
#include "vector.h"

enum {
    WAYS = 4, /* Vectors in flight, which hide the latency of the polynomial. */
    STEP = WAYS * LANES,
    FLOAT_SUM = 4096, /* Terms that are added in fp32, before they join a sum in fp64. */
    SHARE = 2048,     /* Elements that are worth handing to a thread. */
    MOST_ROWS = 32,   /* Of a share. */
    LIFT = 32,        /* Exponentials are kept 2^LIFT times too large, so none is subnormal. */
};

#define EACH_WAY(way) KILN_UNROLL for (int way = 0; way < WAYS; way++)

/* exp(-gap) * 2^LIFT for gaps from 0 to infinity. The polynomial is a minimax fit to 2^r. */
KILN_INLINE vector lifted_exp(vector gap) {
    const float minus_log2_e = -1.44269504f, shift = ROUNDING_SHIFT + 127 + LIFT;
    gap = vector_min(vector_splat((127 + LIFT) / -minus_log2_e), gap); /* There the power is 0. */
    vector shifted = gap * minus_log2_e + shift;
    vector r = gap * minus_log2_e + (shift - shifted);
    vector p = (0.00132647273f * r + 0.00967151299f) * r + 0.0555073358f;
    p = ((p * r + 0.240222424f) * r + 0.693147004f) * r + 1.0f;
    return p * (vector)((int_vector)shifted << 23);
}

/* The ratio undoes the rounding of 1 + x. */
KILN_INLINE float log_of_one_plus(float x) {
    float rounded = 1 + x;
    return rounded == 1 ? x : kiln_logf(rounded) * (x / (rounded - 1));
}

/* It passes NaN over, which then spreads from the sum to the whole row. */
KILN_INLINE float find_peak(const float *x, int64_t length) {
    vector peaks[WAYS];
    EACH_WAY(way) peaks[way] = vector_load(x + length - LANES);
    int64_t at = 0;
    for (; at + STEP <= length; at += STEP)
        EACH_WAY(way) peaks[way] = vector_max(vector_load(x + at + way * LANES), peaks[way]);
    for (; at + LANES < length; at += LANES) peaks[0] = vector_max(vector_load(x + at), peaks[0]);
    EACH_WAY(way) peaks[0] = vector_max(peaks[way], peaks[0]);
    return vector_largest(peaks[0]);
}

/* Returns a vector's terms of the sum. Softmax keeps them. Its logarithm leaves out the peak's own
 * term, beside which small ones would round away, and counts such `ties` instead. */
KILN_INLINE vector take_terms(int logarithmic, vector gap, float *keep, int_vector *ties) {
    vector terms = lifted_exp(gap);
    if (!logarithmic) {
        vector_store(keep, terms);
        return terms;
    }
    *ties -= gap == 0;
    return vector_select(gap == 0, vector_splat(0), terms);
}

/* Returns what Softmax multiplies its terms by, or what its logarithm subtracts. */
KILN_INLINE float add_terms(int logarithmic, const float *x, float *y, int64_t length, float peak) {
    const int64_t last = length - LANES;
    const vector last_gap = peak - vector_load(x + last);
    int_vector ties = 0, last_ties = 0;
    double total = 0;
    vector sum = 0;
    int64_t at = 0;
    for (; at + STEP < length; at += STEP) {
        vector gaps[WAYS];
        EACH_WAY(way) gaps[way] = peak - vector_load(x + at + way * LANES);
        /* Memory is idle during this pass, so it fetches the next row, which need not exist. */
        KILN_UNROLL for (int n = 0; n < STEP; n += 16) __builtin_prefetch(x + length + at + n);
        EACH_WAY(way) sum += take_terms(logarithmic, gaps[way], y + at + way * LANES, &ties);
        if (__builtin_expect(at % FLOAT_SUM == FLOAT_SUM - STEP, 0))
            total += vector_sum(sum), sum = 0;
    }
    for (; at < last; at += LANES)
        sum += take_terms(logarithmic, peak - vector_load(x + at), y + at, &ties);
    int_vector unseen = lane_numbers() >= (int32_t)(at - last);
    sum += (vector)(unseen & (int_vector)take_terms(logarithmic, last_gap, y + last, &last_ties));
    total += vector_sum(sum);
    if (!logarithmic) return 1 / (float)total;
    ties += unseen & last_ties;
    return log_of_one_plus(total / (1LL << LIFT) + (__builtin_reduce_add(ties) - 1));
}

KILN_INLINE void finish(int logarithmic, const float *x, float *y, int64_t length, float peak,
                        float norm) {
#define FINISHED(at) \
    (logarithmic ? (vector_load(x + (at)) - peak) - norm : vector_load(y + (at)) * norm)
    const int64_t last = length - LANES;
    const vector end = FINISHED(last);
    _Pragma("unroll 4") for (int64_t at = 0; at < last; at += LANES)
        vector_store(y + at, FINISHED(at));
    vector_store(y + last, end);
#undef FINISHED
}

/* Rows take each pass together, so that short ones do not wait for their own reductions. */
KILN_INLINE void run_passes(int logarithmic, const float *x, float *y, int64_t rows,
                            int64_t length) {
    float peaks[MOST_ROWS], norms[MOST_ROWS];
    for (int64_t r = 0; r < rows; r++) peaks[r] = find_peak(x + r * length, length);
    for (int64_t r = 0; r < rows; r++)
        norms[r] = add_terms(logarithmic, x + r * length, y + r * length, length, peaks[r]);
    for (int64_t r = 0; r < rows; r++)
        finish(logarithmic, x + r * length, y + r * length, length, peaks[r], norms[r]);
}

static void run_rows(int logarithmic, const float *x, float *y, int64_t rows, int64_t length) {
    if (logarithmic)
        run_passes(1, x, y, rows, length);
    else
        run_passes(0, x, y, rows, length);
}

/* Pads rows that are shorter than a vector. */
static void run_short_rows(int logarithmic, const float *x, float *y, int64_t rows,
                           int64_t length) {
    vector padded[MOST_ROWS];
    for (int64_t r = 0; r < rows; r++) {
        vector row = vector_load_first(x + r * length, length);
        padded[r] = vector_select(first_lanes(length), row, vector_splat(-KILN_INFINITY));
    }
    run_rows(logarithmic, (float *)padded, (float *)padded, rows, LANES);
    for (int64_t r = 0; r < rows; r++) vector_store_first(y + r * length, padded[r], length);
}

static int64_t rows_per_share(int64_t length) {
    return kiln_min(kiln_divide_up(SHARE, length), MOST_ROWS);
}

static void run_share(const void *arguments, int64_t share, int32_t thread) {
    const kiln_softmax_arguments *a = arguments;
    const int64_t most = rows_per_share(a->length), at = share * most * a->length;
    const int64_t rows = kiln_min(most, a->rows - share * most);
    if (a->length < LANES)
        run_short_rows(a->logarithmic, a->input + at, a->output + at, rows, a->length);
    else
        run_rows(a->logarithmic, a->input + at, a->output + at, rows, a->length);
}

kiln_status kiln_softmax(const kiln_context *context, const kiln_softmax_arguments *a) {
    if (a->length == 0) return KILN_OK;
    kiln_parallel_for(context, run_share, a, kiln_divide_up(a->rows, rows_per_share(a->length)));
    return KILN_OK;
}
