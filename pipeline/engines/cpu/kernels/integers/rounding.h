/* From floats to a register of codes and back, in as few instructions as each CPU allows. */
#pragma once

#include "integers.h"

KILN_INLINE vector to_floats(int_vector x) { return __builtin_convertvector(x, vector); }

/* The values of the first `count` bytes, and then zeros. Any count will do. */
KILN_INLINE vector load_first_codes(const uint8_t *from, int64_t count) {
    typedef uint8_t codes __attribute__((ext_vector_type(LANES)));
    codes x = 0;
#if defined(__AVX512BW__) && LANES == 16
    x = __builtin_masked_load(__builtin_convertvector(first_lanes(count), lane_set), from, x);
#else
    if (count >= LANES) return to_floats(load_codes(from));
    copy_few((uint8_t *)&x, from, kiln_max(count, 0) % LANES);
#endif
    return __builtin_convertvector(x, vector);
}

/* The nearest integer, or at a tie the even one. The bounds are integers. NaN becomes `least`. */
KILN_INLINE vector round_between(vector x, float least, float most) {
    return __builtin_elementwise_roundeven(vector_min(most, vector_max(x, least)));
}

/* The same for four vectors, plus a zero point, as bytes. The bounds are at most 255 apart. */
KILN_INLINE byte_lanes round_to_bytes(const vector x[4], int32_t least, int32_t most,
                                      int32_t zero_point) {
    int_vector whole[4];
#if defined(X86_BUILTIN) && LANES > 4
    /* What is too small, or NaN, converts to the least integer, and packing saturates. */
    KILN_UNROLL for (int i = 0; i < 4; i++)
        __asm__("vcvtps2dq %1, %0" : "=v"(whole[i]) : "v"(vector_min((float)most, x[i])));
    word_vector words[2];
    KILN_UNROLL for (int i = 0; i < 2; i++) {
        words[i] = (word_vector)X86_BUILTIN(packssdw)(whole[2 * i], whole[2 * i + 1]);
        words[i] = __builtin_elementwise_sub_sat(words[i], (word_vector)(int16_t)least);
    }
    /* Packing works within each 16 bytes. */
    const int_vector mixed = (int_vector)X86_BUILTIN(packuswb)(words[0], words[1]);
#if LANES == 8
    const int_vector sorted = mixed.s04152637;
#else
    const int_vector sorted = mixed.s048c159d26ae37bf;
#endif
    return (byte_lanes)sorted + (uint8_t)(least + zero_point);
#else
    typedef int32_t all_lanes __attribute__((ext_vector_type(BYTE_LANES)));
    KILN_UNROLL for (int i = 0; i < 4; i++)
        whole[i] = (int_vector)(vector_min((float)most, vector_max(x[i], (float)least)) + ROUNDING_SHIFT);
    return __builtin_convertvector(__builtin_bit_cast(all_lanes, whole), byte_lanes) +
           (uint8_t)zero_point;
#endif
}

/* Each byte's entry in a table of 256. */
KILN_INLINE byte_lanes look_up(const uint8_t *table, byte_lanes codes) {
#if defined(__AVX512BW__) && LANES == 16
    /* Taken as words, half of the table fits one permutation. */
    const unaligned_bytes *parts = (const unaligned_bytes *)table;
    unsigned_word_vector halves[2];
    KILN_UNROLL for (int odd = 0; odd < 2; odd++) {
        const unsigned_word_vector index = (unsigned_word_vector)codes >> (uint16_t)(8 * odd);
        const word_vector pair = (word_vector)(index >> 1);
        const word_vector low = __builtin_ia32_vpermi2varhi512(parts[0], pair, parts[1]);
        const word_vector high = __builtin_ia32_vpermi2varhi512(parts[2], pair, parts[3]);
        const unsigned_word_vector both = (unsigned_word_vector)((index & 128) != 0 ? high : low);
        halves[odd] = odd ? ((index & 1) != 0 ? both : both << 8) : ((index & 1) != 0 ? both >> 8 : both);
    }
    return (byte_lanes)((halves[0] & 0x00FF) | (halves[1] & 0xFF00));
#else
    _Alignas(byte_lanes) uint8_t each[BYTE_LANES];
    *(byte_lanes *)each = codes;
    KILN_SCALAR for (int i = 0; i < BYTE_LANES; i++) each[i] = table[each[i]];
    return *(byte_lanes *)each;
#endif
}

/* Cuts a register into parts of `width` bytes, and stores the first `count` bytes of one. */
KILN_INLINE void store_part(uint8_t *to, byte_lanes codes, int part, int width, int64_t count) {
    const uint8_t *from = (const uint8_t *)&codes + part * width;
    if (__builtin_constant_p(count)) {
        __builtin_memcpy(to, from, count);
        return;
    }
#if defined(__AVX512BW__) && LANES == 16
    typedef uint8_t half __attribute__((ext_vector_type(32)));
    typedef _Bool half_set __attribute__((ext_vector_type(32)));
    half x = 0;
    __builtin_memcpy(&x, from, width);
    __builtin_masked_store(__builtin_bit_cast(half_set, (1u << count) - 1), x, to);
#else
    copy_few(to, from, count & (width - 1));
#endif
}
