/* What the kernels of attention.h and bf16_attention.h share. */
#pragma once

#include "caches.h"

/* The elements of a row of Q, K, V or the output are adjacent, so they have no `column`. A mask's
 * rows are queries and its columns are keys; a stride of 0 broadcasts it. */
typedef struct {
    int64_t batch, head, row, column;
} kiln_attention_strides;

typedef struct {
    int64_t batches, heads, queries, keys, depth, value_depth;
    int64_t group; /* So many consecutive heads share one head of K and V; 0 means 1. */
    float scale;
    const float *query, *key, *value;
    float *output;
    kiln_attention_strides query_strides, key_strides, value_strides, output_strides;

    const uint8_t *keep; /* Booleans. */
    kiln_attention_strides keep_strides;
    int32_t keep_is_inverted;
    float fill;
    const float *bias;
    kiln_attention_strides bias_strides;

    int32_t nan_weighs_nothing; /* Whether NaN out of the softmax is replaced by 0. */
    int32_t split_parts;        /* If not 0, it may use the tile unit: see split.h. */
    kiln_blocking blocking;     /* Its rows are queries, and its depth is keys. */

    /* Only kiln_bf16_attention reads these. */
    int32_t query_is_narrow, key_is_narrow, value_is_narrow, output_is_narrow;
} kiln_attention_arguments;

/* A key is skipped if its masks are below HIDDEN for a whole panel. That is exact when Q, K and V
 * are within MODEST, and the query turns out to have a score above VISIBLE. */
#define HIDDEN -1e30f
#define MODEST 1e9f
#define MODEST_SCALE 1e3f
#define VISIBLE -1e29f
