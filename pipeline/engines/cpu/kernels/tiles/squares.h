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

/* A load that keeps its place among volatile instructions, or clang would load a whole step first
 * and spill the sums. Nor is it merged into an LDP, for which Neoverse V2's model in LLVM dispatches
 * three operations where two loads take two. */
KILN_INLINE int_vector load_in_order(const void *from, int64_t index) {
    return ((const volatile unaligned_ints *)from)[index];
}

/* Lets one index serve all rows. Where clang can see it grow, it moves a pointer for each. */
#define ONE_INDEX(index) __asm__("" : "+r"(index))

/* Adds one step to the squares of `pairs` pairs of rows. `columns` is its [column][8 bytes]. */
#define ADD_SQUARES(instruction, pairs, vectors, sums, rows, columns)                             \
    EACH(v, vectors) {                                                                            \
        int_vector two_each[2];                                                                   \
        EACH(i, 2) two_each[i] = load_in_order(columns, 2 * v + i);                               \
        EACH(i, 2) EACH(p, pairs) {                                                               \
            __asm__ volatile(instruction : "+w"(sums[p][2 * v + i])                               \
                                         : "w"(rows[p]), "w"(two_each[i]));                       \
        }                                                                                         \
    }
