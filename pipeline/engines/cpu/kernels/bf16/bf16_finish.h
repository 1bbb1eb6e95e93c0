/* Takes a block of sums, which is still in the first-level cache, to its place in the result. */
#pragma once

#include "bf16_block.h"
#include "epilogue.h"

#define GATE_PIECES 32

/* GELU or SiLU as a table, which gates.py makes for CPUs that can look it up in registers. */
typedef struct {
    float terms[3][GATE_PIECES]; /* Of each piece's parabola, from the constant one on. */
    float width;                 /* Of a piece. Piece n has its middle at n times this. */
} bf16_gate;

typedef struct {
    void *data;
    int64_t stride;
    const float *scales; /* Null, or a factor for each column's sums. */
    kiln_epilogue epilogue;
    int32_t is_narrow, residual_is_narrow;
    const bf16_gate *gate; /* If not null, it stands for the epilogue's activation. */
} bf16_result;

/* The largest block. A strip is as much of the right operand as it takes. */
#define BLOCK_ROWS 64
#define STRIP_PANELS 4
#define STRIP_COLUMNS (STRIP_PANELS * BF16_PANEL)
#define BF16_MOST_SUMS (BLOCK_ROWS * STRIP_COLUMNS)

typedef struct {
    const float *data;
    int64_t stride;
    int64_t row, rows, column, columns; /* Their place in the result. */
    int64_t rows_to_next, columns_to_next; /* The block whose result and residual to prefetch. */
} bf16_sums;

void kiln_bf16_finish(const bf16_result *, const bf16_sums *);
