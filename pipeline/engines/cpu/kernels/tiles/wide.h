/* Four vectors side by side, for functions that are one long chain of dependent steps.
 *
 * The CPU does not look far enough ahead to overlap such chains by itself: on Zen 3, GELU takes
 * 14 cycles a vector in pairs of vectors, and half of that in fours. Like those of vector.h, the
 * functions pass NaN on and give the limit at infinity.
 */
#pragma once

#include "vector.h"

#define WIDE_LANES (4 * LANES)
_Static_assert(4 % TILE_VECTORS == 0, "A wide vector is whole rows of a panel");

typedef float wide __attribute__((ext_vector_type(WIDE_LANES)));
typedef int32_t int_wide __attribute__((ext_vector_type(WIDE_LANES)));
typedef wide unaligned_wide __attribute__((aligned(4)));

KILN_INLINE wide wide_load(const float *from) { return *(const unaligned_wide *)from; }
KILN_INLINE void wide_store(float *to, wide x) { *(unaligned_wide *)to = x; }

typedef union {
    wide whole;
    vector parts[4];
} wide_parts;

#define EACH_PART(i) KILN_UNROLL for (int i = 0; i < 4; i++)

/* Returns `x`, and keeps its parts in step: to save registers, clang would otherwise finish one
 * part's chain before it starts the next. */
KILN_INLINE wide wide_in_step(wide x) {
#if defined(__AVX512F__) || (defined(__AVX__) && LANES == 8)
    wide_parts w = {x};
    __asm__("" : "+v"(w.parts[0]), "+v"(w.parts[1]), "+v"(w.parts[2]), "+v"(w.parts[3]));
    return w.whole;
#else
    return x;
#endif
}

/* A polynomial, with its highest coefficient first. */
#define WIDE_POLYNOMIAL(x, ...) \
    wide_polynomial(x, (const float[]){__VA_ARGS__}, sizeof (float[]){__VA_ARGS__} / sizeof(float))

KILN_INLINE wide wide_polynomial(wide x, const float *coefficients, int count) {
    wide p = coefficients[0];
    KILN_UNROLL for (int i = 1; i < count; i++) p = wide_in_step(p * x + coefficients[i]);
    return p;
}

KILN_INLINE wide wide_max(float bound, wide x) {
    wide_parts w = {x};
    EACH_PART(i) w.parts[i] = vector_max(bound, w.parts[i]);
    return w.whole;
}

KILN_INLINE wide wide_min(float bound, wide x) {
    wide_parts w = {x};
    EACH_PART(i) w.parts[i] = vector_min(bound, w.parts[i]);
    return w.whole;
}

KILN_INLINE wide wide_clamp(wide x, float low, float high) {
    return wide_min(high, wide_max(low, x));
}

/* wide_exp, wide_erf and wide_tanh. */
#define REAL wide
#define WHOLE int_wide
#define CLAMP wide_clamp
#define ELEMENTARY(name) KILN_INLINE wide wide_##name
#include "elementary.h"

/* exp(x) 2^lift, in half the steps, for results up to exp(89). The relative error is
 * 2e-7 (1 + |x|), and results near the ends of the normal floats become 0 or infinity. */
KILN_INLINE wide wide_lifted_exp(wide x, int lift) {
    /* Adding this rounds to an integer, and leaves the exponent of 2^n in the sum's low bits. */
    const float shift = ROUNDING_SHIFT + (127 + lift), log2_e = 1.44269504f;
    x = wide_max(-88.0f - lift / log2_e, x);
    wide shifted = wide_in_step(x * log2_e + shift);
    wide f = wide_in_step(x * log2_e - (shifted - shift));
    wide p = WIDE_POLYNOMIAL(f, 0.00132647363f, 0.00967151371f, 0.0555073373f, 0.240222421f,
                             0.693146978f, 1.0f);
    return p * (wide)((int_wide)shifted << 23);
}

KILN_INLINE wide wide_quick_exp(wide x) { return wide_lifted_exp(x, 0); }
