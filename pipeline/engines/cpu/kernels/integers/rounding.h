/* From floats to a register of codes and back, in as few instructions as each CPU allows. */
#pragma once

#include "integers.h"

/* Rounding is one long chain of steps, so this many vectors take each step together. On Zen 5,
 * eight take 2.1 cycles each, and four that clang is left to order take 2.9. */
#define TOGETHER (LANES == 16 ? 8 : 4)

#if (defined(__AVX512BW__) && LANES == 16) || (defined(__AVX2__) && LANES == 8)
#define X86_PACKING
#define IN_ORDER(x) ({ __asm__ volatile("" : "+v"(x)); })
#else
#define IN_ORDER(x) (void)0
#endif

/* Sets each `array[i]`, in order. */
#define IN_STEP(array, value)                                         \
    KILN_UNROLL for (int i = 0; i < sizeof array / sizeof *array; i++) \
        array[i] = (value), IN_ORDER(array[i])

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

/* Rounds to the nearest integer, or at a tie the even one, and adds a zero point. The bounds are at
 * most 255 apart. NaN becomes `least`. */
KILN_INLINE void round_to_bytes(const vector x[TOGETHER], int32_t least, int32_t most,
                                int32_t zero_point, byte_lanes codes[TOGETHER / 4]) {
    int_vector whole[TOGETHER];
#ifdef X86_PACKING
    /* What is too small, or NaN, converts to the least integer, and packing saturates. */
    word_vector words[TOGETHER / 2];
    int_vector mixed[TOGETHER / 4]; /* Packing works within each 16 bytes. */
    IN_STEP(whole, (int_vector)vector_min((float)most, x[i]));
    KILN_UNROLL for (int i = 0; i < TOGETHER; i++)
        __asm__ volatile("vcvtps2dq %0, %0" : "+v"(whole[i]));
    IN_STEP(words, (word_vector)X86_BUILTIN(packssdw)(whole[2 * i], whole[2 * i + 1]));
    IN_STEP(words, __builtin_elementwise_sub_sat(words[i], (word_vector)(int16_t)least));
    IN_STEP(mixed, (int_vector)X86_BUILTIN(packuswb)(words[2 * i], words[2 * i + 1]));
#if LANES == 8
    IN_STEP(mixed, mixed[i].s04152637);
#else
    IN_STEP(mixed, mixed[i].s048c159d26ae37bf);
#endif
    KILN_UNROLL for (int i = 0; i < TOGETHER / 4; i++)
        codes[i] = (byte_lanes)mixed[i] + (uint8_t)(least + zero_point);
#else
    typedef int32_t all_lanes __attribute__((ext_vector_type(BYTE_LANES)));
    IN_STEP(whole, (int_vector)(vector_min(most, vector_max(x[i], least)) + ROUNDING_SHIFT));
    KILN_UNROLL for (int i = 0; i < TOGETHER / 4; i++) {
        all_lanes four;
        __builtin_memcpy(&four, whole + 4 * i, sizeof four);
        codes[i] = __builtin_convertvector(four, byte_lanes) + (uint8_t)zero_point;
    }
#endif
}

/* Returns a table of 256 as `look_up` reads it, which may be a copy in `room`. */
KILN_INLINE const uint8_t *prepared_table(const uint8_t *table, uint8_t room[256]) {
#if defined(__AVX2__) && LANES == 8
    typedef uint8_t part __attribute__((ext_vector_type(16), aligned(1)));
    const part *parts = (const part *)table;
    EACH(i, 16) ((part *)room)[i] = i % 8 ? parts[i] ^ parts[i - 1] : parts[i];
    return room;
#else
    return table;
#endif
}

/* Each byte's entry in a prepared table. */
KILN_INLINE byte_lanes look_up(const uint8_t *table, byte_lanes codes) {
#if defined(__AVX512BW__) && LANES == 16
    /* Half of the table fits one permutation, of bytes or else of words. */
    const unaligned_bytes *parts = (const unaligned_bytes *)table;
    if (HAS_AVX512VBMI) {
        byte_lanes low = codes, high = codes;
        __asm__("vpermi2b %2, %1, %0" : "+v"(low) : "v"(parts[0]), "v"(parts[1]));
        __asm__("vpermi2b %2, %1, %0" : "+v"(high) : "v"(parts[2]), "v"(parts[3]));
        return codes > (uint8_t)127 ? high : low;
    }
    unsigned_word_vector halves[2];
    KILN_UNROLL for (int odd = 0; odd < 2; odd++) {
        const unsigned_word_vector index = (unsigned_word_vector)codes >> (uint16_t)(8 * odd);
        const word_vector pair = (word_vector)(index >> 1);
        const word_vector low = __builtin_ia32_vpermi2varhi512(parts[0], pair, parts[1]);
        const word_vector high = __builtin_ia32_vpermi2varhi512(parts[2], pair, parts[3]);
        const unsigned_word_vector both = (unsigned_word_vector)((index & 128) != 0 ? high : low);
        halves[odd] = both >> (index << 3 & 8);
    }
    return (byte_lanes)((halves[0] & 255) | halves[1] << 8);
#elif defined(__AVX2__) && LANES == 8
    /* A shuffle looks in 16 entries, and gives 0 for a negative index. So an index that falls by 16
     * meets each part of its half up to its own, and their differences add up to its entry. */
    typedef int32_t entries __attribute__((ext_vector_type(4), aligned(1)));
    byte_lanes index = codes & (uint8_t)127, found[2] = {};
    EACH(part, 8) {
        EACH(half, 2) {
            const int_vector twice = ((const entries *)table)[8 * half + part].s01230123;
            found[half] ^= (byte_lanes)X86_BUILTIN(pshufb)((byte_vector)twice, (byte_vector)index);
            IN_ORDER(found[half]);
        }
        index -= (uint8_t)16, IN_ORDER(index);
    }
    return codes > (uint8_t)127 ? found[1] : found[0];
#elif defined(__aarch64__) && LANES == 4
    /* TBX looks in four consecutive registers, and keeps a lane whose index is past them. */
    byte_lanes found = 0;
    KILN_UNROLL for (int part = 0; part < 4; part++, codes -= (uint8_t)64) {
        const uint8_t(*quarter)[64] = (const uint8_t(*)[64])table + part;
        __asm__("ld1 {v28.16b-v31.16b}, [%2]\n tbx %0.16b, {v28.16b-v31.16b}, %1.16b"
                : "+w"(found)
                : "w"(codes), "r"(quarter), "m"(*quarter)
                : "v28", "v29", "v30", "v31");
    }
    return found;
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
