/* A strip is a column of tiles that share one block of the right operand, which therefore stays
 * in the first-level cache. gemm.c and matmul.c cut their products into strips. */
#pragma once

#include "tile.h"

/* The deepest block: 16 KB, half of a first-level cache. */
#define BLOCK_DEPTH (PANEL <= 16 ? 256 : 128)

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
