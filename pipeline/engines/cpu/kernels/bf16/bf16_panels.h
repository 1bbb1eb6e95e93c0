/* Rounds and packs a right operand of bf16_block.h that is known only at run time. */
#pragma once

#include "bf16_block.h"

typedef struct {
    const void *data;
    int narrow;
    int64_t depth, columns;
    int64_t stride; /* From step to step, or if it lies by column, from column to column. */
} bf16_matrix;

/* For a matrix whose steps each lie in one run. */
void kiln_bf16_pack_by_step(bf16 *panels, const bf16_matrix *);

/* For one whose columns do. `spare` has room for BF16_PANEL rows of `bf16_row_stride`. */
void kiln_bf16_pack_by_column(bf16 *panels, const bf16_matrix *, bf16 *spare);
