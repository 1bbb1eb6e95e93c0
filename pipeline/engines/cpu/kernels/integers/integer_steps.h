/* The ways in which a tile of integer_band.c takes steps along the depth.
 *
 * Without VNNI, x86 multiplies bytes fastest with an instruction that adds each two products in 16
 * bits, and saturates. The packer splits any weights that could make it do so, so the sums are
 * exact. Where the weights are small enough, two steps are added in 16 bits before they are
 * widened. Where too many would be split, both operands are widened first. Most large layers take
 * integer_short.h instead, and only their repeats run here.
 */
#pragma once

#include "integer_band.h"
#include "integers.h"

/* Where the CPU may have dot products a panel has DOUBLE or FULL steps. They take either. */
#define DOT_STEPS (KILN_LONG_STEPS + 1)

typedef int32_t step __attribute__((aligned(1))); /* Four bytes or two words, unsigned. */
typedef int8_t narrow_words __attribute__((ext_vector_type(2 * LANES), aligned(1)));
typedef int_vector tile_sums[TILE_ROWS][TILE_VECTORS];

/* Products of bytes need registers of their own, which only AVX-512 has to spare. */
KILN_INLINE int tile_rows(int kind) {
    return kind == KILN_WORD_STEPS || MAY_DOT ? TILE_ROWS : TILE_ROWS - 2;
}

/* The bytes of one step's weights. */
KILN_INLINE int64_t step_size(int kind) { return kind == KILN_WORD_STEPS ? 2 * PANEL : 4 * PANEL; }

KILN_INLINE int_vector broadcast_step(const uint8_t *from) {
#if defined(__AVX512F__) && LANES == 16
    return (int_vector)vector_broadcast((const float *)from);
#else
    return *(const step *)from;
#endif
}

KILN_INLINE int_vector add_products(int kind, int_vector sums, int_vector a, word_vector b) {
    switch (kind) {
    case KILN_WORD_STEPS: return sums + multiply_words((word_vector)a, b);
    case KILN_FULL_STEPS: return sums + multiply_widened_bytes(a, (int_vector)b);
    case DOT_STEPS: return add_byte_dots(sums, a, (int_vector)b);
    default: return sums + multiply_words(multiply_bytes(a, (int_vector)b), 1);
    }
}

/* Takes the step that lies `offset` bytes into each row. */
KILN_INLINE void run_step(int kind, int rows, int vectors, tile_sums sums, const uint8_t **a,
                          int64_t offset, const int8_t *weights) {
    word_vector b[TILE_VECTORS];
    EACH(v, vectors) {
        b[v] = kind == KILN_WORD_STEPS
                   ? __builtin_convertvector(((const narrow_words *)weights)[v], word_vector)
                   : (word_vector)((const unaligned_ints *)weights)[v];
    }
    EACH(r, rows) {
        const int_vector left = broadcast_step(a[r] + offset);
        EACH(v, vectors) {
            sums[r][v] = add_products(kind, sums[r][v], left, b[v]);
            PIN(sums[r][v]);
        }
    }
}

KILN_INLINE void run_double_row(int vectors, int_vector *sums, int_vector left[2],
                                int_vector b[][TILE_VECTORS]) {
#if defined(__AVX2__) && LANES == 8 && TILE_VECTORS == 2
    if (vectors == 2) {
        /* Every register is in use. Of seven orders this was fastest on Zen 3, by up to 6%. */
        static const word_vector ones = 1;
        int_vector x, y;
        __asm__ volatile("vpmaddubsw %6, %2, %4; vpmaddubsw %8, %3, %5; vpaddw %5, %4, %4;"
                         "vpmaddubsw %7, %2, %2; vpmaddubsw %9, %3, %3; vpmaddwd %10, %4, %4;"
                         "vpaddw %3, %2, %2; vpaddd %4, %0, %0;"
                         "vpmaddwd %10, %2, %2; vpaddd %2, %1, %1"
                         : "+x"(sums[0]), "+x"(sums[1]), "+x"(left[0]), "+x"(left[1]), "=&x"(x),
                           "=&x"(y)
                         : "x"(b[0][0]), "x"(b[0][1]), "x"(b[1][0]), "x"(b[1][1]), "m"(ones));
        return;
    }
#endif
    EACH(v, vectors) {
        word_vector words = multiply_bytes(left[0], b[0][v]) + multiply_bytes(left[1], b[1][v]);
        sums[v] += multiply_words(words, 1);
    }
}

KILN_INLINE void run_double_step(int rows, int vectors, tile_sums sums, const uint8_t **a,
                                 int64_t first, int64_t second, const int8_t *weights) {
    int_vector b[2][TILE_VECTORS];
    TILE_EACH(2, u, v) b[u][v] = ((const unaligned_ints *)weights)[u * TILE_VECTORS + v];
    EACH(r, rows) {
        int_vector left[2] = {broadcast_step(a[r] + first), broadcast_step(a[r] + second)};
        run_double_row(vectors, sums[r], left, b);
    }
}
