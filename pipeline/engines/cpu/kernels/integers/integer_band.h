/* The integer micro-kernel: a band of rows of unsigned bytes, times one panel of constant signed
 * weights, summed exactly in 32 bits. Products and convolutions both run on it:
 *
 *     describe the band; kiln_band_open(); kiln_band_multiply() for each panel; kiln_band_close();
 *
 * A step is four adjacent bytes of a row. Opening a band chooses the method, which may copy the
 * rows into a layout of its own. packing.py makes the weights.
 */
#pragma once

#include "tile.h"

#define BAND_ROWS 128 /* At most. */

/* How a panel's products are summed. The last three ways cannot saturate, whatever the weights. */
typedef enum {
    KILN_DOUBLE_STEPS, /* Like the next, but every two steps are added in 16 bits. */
    KILN_BYTE_STEPS,   /* A step is four adjacent elements of the depth. */
    KILN_SAFE_STEPS,   /* The same, with bounds for integer_short.h, in every panel. */
    KILN_WORD_STEPS,   /* A step is two. If one panel has such steps, all do. */
    KILN_FULL_STEPS,   /* A step is four, of any size. For dot products, or integer_short.h. */
    KILN_LONG_STEPS,   /* A step is eight, of any size. Only in integer_arm.h, and always there. */
} kiln_integer_steps;

/* What integer_short.h knows of four steps of a panel. */
typedef struct {
    uint16_t norm;           /* The largest of any 16-bit lane's weights. */
    uint16_t one_sided_norm; /* The same of its positive or its negative ones. */
    uint16_t top;            /* The largest byte that no two of the weights can saturate on. */
} kiln_stage_bounds;

/* A step's weights are [PANEL][element]. Each panel has the steps of a depth that is padded to a
 * multiple of 8, or 16 for integer_short.h, and then its repeats: what was too large to fit. */
typedef struct {
    const int8_t *weights;
    const int32_t *repeat_starts; /* Where each panel's repeats start, and the last one's end. */
    const int32_t *repeats;       /* The number of each repeated step. */
    const uint8_t *step_kinds;    /* A kiln_integer_steps for each panel. */
    const int32_t *column_sums;   /* In whole panels. */
    const kiln_stage_bounds *stage_bounds; /* [panel][stage] */
} kiln_integer_matrix;

/* Row r is `runs` runs of `run_steps` steps each, which start at `a + places[r] + offsets[run]`. */
typedef struct {
    const kiln_integer_matrix *b;
    int64_t runs, run_steps;
    const int64_t *offsets;
    const uint8_t *a;
    const int64_t *places;
    int64_t rows;
    char *scratch; /* Aligned, and of kiln_band_bytes(). */
    int32_t on_tiles;
    uint8_t zero_point; /* What the bytes lie around. It changes the time, and never the sums. */
} integer_band;

/* A panel of which at most LANES columns are wanted costs less, and its sums lie closer. */
KILN_INLINE int band_vectors(int64_t columns) { return columns <= LANES ? 1 : TILE_VECTORS; }

/* Room for the sums of any band. */
typedef struct {
    _Alignas(KILN_ALIGNMENT) int32_t at[BAND_ROWS * PANEL];
} band_sums;

/* The scratch that a band of these weights, runs and rows needs, in whole cache lines. */
int64_t kiln_band_bytes(const integer_band *);

/* Into how many shares to cut the panels, so that threads get even work out of so many bands. */
int64_t kiln_band_shares(const integer_band *, int64_t bands, int64_t threads);

void kiln_band_open(integer_band *);

/* Fills `sums[row][vectors * LANES]`. Each column's sums begin with its entry in `starts`. */
void kiln_band_multiply(const integer_band *, int64_t panel, int vectors, const int32_t *starts,
                        band_sums *sums);

void kiln_band_close(const integer_band *);
