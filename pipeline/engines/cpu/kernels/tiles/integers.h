/* Products of bytes and of 16-bit words, summed into the lanes of a vector. */
#pragma once

#include "traits.h"
#include "vector.h"

#define EACH(i, count) KILN_UNROLL for (int i = 0; i < (count); i++)

typedef int16_t word_vector __attribute__((ext_vector_type(2 * LANES)));
typedef uint16_t unsigned_word_vector __attribute__((ext_vector_type(2 * LANES)));
typedef char byte_vector __attribute__((vector_size(4 * LANES)));
typedef int_vector unaligned_ints __attribute__((aligned(1)));

#if defined(__AVX512BW__) && LANES == 16
#define X86_BUILTIN(name) __builtin_ia32_##name##512
#elif defined(__AVX2__) && LANES == 8
#define X86_BUILTIN(name) __builtin_ia32_##name##256
#elif defined(__SSSE3__) && LANES == 4
#define X86_BUILTIN(name) __builtin_ia32_##name##128
#endif

/* Keeps clang from gathering products before it adds them, which takes too many registers. */
#ifdef X86_BUILTIN
#define PIN(sum) __asm__("" : "+v"(sum))
#elif MAY_HAVE_ASIMDDP
#define PIN(sum) __asm__ volatile("" : "+w"(sum))
#else
#define PIN(sum)
#endif

/* In each word, the sum of two unsigned bytes of `a` times two signed ones of `b`. It must
 * fit: x86 saturates it, and the others wrap. */
KILN_INLINE word_vector multiply_bytes(int_vector a, int_vector b) {
#ifdef X86_BUILTIN
    return (word_vector)X86_BUILTIN(pmaddubsw)((byte_vector)a, (byte_vector)b);
#else
    unsigned_word_vector x = (unsigned_word_vector)a;
    word_vector y = (word_vector)b;
    return (word_vector)(x & 255) * (y << 8 >> 8) + (word_vector)(x >> 8) * (y >> 8);
#endif
}

/* In each lane, the sum of two products of words. */
KILN_INLINE int_vector multiply_words(word_vector a, word_vector b) {
#ifdef X86_BUILTIN
    return (int_vector)X86_BUILTIN(pmaddwd)(a, b);
#else
#define WIDE(words) __builtin_convertvector(words, int_vector)
    return WIDE(a.even) * WIDE(b.even) + WIDE(a.odd) * WIDE(b.odd);
#endif
}

/* In each lane, the sum of four unsigned bytes of `a` times four signed ones of `b`. */
KILN_INLINE int_vector multiply_widened_bytes(int_vector a, int_vector b) {
    unsigned_word_vector x = (unsigned_word_vector)a;
    word_vector y = (word_vector)b;
    return multiply_words((word_vector)(x & 255), y << 8 >> 8) +
           multiply_words((word_vector)(x >> 8), y >> 8);
}

/* Whether one instruction does that and adds it to a sum, on some of the target's CPUs or on this
 * one. Python's side is `may_dot` in integers/packing.py. */
#define MAY_DOT (MAY_HAVE_AVX512_VNNI || MAY_HAVE_AVX_VNNI || MAY_HAVE_ASIMDDP)
#define HAS_DOTS (HAS_AVX512_VNNI || HAS_AVX_VNNI || HAS_ASIMDDP)

/* Without i8mm, Arm multiplies only bytes of one signedness. The caller then flips this bit in each
 * byte of `a`, which subtracts as much from it, and adds as much times the sum of `b`. */
#define DOT_FLIP (MAY_HAVE_ASIMDDP && !MAY_HAVE_I8MM ? 128 : 0)

/* That instruction. It needs HAS_DOTS. */
KILN_INLINE int_vector add_byte_dots(int_vector sums, int_vector a, int_vector b) {
#if defined(__AVX512BW__) && LANES == 16
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#elif defined(__AVXVNNI__) && LANES == 8
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
#elif MAY_HAVE_I8MM
    __asm__("usdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
#elif MAY_HAVE_ASIMDDP
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
#else
    return sums + multiply_widened_bytes(a, b);
#endif
}

/* The same for `multiply_words`. */
KILN_INLINE int_vector add_word_dots(int_vector sums, word_vector a, word_vector b) {
#if defined(__AVX512BW__) && LANES == 16
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#elif defined(__AVXVNNI__) && LANES == 8
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
#else
    return sums + multiply_words(a, b);
#endif
}

/* ---- A register of bytes ---- */

#define BYTE_LANES (4 * LANES)

typedef uint8_t byte_lanes __attribute__((ext_vector_type(BYTE_LANES)));
typedef byte_lanes unaligned_bytes __attribute__((aligned(1)));
typedef _Bool byte_set __attribute__((ext_vector_type(BYTE_LANES)));

/* Copies fewer than BYTE_LANES. */
KILN_INLINE void copy_few(uint8_t *to, const uint8_t *from, int64_t count) {
    KILN_UNROLL for (int size = BYTE_LANES / 2; size > 0; size /= 2)
        if (count & size) __builtin_memcpy(to, from, size), to += size, from += size;
}

/* Touches only the first `count` bytes, from 1 to BYTE_LANES. The other lanes are zero. */
KILN_INLINE byte_lanes bytes_load_first(const uint8_t *from, int64_t count) {
    byte_lanes x = 0;
#if defined(__AVX512BW__) && LANES == 16
    return __builtin_masked_load(__builtin_bit_cast(byte_set, ~0ull >> (64 - count)), from, x);
#else
    if (count == BYTE_LANES) return *(const unaligned_bytes *)from;
    copy_few((uint8_t *)&x, from, count);
    return x;
#endif
}

KILN_INLINE void bytes_store_first(uint8_t *to, byte_lanes x, int64_t count) {
#if defined(__AVX512BW__) && LANES == 16
    __builtin_masked_store(__builtin_bit_cast(byte_set, ~0ull >> (64 - count)), x, to);
#else
    if (count == BYTE_LANES)
        *(unaligned_bytes *)to = x;
    else
        copy_few(to, (const uint8_t *)&x, count);
#endif
}

/* LANES bytes, each widened to a lane. */
KILN_INLINE int_vector load_codes(const uint8_t *from) {
    typedef uint8_t codes __attribute__((ext_vector_type(LANES), aligned(1)));
    return __builtin_convertvector(*(const codes *)from, int_vector);
}
