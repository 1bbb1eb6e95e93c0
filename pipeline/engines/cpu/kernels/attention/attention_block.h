/* The step of attention.c: a panel of queries meets a block of keys. */
#pragma once

#include "attention.h"
#include "tile.h"

#define KEY_BLOCK 144 /* The most keys in a block, */
#define KEY_UNIT 24   /* which is whole tiles and whole rounds. */
#define STEP 8        /* The depth of one round of a tile's loop. */

typedef struct {
    const kiln_attention_arguments *a;
    const float *query, *key, *value, *bias;
    const uint8_t *keep;
    float *output;
} head;

/* The running state of PANEL queries. */
typedef struct {
    int64_t first, count;
    float *queries; /* [packed_depth][PANEL] */
    float *sums;    /* [value_depth][PANEL] */
    vector largest[TILE_VECTORS], total[TILE_VECTORS];
    int started, skipped;
} query_panel;

/* One cache line in each row of a matrix. */
typedef struct {
    const float *start;
    int64_t stride;
} line_column;

/* The keys in hand, and one panel's scores and masks for them. */
typedef struct {
    _Alignas(KILN_ALIGNMENT) float scores[KEY_BLOCK * PANEL];
    float bias[KEY_BLOCK * PANEL], keep[KEY_BLOCK * PANEL];
    int64_t first, count;
    float *keys;          /* [tile of keys][depth / STEP][key][STEP] */
    float *values;        /* [tile of columns][key][column] */
    line_column ahead[2]; /* Prefetched while the scores are computed. */
    enum { UNCHECKED, ALL_MODEST, NOT_MODEST } size;
    char *split;  /* Room for split_attention.c, or null. */
    int is_split; /* Whether K and V are there, and not in `keys` and `values`. */
} key_block;

/* Q and K are padded with zeros to whole rounds. */
KILN_INLINE int64_t packed_depth(const kiln_attention_arguments *a) {
    return kiln_round_up(a->depth, STEP);
}

/* Fills in the block's `keys` and `values`. */
void kiln_attention_pack(const head *, key_block *);

void kiln_attend_block(const head *, query_panel *, key_block *);
