/* A strip is a column of tiles that share one block of the right operand, which therefore stays
 * in the first-level cache. Every product of plain arithmetic is cut into strips. */
#ifndef KILN_STRIP_H
#define KILN_STRIP_H

#include "gemm.h"
#include "tile.h"

/* The deepest block: 16 KB, half of a first-level cache. */
#define BLOCK_DEPTH (PANEL <= 16 ? 256 : 128)
/* Over a microsecond of work, which pays for handing it to a thread. */
#define ITEM_PRODUCTS 65536

typedef struct {
    int64_t row, rows, column, columns; /* Its place in the result. */
    const float *a;                     /* At its first row and its first step. */
    int64_t a_stride;
    float *c; /* At its first row and column. */
    int64_t c_stride;
    const float *block; /* [panels][depth][PANEL] */
    int64_t depth;
    int continues, finishes; /* Whether other blocks came before, and whether none comes after. */
    const float *column_scales;
    const kiln_epilogue *epilogue; /* A light one. */
    const char *ahead; /* What to prefetch meanwhile; it need not exist. */
    int64_t ahead_bytes;
} kiln_strip;

void kiln_strip_multiply(const kiln_strip *);

/* Computes a block of a GEMM's result in plain arithmetic. `column` starts a panel. */
void kiln_gemm_block(const kiln_gemm_arguments *, int64_t row, int64_t rows, int64_t column,
                     int64_t columns);

/* Returns `steps` rows of packed weights in fp32, using `buffer` if they are stored otherwise.
 * `start` counts such rows from the beginning of the first panel. */
const float *kiln_gemm_weights(const kiln_gemm_arguments *, int64_t start, int64_t steps,
                               float *buffer);

KILN_INLINE int64_t storage_bytes(kiln_storage storage) {
    return storage == KILN_FP32 ? 4 : storage == KILN_INT8 ? 1 : 2;
}

/* The size of the equal parts, each a multiple of `unit`, that cut `total` into few enough. */
KILN_INLINE int64_t even_part(int64_t total, int64_t most, int64_t unit) {
    int64_t parts = kiln_max(1, kiln_divide_up(total, most));
    return kiln_max(unit, kiln_round_up(kiln_divide_up(total, parts), unit));
}

#endif
