/* Products of bytes and of 16-bit words, summed into the lanes of a vector. */
#pragma once

#include "vector.h"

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

/* The same added to `sums`. With AVX-512 it needs HAS_AVX512_VNNI. */
KILN_INLINE int_vector add_byte_dots(int_vector sums, int_vector a, int_vector b) {
#if defined(__AVX512BW__) && LANES == 16
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#else
    return sums + multiply_widened_bytes(a, b);
#endif
}
