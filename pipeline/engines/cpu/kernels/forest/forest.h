/* Takes each row down every decision tree, and combines the votes of the leaves that it reaches. */
#pragma once

#include "kiln.h"

typedef struct {
    int32_t feature;
    int32_t outcomes; /* Bits for those that count as true: less, equal, greater, and NaN. */
    int32_t next[2];  /* If false and if true: a branch's number, or the complement of a leaf's. */
} kiln_branch;

typedef struct {
    int64_t rows, features, trees, targets;
    enum { KILN_SUM, KILN_LEAST, KILN_MOST } aggregate;
    const double *x;
    const int32_t *roots;
    const kiln_branch *branches;
    const double *thresholds;
    const int32_t *vote_starts; /* Where each leaf's votes start, and the last one's end. */
    const int32_t *vote_targets;
    const double *vote_weights;
    double *scores; /* [rows][targets], and 0 where nothing voted. */
    uint8_t *voted;
} kiln_forest_arguments;

kiln_status kiln_forest(const kiln_context *, const kiln_forest_arguments *);
