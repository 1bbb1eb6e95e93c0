#include "split_attention.h"
#include "lifting.h"
#include "panel.h"

#if MAY_HAVE_AMX_TILE

/* A weight of 2^-126 that is raised to 2^-62 loses no part, nor does its product with V. */
#define WEIGHT_SCALE power_of_two(64 - LIFT)

/* The block's `split` holds K, then the transpose of V, and then one panel. */
KILN_INLINE int64_t split_bytes(int parts, int64_t rows, int64_t depth) {
    int64_t steps = kiln_divide_up(rows, SPLIT_ROWS) * kiln_divide_up(depth, SPLIT_STEP);
    return steps * parts * PART_BYTES;
}

KILN_INLINE char *split_values(const kiln_attention_arguments *a, const key_block *b) {
    return b->split + split_bytes(a->split_parts, b->count, a->depth);
}

KILN_INLINE char *split_panel(const kiln_attention_arguments *a, const key_block *b) {
    return split_values(a, b) + split_bytes(a->split_parts, a->value_depth, b->count);
}

static void split_rows(int parts, const float *from, int64_t stride, int64_t rows, int64_t depth,
                       char *to, magnitudes *all) {
    magnitudes seen = *all;
    for (int64_t row = 0; row < rows; row++)
        FOR_PARTS(parts, split_row, from + row * stride, depth, to, row, &seen);
    *all = seen;
}

int kiln_split_keys(const head *h, key_block *b) {
    const kiln_attention_arguments *a = h->a;
    magnitudes seen = NO_MAGNITUDES;
    int64_t stride = a->key_strides.row;
    split_rows(a->split_parts, h->key + b->first * stride, stride, b->count, a->depth, b->split,
               &seen);
    stride = a->value_strides.row;
    kiln_transpose(b->values, b->count, h->value + b->first * stride, stride, b->count,
                   a->value_depth);
    split_rows(a->split_parts, b->values, b->count, a->value_depth, b->count, split_values(a, b),
               &seen);
    b->size = ALL_MODEST;
    return !vector_any(holds_tiny(seen) | seen.greatest >= MAGNITUDE(MODEST));
}

static void split_whole_panel(int parts, const float *from, int64_t depth, char *to) {
    panel_splitter splitter = {from, depth, to};
    FOR_PARTS(parts, split_the_rest, &splitter, 0);
}

static void multiply(int parts, const char *rows, const char *panel, int64_t depth, float *sums) {
    FOR_PARTS(parts, multiply_split, rows, panel, kiln_divide_up(depth, SPLIT_STEP), sums, 0, 0);
}

void kiln_split_scores(const head *h, const query_panel *q, key_block *b, int64_t keys) {
    const kiln_attention_arguments *a = h->a;
    char *panel = split_panel(a, b);
    split_whole_panel(a->split_parts, q->queries, a->depth, panel);
    for (int64_t key = 0; key < keys; key += SPLIT_ROWS)
        multiply(a->split_parts, b->split + split_bytes(a->split_parts, key, a->depth), panel,
                 a->depth, b->scores + key * PANEL);
}

void kiln_split_values(const head *h, query_panel *q, key_block *b, int64_t keys,
                       const vector *shrink) {
    const kiln_attention_arguments *a = h->a;
    char *panel = split_panel(a, b);
    for (float *at = b->scores; at < b->scores + keys * PANEL; at += LANES)
        vector_store(at, vector_load(at) * WEIGHT_SCALE);
    split_whole_panel(a->split_parts, b->scores, keys, panel);
    for (int64_t row = 0; row < a->value_depth; row += SPLIT_ROWS) {
        multiply(a->split_parts, split_values(a, b) + split_bytes(a->split_parts, row, b->count),
                 panel, keys, b->scores);
        for (int64_t r = 0; r < kiln_min(SPLIT_ROWS, a->value_depth - row); r++) EACH_VECTOR(v) {
            float *sum = q->sums + (row + r) * PANEL + v * LANES;
            vector added = vector_load(b->scores + r * PANEL + v * LANES) * (1 / WEIGHT_SCALE);
            vector_store(sum, shrink ? added + shrink[v] * vector_load(sum) : added);
        }
    }
}

#endif
