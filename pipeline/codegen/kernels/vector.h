/* Vectors of LANES floats, and the elementary functions on them.
 *
 * Every function passes NaN on and gives the limit at infinity. The coefficients are minimax fits;
 * each function states its largest error, which tests/pipeline/codegen/kernels checks.
 */
#ifndef KILN_VECTOR_H
#define KILN_VECTOR_H

#include "kiln.h"

#define KILN_INLINE static inline __attribute__((always_inline))
#define KILN_UNROLL _Pragma("clang loop unroll(full)")
/* For rare loops, where vector code would only be bulk. */
#define KILN_SCALAR _Pragma("clang loop vectorize(disable) unroll(disable)")
#define KILN_INFINITY __builtin_inff()

typedef float vector __attribute__((ext_vector_type(LANES)));
/* Also the result of a comparison: all ones in a lane where it holds. */
typedef int32_t int_vector __attribute__((ext_vector_type(LANES)));
typedef _Bool lane_set __attribute__((ext_vector_type(LANES)));
typedef vector unaligned_vector __attribute__((aligned(4)));

KILN_INLINE int64_t kiln_min(int64_t a, int64_t b) { return a < b ? a : b; }
KILN_INLINE int64_t kiln_max(int64_t a, int64_t b) { return a > b ? a : b; }
KILN_INLINE int64_t kiln_divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
KILN_INLINE int64_t kiln_round_up(int64_t a, int64_t b) { return kiln_divide_up(a, b) * b; }

KILN_INLINE vector vector_splat(float x) { return (vector)x; }
KILN_INLINE vector vector_load(const float *from) { return *(const unaligned_vector *)from; }
KILN_INLINE void vector_store(float *to, vector x) { *(unaligned_vector *)to = x; }

KILN_INLINE int_vector lane_numbers(void) {
    int_vector numbers;
    KILN_UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

/* The first `count` lanes. Any count will do, here and in the partial loads and stores. */
KILN_INLINE int_vector first_lanes(int64_t count) {
    return lane_numbers() < (int32_t)kiln_max(0, kiln_min(count, LANES));
}

/* Touches only the first `count` floats; the other lanes are zero. */
KILN_INLINE vector vector_load_first(const float *from, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return vector_load(from);
    return __builtin_masked_load(__builtin_convertvector(first_lanes(count), lane_set), from,
                                 vector_splat(0));
}

KILN_INLINE void vector_store_first(float *to, vector x, int64_t count) {
    if (__builtin_expect(count >= LANES, 1))
        vector_store(to, x);
    else
        __builtin_masked_store(__builtin_convertvector(first_lanes(count), lane_set), x, to);
}

KILN_INLINE vector vector_select(int_vector condition, vector yes, vector no) {
    return (vector)((condition & (int_vector)yes) | (~condition & (int_vector)no));
}

KILN_INLINE int vector_any(int_vector condition) { return __builtin_reduce_or(condition) < 0; }
KILN_INLINE vector vector_abs(vector x) { return __builtin_elementwise_abs(x); }

/* Where either is NaN these give `x`, so a bound goes first and NaN survives clamping. */
KILN_INLINE vector vector_max(vector bound, vector x) { return vector_select(bound > x, bound, x); }
KILN_INLINE vector vector_min(vector bound, vector x) { return vector_select(bound < x, bound, x); }

KILN_INLINE vector vector_clamp(vector x, float low, float high) {
    return vector_min(vector_splat(high), vector_max(vector_splat(low), x));
}

KILN_INLINE float vector_sum(vector x) {
#pragma clang fp reassociate(on)
    float sum = -0.0f;
    KILN_UNROLL for (int lane = 0; lane < LANES; lane++) sum += x[lane];
    return sum;
}

/* The largest lane that is not NaN. */
KILN_INLINE float vector_largest(vector x) { return __builtin_reduce_max(x); }

/* Adding this rounds a small float to an integer, which is left in the low bits of the sum. */
#define ROUNDING_SHIFT 0x1.8p23f

/* Relative error 2e-7; results too small for a normal float are subnormal, as they should be. */
KILN_INLINE vector vector_exp(vector x) {
    x = vector_clamp(x, -104.0f, 89.0f);
    vector shifted = x * 1.44269504f + ROUNDING_SHIFT;
    vector n = shifted - ROUNDING_SHIFT;
    vector r = x - n * 0.693359375f; /* log 2 in two parts; this product is exact. */
    r = r + n * 2.12194440e-4f;
    vector p = 0.00138145467f * r + 0.00836874637f;
    p = ((p * r + 0.0416683908f) * r + 0.166665204f) * r + 0.499999934f;
    p = (p * r + 1.0f) * r + 1.0f;
    /* 2^n may lie outside the normal floats, but its two halves do not. */
    int_vector power = (int_vector)shifted - (int_vector)vector_splat(ROUNDING_SHIFT);
    int_vector half = power >> 1;
    return p * (vector)((half + 127) << 23) * (vector)((power - half + 127) << 23);
}

/* Relative error 5e-7. */
KILN_INLINE vector vector_erf(vector x) {
    x = vector_clamp(x, -4.0f, 4.0f);
    vector s = x * x;
    vector p = (2.02590476e-6f * s + 2.84687843e-4f) * s + 0.00380817136f;
    p = ((p * s + 0.052875476f) * s + 0.191550554f) * s + 1.12837914f;
    vector q = (3.78317732e-5f * s + 0.00117072794f) * s + 0.0150551094f;
    q = ((q * s + 0.114559722f) * s + 0.503089934f) * s + 1.0f;
    return vector_clamp(x * p / q, -1.0f, 1.0f);
}

/* Relative error 5e-7. */
KILN_INLINE vector vector_tanh(vector x) {
    x = vector_clamp(x, -10.0f, 10.0f);
    vector s = x * x;
    vector p = (1.31775126e-8f * s + 2.04811811e-5f) * s + 0.00348781076f;
    p = (p * s + 0.13374475f) * s + 1.0f;
    vector q = (7.70404256e-7f * s + 3.27291968e-4f) * s + 0.0258473875f;
    q = (q * s + 0.467077887f) * s + 1.0f;
    return vector_clamp(x * p / q, -1.0f, 1.0f);
}

/* Relative error 3e-7. */
KILN_INLINE vector vector_sigmoid(vector x) { return 1.0f / (1.0f + vector_exp(-x)); }

#endif
