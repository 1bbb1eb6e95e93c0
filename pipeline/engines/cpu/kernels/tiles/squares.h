/* Arm's matrix instructions, and the tile of sums that they work on.
 *
 * One operand is eight bytes from each of two rows, and the other is eight bytes from each of two
 * columns. The result is a *square* of 2 x 2 sums, row by row.
 */
#pragma once

#include "integers.h"
#include "tile.h"

#define TILE_PAIRS (TILE_ROWS / 2) /* Of rows. */
#define PAIR_REGISTERS (2 * TILE_VECTORS)

/* The sums of a pair of rows: a square for every two columns, or else each row's vectors. */
typedef int_vector pair_sums[PAIR_REGISTERS];
typedef uint64_t two_halves __attribute__((ext_vector_type(2), aligned(1)));

KILN_INLINE int_vector low_halves(int_vector x, int_vector y) {
    return (int_vector)__builtin_shufflevector((two_halves)x, (two_halves)y, 0, 2);
}

KILN_INLINE int_vector high_halves(int_vector x, int_vector y) {
    return (int_vector)__builtin_shufflevector((two_halves)x, (two_halves)y, 1, 3);
}

/* Vector `v` of the upper or the lower row, from squares. */
KILN_INLINE int_vector row_of_squares(const pair_sums squares, int lower, int v) {
    const int_vector left = squares[2 * v], right = squares[2 * v + 1];
    return lower ? high_halves(left, right) : low_halves(left, right);
}

/* Adds one step to the squares of `pairs` pairs of rows. `columns` is the step's [column][8 bytes].
 * The instructions are volatile, or clang would load all the columns first and spill the sums. */
#define ADD_SQUARES(instruction, pairs, vectors, sums, rows, columns)      \
    EACH(v, vectors) {                                                     \
        const unaligned_ints *at = (const unaligned_ints *)(columns);      \
        const int_vector right[2] = {at[2 * v], at[2 * v + 1]};            \
        EACH(i, 2) EACH(p, pairs) {                                        \
            __asm__ volatile(instruction                                   \
                             : "+w"(sums[p][2 * v + i])                    \
                             : "w"(rows[p]), "w"(right[i]));               \
        }                                                                  \
    }
