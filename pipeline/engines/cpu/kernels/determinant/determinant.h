/* Determinants, by Gaussian elimination with partial pivoting. */
#pragma once

#include "kiln.h"

typedef struct {
    int64_t count, order;
    const double *matrices; /* [count][order][order] */
    double *determinants;
} kiln_determinant_arguments;

kiln_status kiln_determinant(const kiln_context *, const kiln_determinant_arguments *);
