/* C = epilogue(A B) by split.h. It splits the vector kernels' own panels as it uses them, so one
 * file serves CPUs with the tile unit and without. */
#pragma once

#include "split.h"

/* Returns `depth` terms, from term `first` on, of a row of A or of a panel of B. If they are not
 * stored as adjacent floats, it puts them in `buffer`. */
typedef const float *kiln_split_reader(const void *source, int64_t row_or_panel, int64_t first,
                                       int64_t depth, float *buffer);

typedef struct {
    int64_t rows, depth, columns;
    int32_t parts; /* 2 or 3; with 0 it never pays. */
    const void *source;
    kiln_split_reader *read_row, *read_panel;
    const float *column_scales; /* Null, or one for each column of the panels. */
    float *c;
    int64_t c_stride;
    kiln_epilogue epilogue;
} kiln_split_product;

KILN_INLINE float split_cost(const kiln_split_product *p, int64_t rows, int64_t columns) {
    float blocks = kiln_divide_up(rows, SPLIT_ROWS), panels = kiln_divide_up(columns, PANEL);
    float steps = kiln_divide_up(p->depth, SPLIT_STEP);
    float panel = __builtin_fmaxf(blocks * step_cost(p->parts), LEAST_PANEL_COST * p->parts / 3);
    float splitting = blocks * splitting_cost(p->parts);
    return steps * (splitting + panels * panel) + blocks * panels * STORE_COST;
}

/* Whether to take the tiles over a method that costs `rival` times the plain one. The number of
 * threads has no say, so that it changes no result. */
KILN_INLINE int split_beats(const kiln_split_product *p, float rival) {
    if (!MAY_HAVE_AMX_TILE || !p->parts) return 0;
    float plain = (float)p->rows * p->depth * p->columns / (SPLIT_ROWS * SPLIT_STEP * PANEL);
    return split_cost(p, p->rows, p->columns) < __builtin_fminf(rival, WORTHWHILE) * plain &&
           kiln_amx_usable();
}

kiln_status kiln_split_multiply(const kiln_context *, const kiln_split_product *);
