/* Conversions between the narrow types, held as their bits, and the types that arithmetic is done
 * in. Floats round to the nearest even value; saturation is the caller's to add. */
#pragma once

#include "kiln.h"

#define SCALAR_INLINE static inline __attribute__((always_inline))

SCALAR_INLINE uint32_t float_bits(float x) { return __builtin_bit_cast(uint32_t, x); }
SCALAR_INLINE float bits_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
SCALAR_INLINE float two_to_the(int power) { return bits_float((uint32_t)(power + 127) << 23); }

/* How a format spends the codes that are not ordinary numbers. */
typedef enum {
    LIKE_IEEE,       /* The top exponent holds infinity and the NaNs. */
    TOP_IS_NAN,      /* The largest magnitude is NaN. */
    SIGN_BIT_IS_NAN, /* Negative zero is NaN. */
    ALL_FINITE,
} special_codes;

SCALAR_INLINE float decode_float(uint32_t code, int bits, int mantissa, int bias,
                                 special_codes specials) {
    uint32_t sign = 1u << (bits - 1), magnitude = code & (sign - 1);
    uint32_t infinity = (sign - 1) >> mantissa << mantissa;
    float x = magnitude >> mantissa
                  ? bits_float((magnitude << (23 - mantissa)) + ((uint32_t)(127 - bias) << 23))
                  : (float)(int32_t)magnitude * two_to_the(1 - bias - mantissa);
    if (specials == LIKE_IEEE && magnitude == infinity) x = __builtin_inff();
    if ((specials == LIKE_IEEE && magnitude > infinity) ||
        (specials == TOP_IS_NAN && magnitude == sign - 1) ||
        (specials == SIGN_BIT_IS_NAN && code == sign))
        x = __builtin_nanf("");
    return code & sign ? -x : x;
}

SCALAR_INLINE uint32_t encode_float(float x, int bits, int mantissa, int bias,
                                    special_codes specials) {
    uint32_t sign = 1u << (bits - 1), negative = float_bits(x) >> 31 ? sign : 0;
    uint32_t wide = float_bits(x) & 0x7fffffff, dropped = 23 - mantissa;
    uint32_t rounded = (wide + (1u << (dropped - 1)) - 1 + (wide >> dropped & 1)) >> dropped;
    /* Adding a power of two leaves a subnormal's code, rounded, in the low bits of the sum. */
    float shift = two_to_the(24 - bias - mantissa);
    uint32_t code = bits_float(wide) < two_to_the(1 - bias)
                        ? float_bits(bits_float(wide) + shift) - float_bits(shift)
                        : rounded - ((uint32_t)(127 - bias) << mantissa);
    uint32_t top = specials == LIKE_IEEE ? (sign - 1) >> mantissa << mantissa : sign - 1;
    if (specials == SIGN_BIT_IS_NAN) return code > top ? sign : code ? code | negative : 0;
    if (specials == LIKE_IEEE && x != x) return negative | top | 1u << (mantissa - 1);
    if (specials == ALL_FINITE && x != x) return negative ^ sign;
    return negative | (code > top ? top : code);
}

#define NARROW_FLOAT(name, type, ...)                                                       \
    SCALAR_INLINE float kiln_from_##name(type code) { return decode_float(code, __VA_ARGS__); } \
    SCALAR_INLINE type kiln_to_##name(float x) { return encode_float(x, __VA_ARGS__); }

NARROW_FLOAT(float8_e4m3fn, uint8_t, 8, 3, 7, TOP_IS_NAN)
NARROW_FLOAT(float8_e4m3fnuz, uint8_t, 8, 3, 8, SIGN_BIT_IS_NAN)
NARROW_FLOAT(float8_e5m2, uint8_t, 8, 2, 15, LIKE_IEEE)
NARROW_FLOAT(float8_e5m2fnuz, uint8_t, 8, 2, 16, SIGN_BIT_IS_NAN)
NARROW_FLOAT(float6_e2m3fn, uint8_t, 6, 3, 1, ALL_FINITE)
NARROW_FLOAT(float6_e3m2fn, uint8_t, 6, 2, 3, ALL_FINITE)
NARROW_FLOAT(float4_e2m1fn, uint8_t, 4, 1, 1, ALL_FINITE)

#if defined(__F16C__) || defined(__aarch64__)
SCALAR_INLINE float kiln_from_float16(uint16_t code) { return __builtin_bit_cast(_Float16, code); }
SCALAR_INLINE uint16_t kiln_to_float16(float x) {
    return __builtin_bit_cast(uint16_t, (_Float16)x);
}
#else
NARROW_FLOAT(float16, uint16_t, 16, 10, 15, LIKE_IEEE)
#endif

SCALAR_INLINE float kiln_from_bfloat16(uint16_t code) { return bits_float((uint32_t)code << 16); }

SCALAR_INLINE uint16_t kiln_to_bfloat16(float x) {
    uint32_t bits = float_bits(x);
    return (x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* For an operand of bfloat16 arithmetic, as the kernels round it. Only targets with an instruction
 * for that use it. Unlike a Cast, it may turn a subnormal into zero. */
#if MAY_HAVE_AVX512_BF16 || MAY_HAVE_BF16
SCALAR_INLINE uint16_t kiln_round_operand(float x) {
    return __builtin_bit_cast(uint16_t, (__bf16)x);
}
#endif

/* Powers of two from 2^-127, with no sign and no zero. */
SCALAR_INLINE float kiln_from_float8_e8m0fnu(uint8_t code) {
    return code == 255 ? __builtin_nanf("") : bits_float(code ? (uint32_t)code << 23 : 0x400000);
}

SCALAR_INLINE uint8_t kiln_to_float8_e8m0fnu(float x) {
    if (!(x > 0 && x < __builtin_inff())) return 255;
    return x <= 0x1p-127f ? 0 : (float_bits(x) + 0x400000) >> 23;
}

#define NARROW_INTEGER(name, wide, bits)                    \
    SCALAR_INLINE wide kiln_from_##name(uint8_t code) {     \
        return (wide)(code << (8 - bits)) >> (8 - bits);    \
    }                                                       \
    SCALAR_INLINE uint8_t kiln_to_##name(wide x) { return x & ((1 << bits) - 1); }

NARROW_INTEGER(int4, int8_t, 4)
NARROW_INTEGER(uint4, uint8_t, 4)
NARROW_INTEGER(int2, int8_t, 2)
NARROW_INTEGER(uint2, uint8_t, 2)
