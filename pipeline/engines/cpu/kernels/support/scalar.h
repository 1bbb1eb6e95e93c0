/* What generated loops call. The functions have no branches, so that clang can vectorise the loops
 * around them. Like those of vector.h they pass NaN on and give the limit at infinity. */
#pragma once

#include "kiln.h"
#include "narrow.h"

#define KILN_ANY_ORDER _Pragma("clang fp reassociate(on)")

/* The two divisors that can trap are taken apart: 0, and -1 under the least signed value. */
#define KILN_IS_MINUS_ONE(b) ((b) < 0 && (b) == (__typeof__(b))-1)
#define KILN_DIVIDE(a, b) ((b) == 0 ? 0 : KILN_IS_MINUS_ONE(b) ? -(a) : (a) / (b))
#define KILN_REMAINDER(a, b) ((b) == 0 || KILN_IS_MINUS_ONE(b) ? 0 : (a) % (b))

#define KILN_SHIFT_FITS(a, count) ((uint64_t)(count) < 8 * sizeof(a))
#define KILN_SHIFT_LEFT(a, count) (KILN_SHIFT_FITS(a, count) ? (uint64_t)(a) << (count) : 0)
#define KILN_SHIFT_RIGHT(a, count) (KILN_SHIFT_FITS(a, count) ? (a) >> (count) : (a) < 0 ? -1 : 0)

SCALAR_INLINE int64_t kiln_floor_divide(int64_t a, int64_t b) {
    return b <= 0 ? 0 : a / b - (a % b < 0);
}

SCALAR_INLINE int64_t kiln_clamp_index(int64_t index, int64_t size) {
    index = index < size ? index : size - 1;
    return index < 0 ? 0 : index;
}

SCALAR_INLINE int64_t kiln_power(int64_t base, int64_t exponent) {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    int64_t result = 1;
    for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
    return result;
}

#define kiln_exp __builtin_exp
#define kiln_log __builtin_log
#define kiln_tanh __builtin_tanh
#define kiln_erf __builtin_erf

SCALAR_INLINE float kiln_clampf(float x, float low, float high) {
    x = low > x ? low : x;
    return high < x ? high : x;
}

#define REAL float
#define WHOLE int32_t
#define CLAMP kiln_clampf
#define ELEMENTARY(name) SCALAR_INLINE float kiln_##name##f
#include "elementary.h"

/* Relative error 2e-7. With x = m * 2^e and m near 1, log m = 2 atanh((m - 1) / (m + 1)). */
SCALAR_INLINE float kiln_logf(float x) {
    int subnormal = x < 0x1p-126f;
    uint32_t bits = float_bits(subnormal ? x * 0x1p23f : x);
    int32_t exponent = (int32_t)(bits - float_bits(0.70710678f)) >> 23;
    float m = bits_float(bits - ((uint32_t)exponent << 23));
    float s = (m - 1.0f) / (m + 1.0f), t = s * s;
    float series = (((2.0f / 9 * t + 2.0f / 7) * t + 2.0f / 5) * t + 2.0f / 3) * t + 2.0f;
    float result = (float)(exponent - (subnormal ? 23 : 0)) * 0.693147181f + s * series;
    result = x < __builtin_inff() ? result : x;
    return x <= 0 ? (x == 0 ? -__builtin_inff() : __builtin_nanf("")) : result;
}
