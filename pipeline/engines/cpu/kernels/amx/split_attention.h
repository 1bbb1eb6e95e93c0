/* The two products of attention_block.c by split.h. K and V are split once for all the panels of
 * queries in an item. */
#pragma once

#include "attention_block.h"
#include "split.h"

#define SPLIT_KEY_BLOCK (KEY_BLOCK / SPLIT_STEP * SPLIT_STEP)

/* Returns the room that a thread needs for the tiles, or 0 if vectors are to be used. */
KILN_INLINE int64_t split_attention_floats(const kiln_attention_arguments *a) {
    if (!MAY_HAVE_AMX_TILE || !a->split_parts) return 0;
    int64_t depth = kiln_divide_up(a->depth, SPLIT_STEP);
    int64_t values = kiln_divide_up(a->value_depth, SPLIT_ROWS);
    float keys = kiln_divide_up(a->keys, SPLIT_STEP), panels = kiln_divide_up(a->queries, PANEL);
    float blocks = kiln_divide_up(a->keys, SPLIT_KEY_BLOCK);
    /* A panel is split in the first-level cache, and the vector kernel too finishes its sums. */
    float splitting = splitting_cost(a->split_parts);
    float panel = keys * (depth + values) * step_cost(a->split_parts) +
                  (keys + blocks * depth) * splitting / 3 +
                  (keys + blocks * values) * STORE_COST / 2;
    float cost = panels * panel + keys * (depth + 2 * values) * splitting;
    float plain = panels * a->keys * (a->depth + a->value_depth) / (SPLIT_ROWS * SPLIT_STEP);
    if (!(cost < WORTHWHILE * plain && __builtin_fabsf(a->scale) <= MODEST_SCALE)) return 0;
    int64_t most = SPLIT_KEY_BLOCK / SPLIT_STEP;
    int64_t steps = most * (depth + values) + kiln_max(most, depth);
    return kiln_amx_usable() ? steps * a->split_parts * PART_BYTES / sizeof(float) : 0;
}

KILN_INLINE int is_split(const key_block *b) { return MAY_HAVE_AMX_TILE && b->is_split; }

/* In place of `kiln_attention_pack`. It declines, and returns 0, if K or V holds an unusual value.
 * One in Q makes a score NaN, and attention.c then takes that query alone. */
int kiln_split_keys(const head *, key_block *);

/* Fills the block's scores with the bare products of its first `keys`. */
void kiln_split_scores(const head *, const query_panel *, key_block *, int64_t keys);

/* Adds the weighted values to the panel's sums, which `shrink` first scales. Null clears them. */
void kiln_split_values(const head *, query_panel *, key_block *, int64_t keys,
                       const vector *shrink);
