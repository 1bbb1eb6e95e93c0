#include "forest.h"

/* So many walks go on side by side, which hides the latency of each one's loads. */
enum { WALKS = 8, ROWS_PER_SHARE = 32 };

static inline int32_t descend(const kiln_forest_arguments *a, const double *x, int32_t at) {
    const kiln_tree_node *node = &(a->nodes + a->leaves)[at];
    double value = x[node->feature], threshold = node->threshold;
    return node->next[(value >= threshold) + 2 * !(value <= threshold)];
}

static inline void count_votes(const kiln_forest_arguments *a, int64_t row, int32_t leaf) {
    for (int32_t vote = a->vote_starts[leaf]; vote < a->vote_starts[leaf + 1]; vote++) {
        int64_t at = row * a->targets + a->vote_targets[vote];
        double weight = a->vote_weights[vote];
        if (a->aggregate == KILN_SUM) a->scores[at] += weight;
        else if (!a->voted[at] || (weight < a->scores[at]) == (a->aggregate == KILN_LEAST))
            a->scores[at] = weight;
        a->voted[at] = 1;
    }
}

static inline void walk_trees(const kiln_forest_arguments *a, int64_t row, int64_t first_tree) {
    const double *x = a->x + row * a->features;
    int32_t at[WALKS], count = a->trees - first_tree < WALKS ? a->trees - first_tree : WALKS;
    int32_t all = -1; /* Negative once every walk is at a leaf. */
    for (int n = 0; n < WALKS; n++) all &= at[n] = n < count ? a->roots[first_tree + n] : -1;
    while (all >= 0) {
        all = -1;
        for (int n = 0; n < WALKS; n++) all &= at[n] = descend(a, x, at[n]);
    }
    for (int n = 0; n < count; n++) count_votes(a, row, ~at[n]);
}

static void score_rows(const void *arguments, int64_t share, int32_t thread) {
    /* A copy, whose fields the stores to `voted` cannot be thought to change. */
    const kiln_forest_arguments own = *(const kiln_forest_arguments *)arguments, *a = &own;
    int64_t first = share * ROWS_PER_SHARE;
    int64_t end = first + ROWS_PER_SHARE < a->rows ? first + ROWS_PER_SHARE : a->rows;
    for (int64_t at = first * a->targets; at < end * a->targets; at++)
        a->scores[at] = a->voted[at] = 0;
    for (int64_t tree = 0; tree < a->trees; tree += WALKS)
        for (int64_t row = first; row < end; row++) walk_trees(a, row, tree);
}

kiln_status kiln_forest(const kiln_context *context, const kiln_forest_arguments *a) {
    kiln_parallel_for(context, score_rows, a, (a->rows + ROWS_PER_SHARE - 1) / ROWS_PER_SHARE);
    return KILN_OK;
}
