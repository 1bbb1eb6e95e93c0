/* The left operand of gemm_fast.c: scaled, combined and packed. */
#ifndef KILN_BANDS_H
#define KILN_BANDS_H

#include "strip.h"

#define HEIGHT (TILE_ROWS - 1) /* Pairing needs the registers of one row. */
#define STEP 8                 /* The depth of one round of the tile's loop. */
#define HEADER 16              /* Floats before a packed tile; they hold each row's sum of a0 a1. */

/* One row of a product's left operand, made from one row of A or, for Strassen, two. */
typedef struct {
    int64_t rows[2]; /* Negative if absent. */
    float scales[2]; /* What the row was divided by; negative if it takes no part. */
} line;

/* A band is the lines that meet a block of weights while it is in the first-level cache. Its
 * first line is zero, so its products are the sums of b0 b1. A round packs some bands, then
 * multiplies them. */
typedef struct {
    const kiln_gemm_arguments *gemm;
    int paired, strassen;
    int64_t item_rows, item_lines, lines;
    int64_t tiles, block_depth, band_floats, thread_floats;
    int64_t round, rounds; /* A round's bands lie `rounds` apart, so a thread keeps its rows. */
    line *line_table;   /* [band][tiles * HEIGHT] */
    float *packed;      /* [band][chunk][product][tile]: a header, then [step][HEIGHT][STEP]. */
    float *workspaces;  /* One for each thread. */
} plan;

/* Packs one tile of a round. It is a `kiln_work` on the plan. */
void kiln_pack_band_tile(const void *arguments, int64_t item, int32_t thread);

#endif
