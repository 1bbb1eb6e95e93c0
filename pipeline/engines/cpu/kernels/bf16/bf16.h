/* Vectors of bfloat16, and arrays that hold either bfloat16 or floats.
 *
 * Rounding is to the nearest even value, by the CPU's own instruction. NaN and infinity stay what
 * they are; x86 turns a subnormal into zero.
 */
#pragma once

#include "vector.h"

#define BF16_LANES (2 * LANES) /* In a register. */

typedef uint16_t bf16;
typedef bf16 bf16_vector __attribute__((ext_vector_type(BF16_LANES), aligned(2)));

/* Two float vectors, which round to one of bfloat16. */
typedef float doubled __attribute__((ext_vector_type(BF16_LANES), aligned(4)));
typedef _Bool doubled_lane_set __attribute__((ext_vector_type(BF16_LANES)));
typedef union {
    doubled whole;
    vector halves[2];
} doubled_halves;

KILN_INLINE bf16_vector bf16_round(doubled x) {
#if MAY_HAVE_AVX512_BF16 /* Left to itself, clang takes three instructions. */
    doubled_halves both = {x};
    bf16_vector rounded;
    __asm__("vcvtne2ps2bf16 %2, %1, %0" : "=v"(rounded) : "v"(both.halves[1]), "v"(both.halves[0]));
    return rounded;
#else
    typedef __bf16 rounded __attribute__((ext_vector_type(BF16_LANES)));
    return (bf16_vector) __builtin_convertvector(x, rounded);
#endif
}

KILN_INLINE doubled bf16_widen(bf16_vector x) {
    typedef uint32_t bits __attribute__((ext_vector_type(BF16_LANES)));
    return (doubled)(__builtin_convertvector(x, bits) << 16);
}

/* The first `count` lanes, of which there is at least one. */
KILN_INLINE doubled_lane_set first_of_doubled(int64_t count) {
    typedef unsigned _BitInt(BF16_LANES) lanes;
    return __builtin_bit_cast(doubled_lane_set, (lanes)((1ull << kiln_min(count, BF16_LANES)) - 1));
}

/* Each of these touches only the first `count` elements. The other lanes are loaded as zero. */
#define BF16_PARTIAL_ACCESS(name, type, element)                                            \
    KILN_INLINE type name##_load(const element *from, int64_t count) {                      \
        if (count >= BF16_LANES) return *(const type *)from;                                \
        return __builtin_masked_load(first_of_doubled(count), from, (type)0);               \
    }                                                                                       \
    KILN_INLINE void name##_store(element *to, type x, int64_t count) {                     \
        if (count >= BF16_LANES) *(type *)to = x;                                           \
        else __builtin_masked_store(first_of_doubled(count), x, to);                        \
    }
BF16_PARTIAL_ACCESS(bf16, bf16_vector, bf16)
BF16_PARTIAL_ACCESS(doubled, doubled, float)

/* ---- An array is `narrow` if it holds bfloat16. Else it holds floats. ---- */

KILN_INLINE int64_t element_bytes(int narrow) { return narrow ? sizeof(bf16) : sizeof(float); }

KILN_INLINE void *element_at(const void *array, int narrow, int64_t index) {
    return (char *)array + index * element_bytes(narrow);
}

KILN_INLINE bf16_vector load_rounded(const void *from, int narrow, int64_t count) {
    return narrow ? bf16_load(from, count) : bf16_round(doubled_load(from, count));
}

KILN_INLINE doubled load_widened(const void *from, int narrow, int64_t count) {
    return narrow ? bf16_widen(bf16_load(from, count)) : doubled_load(from, count);
}

KILN_INLINE void store_as(void *to, int narrow, doubled x, int64_t count) {
    if (narrow) bf16_store(to, bf16_round(x), count);
    else doubled_store(to, x, count);
}
