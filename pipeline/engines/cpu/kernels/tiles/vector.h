/* Vectors of LANES floats, and the elementary functions on them.
 * Every function passes NaN on and gives the limit at infinity. */
#pragma once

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

/* On Zen 4 the float instruction, which clang would choose, occupies an arithmetic unit. */
KILN_INLINE vector vector_broadcast(const float *from) {
#if defined(__AVX512F__) && LANES == 16
    vector x;
    __asm__("vpbroadcastd %1, %0" : "=v"(x) : "m"(*from));
    return x;
#else
    return *from;
#endif
}

KILN_INLINE int_vector lane_numbers(void) {
    int_vector numbers;
    KILN_UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

/* The first `count` lanes. Any count will do, here and in the partial loads and stores. */
KILN_INLINE int_vector first_lanes(int64_t count) {
    return lane_numbers() < (int32_t)kiln_max(0, kiln_min(count, LANES));
}

/* With these, a partial access is one quick instruction. */
#define MASK_REGISTERS MAY_HAVE_AVX512F

/* Touches only the first `count` floats; the other lanes are zero. */
KILN_INLINE vector vector_load_masked(const float *from, int64_t count) {
    return __builtin_masked_load(__builtin_convertvector(first_lanes(count), lane_set), from,
                                 vector_splat(0));
}

KILN_INLINE void vector_store_masked(float *to, vector x, int64_t count) {
    __builtin_masked_store(__builtin_convertvector(first_lanes(count), lane_set), x, to);
}

/* The same, where most vectors are whole. */
KILN_INLINE vector vector_load_first(const float *from, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return vector_load(from);
    return vector_load_masked(from, count);
}

KILN_INLINE void vector_store_first(float *to, vector x, int64_t count) {
    if (__builtin_expect(count >= LANES, 1))
        vector_store(to, x);
    else
        vector_store_masked(to, x, count);
}

KILN_INLINE vector vector_select(int_vector condition, vector yes, vector no) {
    return (vector)((condition & (int_vector)yes) | (~condition & (int_vector)no));
}

KILN_INLINE int vector_any(int_vector condition) { return __builtin_reduce_or(condition) < 0; }
KILN_INLINE vector vector_abs(vector x) { return __builtin_elementwise_abs(x); }

/* Where either is NaN these give `x`, so a bound goes first and NaN survives clamping. That is what
 * x86's instructions do, but left to itself clang often takes two or three. */
#if defined(__AVX__) && LANES == 8
KILN_INLINE vector vector_max(vector bound, vector x) { return __builtin_ia32_maxps256(bound, x); }
KILN_INLINE vector vector_min(vector bound, vector x) { return __builtin_ia32_minps256(bound, x); }
#elif defined(__AVX512F__) && LANES == 16
#define CURRENT_ROUNDING 4
KILN_INLINE vector vector_max(vector bound, vector x) {
    return __builtin_ia32_maxps512(bound, x, CURRENT_ROUNDING);
}
KILN_INLINE vector vector_min(vector bound, vector x) {
    return __builtin_ia32_minps512(bound, x, CURRENT_ROUNDING);
}
#else
KILN_INLINE vector vector_max(vector bound, vector x) { return bound > x ? bound : x; }
KILN_INLINE vector vector_min(vector bound, vector x) { return bound < x ? bound : x; }
#endif

KILN_INLINE vector vector_clamp(vector x, float low, float high) {
    return vector_min(vector_splat(high), vector_max(vector_splat(low), x));
}

/* Combines the halves of a vector until one lane is left. Clang would go lane by lane. */
#define FOLD_4(x, combine) ({ __auto_type two = combine(x.lo, x.hi); combine(two[0], two[1]); })
#define FOLD_8(x, combine) ({ __auto_type four = combine(x.lo, x.hi); FOLD_4(four, combine); })
#define FOLD_16(x, combine) ({ __auto_type eight = combine(x.lo, x.hi); FOLD_8(eight, combine); })
#define FOLD_AS(lanes, x, combine) FOLD_##lanes(x, combine)
#define FOLD(lanes, x, combine) FOLD_AS(lanes, x, combine)
#define FOLD_SUM(a, b) ((a) + (b))

KILN_INLINE float vector_sum(vector x) { return FOLD(LANES, x, FOLD_SUM); }

/* The largest lane that is not NaN. */
KILN_INLINE float vector_largest(vector x) { return FOLD(LANES, x, __builtin_elementwise_max); }

/* Adding this rounds a small float to an integer, which is left in the low bits of the sum. */
#define ROUNDING_SHIFT 0x1.8p23f

/* vector_exp, vector_erf and vector_tanh. */
#define REAL vector
#define WHOLE int_vector
#define CLAMP vector_clamp
#define ELEMENTARY(name) KILN_INLINE vector vector_##name
#include "elementary.h"
