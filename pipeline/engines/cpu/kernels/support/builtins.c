/* The conversions that clang calls for where a target has no instruction. The system's C library
 * lacks them, and the linker drops those that a model does not use. */
#include "kiln.h"

#define BITS(type, value) __builtin_bit_cast(type, value)

/* Rounds to the nearest 16-bit float with this many fraction bits, ties to even. */
static uint16_t narrow(double value, int fraction_bits) {
    uint64_t bits = BITS(uint64_t, value), magnitude = bits << 1 >> 1;
    uint16_t sign = bits >> 48 & 0x8000, infinity = 0x7FFF >> fraction_bits << fraction_bits;
    if (value != value) return sign | infinity | 1 << (fraction_bits - 1);

    int exponent = (int)(magnitude >> 52) - 1023 + (infinity >> (fraction_bits + 1));
    int dropped = 52 - fraction_bits + (exponent < 1 ? 1 - exponent : 0);
    if (dropped > 53) return sign;
    uint64_t fraction = magnitude << 12 >> 12 | 1ull << 52;
    uint64_t half = 1ull << (dropped - 1), odd = fraction >> dropped & 1;
    uint64_t rounded = (fraction + half - 1 + odd) >> dropped;
    /* The leading one of `rounded` adds the last 1 to the exponent, as does a carry. */
    uint64_t result = ((uint64_t)(exponent < 1 ? 0 : exponent - 1) << fraction_bits) + rounded;
    return sign | (result < infinity ? result : infinity);
}

_Float16 __truncsfhf2(float value) { return BITS(_Float16, narrow(value, 10)); }
_Float16 __truncdfhf2(double value) { return BITS(_Float16, narrow(value, 10)); }
__bf16 __truncsfbf2(float value) { return BITS(__bf16, narrow(value, 7)); }
__bf16 __truncdfbf2(double value) { return BITS(__bf16, narrow(value, 7)); }

float __extendhfsf2(_Float16 value) {
    uint32_t bits = BITS(uint16_t, value), shifted = (bits & 0x7FFF) << 13;
    /* Multiplying moves the exponent's bias, and normalises a subnormal. */
    uint32_t finite = BITS(uint32_t, BITS(float, shifted) * 0x1p112f);
    uint32_t magnitude = shifted < 0x0F800000 ? finite : shifted | 0x7F800000;
    return BITS(float, (bits & 0x8000) << 16 | magnitude);
}

double __extendhfdf2(_Float16 value) { return __extendhfsf2(value); }
