/* Attention with a running softmax, computed transposed: the lanes of a vector are queries.
 *
 * So K and V are the micro-kernel's left operand and are never packed, the weights leave the
 * softmax as the panel that the second product needs, and no sum runs across lanes.
 */
#include "attention.h"
#include "panel.h"
#include "strip.h"

#define KEY_BLOCK 132      /* A multiple of TILE_ROWS that takes 128 keys at once. */
#define MOST_PANELS 16     /* Of queries in an item; they share each block of K and V. */
#define FEW_QUERIES 2      /* So few would waste most of a panel. */
#define LOWEST -0x1.fffffep127f

/* A key is skipped if its masks are below HIDDEN for a whole panel. That is exact when Q, K and V
 * are within MODEST, and the query turns out to have a score above VISIBLE. */
#define HIDDEN -1e30f
#define MODEST 1e9f
#define MODEST_SCALE 1e3f
#define VISIBLE -1e29f

typedef struct {
    const kiln_attention_arguments *attention;
    int64_t item_queries, parts; /* A head is cut into `parts` items. */
    float *workspaces;
    int64_t thread_floats;
} plan;

typedef struct {
    const kiln_attention_arguments *a;
    const float *query, *key, *value, *bias;
    const uint8_t *keep;
    float *output;
} head;

/* The running state of PANEL queries. */
typedef struct {
    int64_t first, count;
    float *queries; /* [depth][PANEL] */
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
    const float *values;
    int64_t value_stride;
    line_column ahead[2]; /* Prefetched while the scores are computed. */
    enum { UNCHECKED, ALL_MODEST, NOT_MODEST } size;
} key_block;

#define EACH_VECTOR(v) KILN_UNROLL for (int v = 0; v < TILE_VECTORS; v++)

/* exp(x) for x <= 0 or NaN, with a relative error of 2e-7 (1 + |x|), and 0 below the normals. */
KILN_INLINE vector weight(vector x) {
    x = vector_max(vector_splat(-88.0f), x);
    vector shifted = x * 1.44269504f + (ROUNDING_SHIFT + 127);
    vector f = x * 1.44269504f - (shifted - (ROUNDING_SHIFT + 127));
    vector p = (0.00132647363f * f + 0.00967151371f) * f + 0.0555073373f;
    p = ((p * f + 0.240222421f) * f + 0.693146978f) * f + 1.0f;
    return p * (vector)((int_vector)shifted << 23);
}

/* ---- One query at a time: for few queries, and for those that the tiles cannot settle ---- */

static float masked_score(const head *h, int64_t query, int64_t key, float score) {
    const kiln_attention_arguments *a = h->a;
    if (h->keep) {
        uint8_t keep = h->keep[query * a->keep_strides.row + key * a->keep_strides.column];
        if (!keep != a->keep_is_inverted) score = a->fill;
    }
    if (h->bias) score += h->bias[query * a->bias_strides.row + key * a->bias_strides.column];
    return score;
}

/* `scores` has room for the keys, rounded up to whole vectors. */
static void attend_alone(const head *h, int64_t query, float *scores) {
    const kiln_attention_arguments *a = h->a;
    const float *q = h->query + query * a->query_strides.row;
    float largest = LOWEST;
    for (int64_t key = 0; key < a->keys; key++) {
        float score = dot_product(q, h->key + key * a->key_strides.row, a->depth) * a->scale;
        scores[key] = score = masked_score(h, query, key, score);
        largest = score > largest ? score : largest;
    }
    vector totals = 0;
    for (int64_t key = 0; key < a->keys; key += LANES) {
        vector x = vector_exp(vector_load(scores + key) - largest);
        vector_store(scores + key, x);
        totals += vector_select(first_lanes(a->keys - key), x, 0);
    }
    float total = vector_sum(totals);
    int discard = a->nan_weighs_nothing && !(total > 0);
    for (int64_t key = 0; key < a->keys; key += LANES)
        vector_store(scores + key, discard ? 0 : vector_load(scores + key) / total);
    kiln_row_times_matrix(h->output + query * a->output_strides.row, scores, h->value,
                          a->value_strides.row, a->keys, a->value_depth);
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
            for (int64_t key = 0; key < keys; key++) to[key] = !keep[key * s.column] == inverted;
        }
        pack_mask(b->keep, b->scores, s.row ? KEY_BLOCK : 0, 1, q->count, keys);
    }
}

KILN_INLINE vector apply_masks(int keep, int bias, float fill, const key_block *b, int64_t at,
                               vector score) {
    if (keep) score = vector_select(vector_load(b->keep + at) != 0, score, fill);
    return bias ? score + vector_load(b->bias + at) : score;
}

static int is_modest(const float *x, int64_t stride, int64_t rows, int64_t columns) {
    int_vector modest = -1;
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < columns; c += LANES)
            modest &= vector_abs(vector_load_first(x + r * stride + c, columns - c)) < MODEST;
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
            vector mask = apply_masks(h->keep != 0, h->bias != 0, a->fill, b, at, 0);
            shown |= ~(mask < HIDDEN) & first_lanes(q->count - v * LANES);
        }
        if (vector_any(shown)) break;
    }
    if (keys == b->count) return keys;
    if (b->size == UNCHECKED) {
        const float *key = h->key + b->first * a->key_strides.row;
        int modest = __builtin_fabsf(a->scale) <= MODEST_SCALE &&
                     is_modest(key, a->key_strides.row, b->count, a->depth) &&
                     is_modest(b->values, b->value_stride, b->count, a->value_depth);
        b->size = modest ? ALL_MODEST : NOT_MODEST;
    }
    return b->size == ALL_MODEST && is_modest(q->queries, 0, 1, a->depth * PANEL) ? keys : b->count;
}

/* ---- A panel of queries meets a block of keys ---- */

KILN_INLINE void score_tile(int rows, const float *keys, int64_t stride, const float *queries,
                            int64_t depth, float *scores) {
    tile t;
    tile_clear(&t, rows);
    tile_multiply(&t, rows, keys, stride, queries, depth, 0);
    tile_store(&t, rows, scores, PANEL, PANEL);
}

/* Scales and masks the scores, and raises `largest` to theirs. */
KILN_INLINE void find_largest(int keep, int bias, const head *h, key_block *b, int64_t keys,
                              vector *largest) {
    const float scale = h->a->scale, fill = h->a->fill;
    for (int64_t key = 0; key < keys; key++) {
        EACH_VECTOR(v) {
            int64_t at = key * PANEL + v * LANES;
            vector score = vector_load(b->scores + at) * scale;
            score = apply_masks(keep, bias, fill, b, at, score);
            vector_store(b->scores + at, score);
            largest[v] = vector_max(score, largest[v]);
        }
    }
}

/* Turns scores into weights, and gives the factor by which the earlier weights shrink. */
static void weigh(const head *h, query_panel *q, key_block *b, int64_t keys, vector *shrink) {
    vector largest[TILE_VECTORS], total[TILE_VECTORS];
    EACH_VECTOR(v) largest[v] = q->largest[v], total[v] = 0;
    if (h->keep)
        find_largest(1, h->bias != 0, h, b, keys, largest);
    else if (h->bias)
        find_largest(0, 1, h, b, keys, largest);
    else
        find_largest(0, 0, h, b, keys, largest);
    for (float *row = b->scores; row < b->scores + keys * PANEL; row += PANEL) {
        EACH_VECTOR(v) {
            vector x = weight(vector_load(row + v * LANES) - largest[v]);
            vector_store(row + v * LANES, x);
            total[v] += x;
        }
    }
    EACH_VECTOR(v) {
        shrink[v] = weight(q->largest[v] - largest[v]);
        q->total[v] = q->total[v] * shrink[v] + total[v];
        q->largest[v] = largest[v];
    }
}

KILN_INLINE void value_tile(int rows, const float *values, int64_t stride, const float *weights,
                            int64_t keys, const vector *shrink, float *sums) {
    tile t;
    tile_clear(&t, rows);
    const float *end = weights + keys * PANEL, *starts[TILE_ROWS];
    KILN_UNROLL for (int r = 0; r < rows; r++) starts[r] = values + r;
    int64_t at = 0;
    _Pragma("nounroll") for (; weights + 4 * PANEL <= end; weights += 4 * PANEL) {
        KILN_UNROLL for (int u = 0; u < 4; u++, at += stride)
            tile_step(&t, rows, starts, at, weights + u * PANEL);
    }
    _Pragma("nounroll") for (; weights < end; weights += PANEL, at += stride)
        tile_step(&t, rows, starts, at, weights);
    if (shrink)
        TILE_EACH(rows, r, v) t.sums[r][v] += shrink[v] * vector_load(sums + r * PANEL + v * LANES);
    tile_store(&t, rows, sums, PANEL, PANEL);
}

static void attend_block(const head *h, query_panel *q, key_block *b) {
    const kiln_attention_arguments *a = h->a;
    int64_t keys = b->count, stride = a->key_strides.row;
    if (h->keep || h->bias) {
        pack_masks(h, q, b);
        keys = visible_keys(h, q, b);
        q->skipped |= keys < b->count;
        if (keys == 0) return;
    }
    for (int64_t key = 0, rows; key < keys; key += rows) {
        rows = tile_height(keys - key);
        for (int i = 0; i < 2 && b->ahead[i].start; i++) {
            KILN_UNROLL for (int r = 0; r < TILE_ROWS; r++)
                __builtin_prefetch(b->ahead[i].start + (key + r) * b->ahead[i].stride, 0, 2);
        }
        TILE_FOR_ROWS(rows, score_tile, h->key + (b->first + key) * stride, stride, q->queries,
                      a->depth, b->scores + key * PANEL)
    }
    vector shrink[TILE_VECTORS];
    weigh(h, q, b, keys, shrink);
    for (int64_t row = 0, rows; row < a->value_depth; row += rows) {
        rows = tile_height(a->value_depth - row);
        TILE_FOR_ROWS(rows, value_tile, b->values + row, b->value_stride, b->scores, keys,
                      q->started ? shrink : 0, q->sums + row * PANEL)
    }
    q->started = 1;
}

/* ---- Items ---- */

static void begin_panel(const head *h, query_panel *q) {
    const kiln_attention_arguments *a = h->a;
    int64_t stride = a->query_strides.row;
    kiln_pack_panel(q->queries, h->query + q->first * stride, 1, stride, a->depth, q->count);
    EACH_VECTOR(v) q->largest[v] = LOWEST;
}

static void finish_panel(const head *h, query_panel *q, float *scores) {
    const kiln_attention_arguments *a = h->a;
    vector inverse[TILE_VECTORS];
    EACH_VECTOR(v) inverse[v] = 1.0f / q->total[v];
    for (float *row = q->sums; row < q->sums + a->value_depth * PANEL; row += PANEL)
        EACH_VECTOR(v) vector_store(row + v * LANES, vector_load(row + v * LANES) * inverse[v]);
    int64_t stride = a->output_strides.row;
    kiln_transpose(h->output + q->first * stride, stride, q->sums, PANEL, a->value_depth, q->count);
    for (int64_t i = 0; i < q->count; i++) {
        float total = q->total[i / LANES][i % LANES], largest = q->largest[i / LANES][i % LANES];
        if (!(total > 0) || (q->skipped && largest < VISIBLE))
            attend_alone(h, q->first + i, scores);
    }
}

static head find_head(const kiln_attention_arguments *a, int64_t number) {
    int64_t batch = number / a->heads, own = number % a->heads;
    int64_t shared = own / kiln_max(a->group, 1);
#define AT(name, index) (a->name + batch * a->name##_strides.batch + index * a->name##_strides.head)
    return (head){a, AT(query, own), AT(key, shared), AT(value, shared),
                  a->bias ? AT(bias, own) : 0, a->keep ? AT(keep, own) : 0, AT(output, own)};
#undef AT
}

/* The second product walks down V, which is slow if every row lies on a page of its own. */
static void copy_values(const head *h, key_block *b, float *to) {
    const kiln_attention_arguments *a = h->a;
    int64_t stride = a->value_strides.row, depth = a->value_depth;
    const float *from = h->value + b->first * stride;
    b->values = to, b->value_stride = kiln_round_up(depth, LANES);
    for (int64_t key = 0; key < b->count; key++, from += stride)
        for (int64_t c = 0; c < depth; c += LANES, to += LANES)
            vector_store(to, vector_load_first(from + c, depth - c));
}

static line_column lines_at(const float *matrix, int64_t stride, int64_t row, int64_t column) {
    return (line_column){matrix + row * stride + column, stride};
}

/* Rows that lie far apart defeat the hardware's prefetching. So an item's panels take turns at
 * the columns of lines that are needed next: of K and V, and at its end of the output and Q. */
static line_column look_ahead(const plan *p, int64_t item, const head *h, const head *next,
                              int64_t key, int64_t turn) {
    const kiln_attention_arguments *a = h->a;
    int64_t column = turn / 4 * LINE_FLOATS, last = key == a->keys;
    if (column >= a->depth || (turn % 4 >= 2 && !last)) return (line_column){0};
    int64_t row = item % p->parts * p->item_queries;
    int64_t next_row = (item + 1) % p->parts * p->item_queries;
    switch (turn % 4) {
    case 0: return lines_at((last ? next : h)->key, a->key_strides.row, last ? 0 : key, column);
    case 1: return lines_at((last ? next : h)->value, a->value_strides.row, last ? 0 : key, column);
    case 2: return lines_at(h->output, a->output_strides.row, row, column);
    default: return lines_at(next->query, a->query_strides.row, next_row, column);
    }
}

static void run_item(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const kiln_attention_arguments *a = p->attention;
    head h = find_head(a, item / p->parts), next = find_head(a, (item + 1) / p->parts);
    float *spare = p->workspaces + thread * p->thread_floats;
    int64_t first = item % p->parts * p->item_queries;
    int64_t end = kiln_min(a->queries, first + p->item_queries);
    if (a->queries <= FEW_QUERIES) {
        for (int64_t query = first; query < end; query++) attend_alone(&h, query, spare);
        return;
    }
    query_panel panels[MOST_PANELS];
    int count = 0;
    for (; first < end; first += PANEL, spare += (a->depth + a->value_depth) * PANEL) {
        panels[count] = (query_panel){first, kiln_min(PANEL, end - first), spare,
                                      spare + a->depth * PANEL};
        begin_panel(&h, &panels[count++]);
    }
    key_block b;
    int64_t block_keys = even_part(a->keys, KEY_BLOCK, TILE_ROWS);
    for (b.first = 0; b.first < a->keys; b.first += block_keys) {
        b.count = kiln_min(block_keys, a->keys - b.first);
        b.size = UNCHECKED;
        copy_values(&h, &b, spare);
        for (int i = 0; i < count; i++) {
            for (int j = 0; j < 2; j++)
                b.ahead[j] = look_ahead(p, item, &h, &next, b.first + b.count, i + j * count);
            attend_block(&h, &panels[i], &b);
        }
    }
    for (int i = 0; i < count; i++) finish_panel(&h, &panels[i], spare);
}

kiln_status kiln_attention(const kiln_context *context, const kiln_attention_arguments *a) {
    int64_t heads = a->batches * a->heads;
    if (heads == 0 || a->queries == 0 || a->value_depth == 0) return KILN_OK;
    /* Smaller items if the threads would otherwise not get two each. */
    int64_t panels = kiln_divide_up(a->queries, PANEL);
    int64_t most = kiln_max(1, kiln_min(MOST_PANELS, heads * panels / (2 * context->threads)));
    plan p = {a, .item_queries = even_part(panels, most, 1) * PANEL};
    p.parts = kiln_divide_up(a->queries, p.item_queries);
    int64_t spare = kiln_max(a->keys, KEY_BLOCK * kiln_round_up(a->value_depth, LANES));
    p.thread_floats = p.item_queries * (a->depth + a->value_depth) + kiln_round_up(spare, PANEL);
    p.workspaces = kiln_scratch(context, context->threads * p.thread_floats * 4);
    if (!p.workspaces) return KILN_OUT_OF_MEMORY;
    kiln_parallel_for(context, run_item, &p, heads * p.parts);
    return KILN_OK;
}
