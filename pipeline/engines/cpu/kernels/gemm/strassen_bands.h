/* The rows' side of strassen.c: A is scaled, combined and packed, and C is put together. */
#pragma once

#include "gemm.h"
#include "strip.h"

#define PRODUCTS 7
#define LINE_SUMS (PRODUCTS * PANEL)
#define WIDTH (2 * PANEL) /* Of the results that are made together. */
#define MOST_LINES 160    /* In a band. */
#define STEP 8            /* The depth of one round of a tile's loop. */
/* A block of weights may be so deep where that leaves one chunk, which saved 3% on Zen 5. */
#define MOST_BLOCK_DEPTH (PANEL <= 16 ? 256 : 192)

/* Winograd's inner product takes a pair of steps in one multiplication and two more additions:
 *
 *     a b + c d = (a + d)(c + b) - a c - b d
 *
 * The excess, a c and b d, is summed once for each line and each column. In every two STEPs, the
 * first PAIRS steps of one are paired with those of the other: that loads Zen 4's multipliers and
 * adders evenly. Every other pair is negated, lest the excess of positive rows dwarf their sums.
 */
#define MAY_PAIR MAY_HAVE_SPARE_ADDERS
#define PAIRS 5
#define PAIR_SIGN(k) ((k) >= PAIRS ? 0.0f : (k) % 2 ? -1.0f : 1.0f)

/* The two neighbouring rows of A that make one row of each product's left operand. */
typedef struct {
    int64_t row, rows; /* A batch item may end with one, and a band with none. */
    float scales[2];   /* What each was divided by; negative if it takes no part. */
    float excess[PRODUCTS];
    float peak; /* How large the excess gets on the way. */
} line;

/* A band is the lines that meet a block of weights while it is in the first-level cache. */
typedef struct {
    const kiln_gemm_arguments *gemm;
    int64_t item_lines, lines;        /* In a batch item, and in all. */
    int64_t band_lines, tiles;        /* In a band. */
    int64_t tile_lines, taller_tiles; /* So many of the first tiles have one line more. */
    int64_t block_depth;              /* A chunk of the depth is two blocks. */
    int64_t item_columns, across;     /* Of a work item, and how many of those a band has. */
    int pairs;                        /* Whether steps are paired. */
    char *excluded;                   /* For each row, from strassen_guard.h. */
    char *workspaces;                 /* One for each thread. */
    int64_t workspace_bytes;
} strassen_plan;

/* How much of a block is taken in rounds with pairs. */
KILN_INLINE int64_t paired_depth(const strassen_plan *p, int64_t depth) {
    return MAY_PAIR && p->pairs ? depth & -(2 * STEP) : 0;
}

/* The room for one product's left operand. */
KILN_INLINE int64_t product_floats(const strassen_plan *p, int64_t depth) {
    return odd_lines(p->band_lines * depth);
}

/* The first row of a line, or the number of rows if it is past the last. */
KILN_INLINE int64_t line_row(const strassen_plan *p, int64_t number) {
    if (number >= p->lines) return p->gemm->rows;
    return number / p->item_lines * p->gemm->item_rows + number % p->item_lines * 2;
}

/* The row after a band's last. */
KILN_INLINE int64_t band_end(const strassen_plan *p, const line *lines) {
    return lines[p->band_lines - 1].row + lines[p->band_lines - 1].rows;
}

/* Describes a band's lines, and packs them as [chunk][product][tile][step][line][STEP]. */
void kiln_strassen_pack(const strassen_plan *, int64_t band, line *, float *packed);

/* Stores WIDTH columns of a band's results, given the products' sums as [line][product][PANEL].
 * One more line holds the columns' excess. `spare` has room for `spare_floats`. */
void kiln_strassen_finish(const strassen_plan *, const line *, const float *sums, int64_t column,
                          float *spare);

KILN_INLINE int64_t spare_floats(const strassen_plan *p) {
    return TILE_ROWS * odd_lines(p->gemm->depth);
}
