/* The masks and the softmax of bf16_attention.c, which compute in fp32. */
#pragma once

#include "attention_arguments.h"
#include "bf16_block.h"
#include "wide.h"

/* Consecutive queries of one head. The masks are null, or point at the first one's row. */
typedef struct {
    const kiln_attention_arguments *a;
    int64_t count;
    float *scores; /* Each row has room for whole wide vectors. */
    int64_t stride;
    const uint8_t *keep;
    const float *bias;
} score_rows;

/* From the key that this returns on, the masks of all the rows are below HIDDEN. */
int64_t kiln_bf16_unmasked_keys(const score_rows *);

/* Turns the products with the first `keys` keys into padded rows of weights, which are yet to be
 * multiplied by `inverses`. Returns whether every row has a score above VISIBLE. */
int kiln_bf16_softmax(const score_rows *, int64_t keys, bf16 *weights, int64_t weights_stride,
                      float *inverses);
