/* Takes each row down every decision tree, and combines the votes of the leaves that it reaches. */
#pragma once

#include "kiln.h"

/* Branches are numbered from 0, and leaves from -1 down. A leaf leads to itself. */
typedef struct {
    double threshold;
    int64_t feature;
    int32_t next[4]; /* If the feature is less, equal, NaN and greater. */
} kiln_tree_node;

typedef struct {
    int64_t rows, features, trees, leaves, targets;
    enum { KILN_SUM, KILN_LEAST, KILN_MOST } aggregate;
    const double *x;
    const int32_t *roots;
    const kiln_tree_node *nodes; /* From the last leaf to the last branch. */
    const int32_t *vote_starts; /* Where each leaf's votes start, and the last one's end. */
    const int32_t *vote_targets;
    const double *vote_weights;
    double *scores; /* [rows][targets], and 0 where nothing voted. */
    uint8_t *voted;
} kiln_forest_arguments;

kiln_status kiln_forest(const kiln_context *, const kiln_forest_arguments *);
