#include "attention_block.h"
#include "float_mode.h"
#include "lifting.h"
#include "panel.h"
#include "split_attention.h"
#include "wide.h"

/* ---- Keys and values, packed so that the tiles' loops need no address arithmetic ---- */

KILN_INLINE void pack_keys(int rows, const float *from, int64_t stride, int64_t depth, float *to) {
    int64_t k = 0;
    for (; k + STEP <= depth; k += STEP, to += rows * STEP) {
        KILN_UNROLL for (int r = 0; r < rows; r++)
            __builtin_memcpy(to + r * STEP, from + r * stride + k, STEP * sizeof(float));
    }
    KILN_SCALAR for (int i = 0; k < depth && i < rows * STEP; i++)
        to[i] = k + i % STEP < depth ? from[i / STEP * stride + k + i % STEP] : 0;
}

KILN_INLINE void pack_values(int columns, const float *from, int64_t stride, int64_t keys,
                             float *to) {
    _Pragma("unroll 4") for (int64_t key = 0; key < keys; key++)
        __builtin_memcpy(to + key * columns, from + key * stride, columns * sizeof(float));
}

void kiln_attention_pack(const head *h, key_block *b) {
    const kiln_attention_arguments *a = h->a;
    if ((b->is_split = MAY_HAVE_AMX_TILE && b->split && kiln_split_keys(h, b))) return;
    int64_t stride = a->key_strides.row;
    for (int64_t key = 0, rows; key < b->count; key += rows) {
        rows = tile_height(b->count - key);
        TILE_FOR_ROWS(rows, pack_keys, h->key + (b->first + key) * stride, stride, a->depth,
                      b->keys + key * packed_depth(a))
    }
    stride = a->value_strides.row;
    for (int64_t column = 0, columns; column < a->value_depth; column += columns) {
        columns = tile_height(a->value_depth - column);
        TILE_FOR_ROWS(columns, pack_values, h->value + b->first * stride + column, stride, b->count,
                      b->values + column * b->count)
    }
    b->size = UNCHECKED;
}

/* ---- Masks ---- */

static void pack_mask(float *to, const float *from, int64_t query_stride, int64_t key_stride,
                      int64_t queries, int64_t keys) {
    if (query_stride != 0) {
        kiln_pack_panel(to, from, key_stride, query_stride, keys, queries);
        return;
    }
    for (int64_t key = 0; key < keys; key++)
        EACH_VECTOR(v) vector_store(to + key * PANEL + v * LANES, from[key * key_stride]);
}

static void pack_masks(const head *h, const query_panel *q, key_block *b) {
    if (h->bias) {
        kiln_attention_strides s = h->a->bias_strides;
        const float *bias = h->bias + q->first * s.row + b->first * s.column;
        pack_mask(b->bias, bias, s.row, s.column, q->count, b->count);
    }
    if (h->keep) {
        kiln_attention_strides s = h->a->keep_strides;
        int inverted = h->a->keep_is_inverted;
        int64_t keys = b->count;
        for (int64_t row = 0; row < (s.row ? q->count : 1); row++) {
            const uint8_t *keep = h->keep + (q->first + row) * s.row + b->first * s.column;
            float *restrict to = b->scores + row * KEY_BLOCK;
            for (int64_t key = 0; key < keys; key++)
                to[key] = (keep[key * s.column] == 0) == inverted;
        }
        pack_mask(b->keep, b->scores, s.row ? KEY_BLOCK : 0, 1, q->count, keys);
    }
}

static int is_modest(const float *x, int64_t count) {
    int_vector modest = -1;
    for (int64_t i = 0; i < count; i += LANES)
        modest &= vector_abs(vector_load_first(x + i, count - i)) < MODEST;
    return !vector_any(~modest);
}

/* How many of the block's keys are left once the hidden ones at its end are dropped. */
static int64_t visible_keys(const head *h, const query_panel *q, key_block *b) {
    const kiln_attention_arguments *a = h->a;
    int64_t keys = b->count;
    for (; keys > 0; keys--) {
        int_vector shown = 0;
        EACH_VECTOR(v) {
            int64_t at = (keys - 1) * PANEL + v * LANES;
            vector mask = h->keep ? vector_select(vector_load(b->keep + at) != 0, 0, a->fill) : 0;
            if (h->bias) mask += vector_load(b->bias + at);
            shown |= ~(mask < HIDDEN) & first_lanes(q->count - v * LANES);
        }
        if (vector_any(shown)) break;
    }
    if (keys == b->count) return keys;
    if (b->size == UNCHECKED) {
        int modest = __builtin_fabsf(a->scale) <= MODEST_SCALE &&
                     is_modest(b->keys, b->count * packed_depth(a)) &&
                     is_modest(b->values, b->count * a->value_depth);
        b->size = modest ? ALL_MODEST : NOT_MODEST;
    }
    return b->size == ALL_MODEST && is_modest(q->queries, a->depth * PANEL) ? keys : b->count;
}

/* ---- The two products, and the softmax between them ---- */

/* Calls `function(rows, vectors, ...)` with constants. The last panel may fill only one vector. */
#define FOR_TILE(rows, q, function, ...)                         \
    if (rows == TILE_ROWS && (q)->count <= LANES)                \
        function(TILE_ROWS, 1, __VA_ARGS__);                     \
    else                                                         \
        TILE_FOR_ROWS(rows, function, TILE_VECTORS, __VA_ARGS__)

/* Stores the scaled and masked scores of the keys from `key` on, and raises `largest` to theirs. */
KILN_INLINE void score_tile(int rows, int vectors, const head *h, const query_panel *q, key_block *b,
                            int64_t key, vector *largest) {
    const kiln_attention_arguments *a = h->a;
    int64_t depth = packed_depth(a), at = key * PANEL;
    const float *keys = b->keys + key * depth;
    const float *queries = q->queries, *end = queries + depth * PANEL;
    tile t;
    tile_clear(&t, rows);
    if (is_split(b)) tile_add(&t, rows, b->scores + at, PANEL, PANEL);
    else _Pragma("nounroll") for (; queries != end; queries += STEP * PANEL, keys += rows * STEP)
        tile_steps(&t, rows, vectors, keys, STEP, 1, queries, STEP);
    TILE_EACH(rows, r, v) t.sums[r][v] *= a->scale;
    if (h->keep) {
        TILE_EACH(rows, r, v) {
            int_vector kept = vector_load(b->keep + at + r * PANEL + v * LANES) != 0;
            t.sums[r][v] = vector_select(kept, t.sums[r][v], a->fill);
        }
    }
    if (h->bias) tile_add(&t, rows, b->bias + at, PANEL, PANEL);
    TILE_EACH(rows, r, v) largest[v] = vector_max(t.sums[r][v], largest[v]);
    tile_store(&t, rows, b->scores + at, PANEL, PANEL);
}

/* A panel's vectors, as often as they fit. */
KILN_INLINE wide repeated(const vector *panel) {
    wide_parts w;
    EACH_PART(i) w.parts[i] = panel[i % TILE_VECTORS];
    return w.whole;
}

/* Turns scores into weights, and gives the factor by which the earlier weights shrink. The weights
 * are lifted, which cancels in the end, so that sums of tiny ones can be flushed. */
static void weigh(query_panel *q, float *scores, int64_t keys, const vector *largest,
                  vector *shrink) {
    const wide peak = repeated(largest);
    vector total[TILE_VECTORS] = {0};
    if (keys * PANEL % WIDE_LANES) /* A key that weighs nothing fills the last step. */
        EACH_VECTOR(v) vector_store(scores + keys * PANEL + v * LANES, -KILN_INFINITY);
    for (float *step = scores; step < scores + keys * PANEL; step += WIDE_LANES) {
        wide_parts weights = {wide_lifted_exp(wide_load(step) - peak, LIFT)};
        wide_store(step, weights.whole);
        EACH_PART(i) total[i % TILE_VECTORS] += weights.parts[i];
    }
    wide_parts factors = {wide_quick_exp(repeated(q->largest) - peak)};
    EACH_VECTOR(v) {
        shrink[v] = factors.parts[v];
        q->total[v] = q->total[v] * shrink[v] + total[v];
        q->largest[v] = largest[v];
    }
}

KILN_INLINE void value_tile(int rows, int vectors, const float *values, const float *weights,
                            int64_t keys, const vector *shrink, float *sums) {
    tile t;
    tile_clear(&t, rows);
    const float *end = weights + keys * PANEL;
    _Pragma("nounroll") for (; weights + STEP * PANEL <= end; weights += STEP * PANEL) {
        tile_steps(&t, rows, vectors, values, 1, rows, weights, STEP);
        values += STEP * rows;
    }
    _Pragma("nounroll") for (; weights < end; weights += PANEL, values += rows)
        tile_steps(&t, rows, vectors, values, 1, rows, weights, 1);
    if (shrink)
        TILE_EACH(rows, r, v) t.sums[r][v] += shrink[v] * vector_load(sums + r * PANEL + v * LANES);
    tile_store(&t, rows, sums, PANEL, PANEL);
}

void kiln_attend_block(const head *h, query_panel *q, key_block *b) {
    const kiln_attention_arguments *a = h->a;
    int64_t keys = b->count;
    if (h->keep || h->bias) {
        pack_masks(h, q, b);
        keys = visible_keys(h, q, b);
        q->skipped |= keys < b->count;
        if (keys == 0) return;
    }
    vector largest[TILE_VECTORS], shrink[TILE_VECTORS];
    EACH_VECTOR(v) largest[v] = q->largest[v];
    if (is_split(b)) kiln_split_scores(h, q, b, keys);
    for (int64_t key = 0, rows; key < keys; key += rows) {
        rows = tile_height((is_split(b) ? keys : b->count) - key);
        for (int i = 0; i < 2 && b->ahead[i].start; i++) {
            KILN_UNROLL for (int r = 0; r < TILE_ROWS; r++)
                __builtin_prefetch(b->ahead[i].start + (key + r) * b->ahead[i].stride, 0, 2);
        }
        FOR_TILE(rows, q, score_tile, h, q, b, key, largest)
    }
    uint64_t flushed = start_flushing(FLUSH_RESULTS);
    weigh(q, b->scores, keys, largest, shrink);
    if (is_split(b)) kiln_split_values(h, q, b, keys, q->started ? shrink : 0);
    else for (int64_t row = 0, rows; row < a->value_depth; row += rows) {
        rows = tile_height(a->value_depth - row);
        FOR_TILE(rows, q, value_tile, b->values + row * b->count, b->scores, keys,
                 q->started ? shrink : 0, q->sums + row * PANEL)
    }
    stop_flushing(flushed);
    q->started = 1;
}
