/* Attention with a running softmax, computed transposed: the lanes of a vector are queries.
 *
 * So K and V are the micro-kernel's left operand, the weights leave the softmax as the panel that
 * the second product needs, and no sum runs across lanes.
 */
#include "attention_block.h"
#include "lifting.h"
#include "panel.h"
#include "split_attention.h"

#define MOST_PANELS 32 /* Of queries in an item; they share each block of K and V. */
#define FEW_QUERIES 2  /* So few would waste most of a panel. */
#define LOWEST -0x1.fffffep127f

typedef struct {
    const kiln_attention_arguments *attention;
    int64_t item_queries, parts; /* A head is cut into `parts` items. */
    float *workspaces;
    int64_t thread_floats, split_floats; /* The second are the last of the first. */
} plan;

/* ---- One query at a time: for few queries, and for those that the tiles cannot settle ---- */

static float masked_score(const head *h, int64_t query, int64_t key, float score) {
    const kiln_attention_arguments *a = h->a;
    if (h->keep) {
        uint8_t keep = h->keep[query * a->keep_strides.row + key * a->keep_strides.column];
        if ((keep == 0) != a->keep_is_inverted) score = a->fill;
    }
    if (h->bias) score += h->bias[query * a->bias_strides.row + key * a->bias_strides.column];
    return score;
}

/* A model may scale Q or K before their product, which then need not overflow where this does. */
static float scaled_product(const kiln_attention_arguments *a, const float *q, const float *k) {
    float product = dot_product(q, k, a->depth);
    if (__builtin_isfinite(product)) return product * a->scale;
    double wide = 0;
    KILN_SCALAR for (int64_t i = 0; i < a->depth; i++) wide += (double)q[i] * k[i];
    return wide * a->scale;
}

/* `scores` has room for the keys, rounded up to whole vectors. */
static void attend_alone(const head *h, int64_t query, float *scores) {
    const kiln_attention_arguments *a = h->a;
    const float *q = h->query + query * a->query_strides.row;
    float largest = LOWEST;
    for (int64_t key = 0; key < a->keys; key++) {
        float score = scaled_product(a, q, h->key + key * a->key_strides.row);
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

/* ---- Items ---- */

static void begin_panel(const head *h, query_panel *q) {
    const kiln_attention_arguments *a = h->a;
    int64_t stride = a->query_strides.row;
    kiln_pack_panel(q->queries, h->query + q->first * stride, 1, stride, a->depth, q->count);
    for (int64_t at = a->depth * PANEL; at < packed_depth(a) * PANEL; at += LANES)
        vector_store(q->queries + at, 0);
    EACH_VECTOR(v) q->largest[v] = LOWEST;
}

static void finish_panel(const head *h, query_panel *q, float *scores) {
    const kiln_attention_arguments *a = h->a;
    /* The sums are divided only now, so they may have overflowed. Then their `zeros` are NaN. */
    vector inverse[TILE_VECTORS], zeros[TILE_VECTORS] = {0};
    EACH_VECTOR(v) inverse[v] = 1.0f / q->total[v];
    for (float *row = q->sums; row < q->sums + a->value_depth * PANEL; row += PANEL) {
        EACH_VECTOR(v) {
            vector sum = vector_load(row + v * LANES);
            zeros[v] += sum * 0;
            vector_store(row + v * LANES, sum * inverse[v]);
        }
    }
    int64_t stride = a->output_strides.row;
    kiln_transpose(h->output + q->first * stride, stride, q->sums, PANEL, a->value_depth, q->count);
    for (int64_t i = 0; i < q->count; i++) {
        float total = q->total[i / LANES][i % LANES], largest = q->largest[i / LANES][i % LANES];
        if (!(total > 0) || zeros[i / LANES][i % LANES] != 0 || (q->skipped && largest < VISIBLE))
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
    int64_t depth = packed_depth(a);
    for (; first < end; first += PANEL, spare += (depth + a->value_depth) * PANEL) {
        panels[count] =
            (query_panel){first, kiln_min(PANEL, end - first), spare, spare + depth * PANEL};
        begin_panel(&h, &panels[count++]);
    }
    key_block b;
    b.keys = spare, b.values = spare + KEY_BLOCK * depth;
    int64_t most_keys = kiln_min(a->blocking.depth ?: KEY_BLOCK, KEY_BLOCK);
    int64_t block_keys = even_part(a->keys, most_keys, KEY_UNIT);
    b.split = 0;
    if (p->split_floats) {
        b.split = (char *)(p->workspaces + (thread + 1) * p->thread_floats - p->split_floats);
        block_keys = even_part(a->keys, SPLIT_KEY_BLOCK, SPLIT_STEP);
        amx_begin();
    }
    for (b.first = 0; b.first < a->keys; b.first += block_keys) {
        b.count = kiln_min(block_keys, a->keys - b.first);
        kiln_attention_pack(&h, &b);
        for (int i = 0; i < count; i++) {
            for (int j = 0; j < 2; j++)
                b.ahead[j] = look_ahead(p, item, &h, &next, b.first + b.count, i + j * count);
            kiln_attend_block(&h, &panels[i], &b);
        }
    }
    if (p->split_floats) amx_end();
    for (int i = 0; i < count; i++) finish_panel(&h, &panels[i], spare);
}

/* A padding mask is all zeros where nothing is padded. Any other usually shows in its first row. */
static int adds_nothing(const kiln_attention_arguments *a) {
    const kiln_attention_strides s = a->bias_strides;
    if (s.head && a->heads > 1 || s.column != 1) return 0;
    for (int64_t batch = 0; batch < (s.batch ? a->batches : 1); batch++) {
        for (int64_t query = 0; query < (s.row ? a->queries : 1); query++) {
            const float *row = a->bias + batch * s.batch + query * s.row;
            int_vector bits = 0;
            for (int64_t key = 0; key < a->keys; key += LANES)
                bits |= (int_vector)vector_abs(vector_load_first(row + key, a->keys - key));
            if (vector_any(bits != 0)) return 0;
        }
    }
    return 1;
}

static kiln_status attend(const kiln_context *context, const void *arguments) {
    kiln_attention_arguments own = *(const kiln_attention_arguments *)arguments, *a = &own;
    int64_t heads = a->batches * a->heads;
    if (heads == 0 || a->queries == 0 || a->value_depth == 0) return KILN_OK;
    if (a->bias && adds_nothing(a)) a->bias = 0;
    /* An item's queries and sums stay in the cache, and each thread gets two items or more. */
    int64_t depths = packed_depth(a) + a->value_depth, panels = kiln_divide_up(a->queries, PANEL);
    int64_t most = (a->blocking.rows ?: kiln_cache_floats / 2 / depths) / PANEL;
    most = kiln_min(kiln_min(most, MOST_PANELS), heads * panels / (2 * context->threads));
    plan p = {a, .item_queries = even_part(panels, kiln_max(most, 1), 1) * PANEL};
    p.parts = kiln_divide_up(a->queries, p.item_queries);
    int64_t spare = kiln_max(a->keys, KEY_BLOCK * depths);
    p.split_floats = split_attention_floats(a);
    p.thread_floats = p.item_queries * depths + kiln_round_up(spare, PANEL) + p.split_floats;
    p.workspaces = kiln_scratch(context, context->threads * p.thread_floats * 4);
    if (!p.workspaces) return KILN_OUT_OF_MEMORY;
    kiln_parallel_for(context, run_item, &p, heads * p.parts);
    return KILN_OK;
}

static kiln_view view_of(const kiln_attention_arguments *a, const float **first,
                         kiln_attention_strides s, int64_t heads, int64_t rows, int64_t depth) {
    return (kiln_view){first, depth, 3, {{rows, s.row}, {heads, s.head}, {a->batches, s.batch}}};
}

kiln_status kiln_attention(const kiln_context *context, const kiln_attention_arguments *a) {
    kiln_attention_arguments lifted = *a;
    int64_t shared = a->heads / kiln_max(a->group, 1);
    kiln_view q = view_of(a, &lifted.query, a->query_strides, a->heads, a->queries, a->depth);
    kiln_view k = view_of(a, &lifted.key, a->key_strides, shared, a->keys, a->depth);
    kiln_view v = view_of(a, &lifted.value, a->value_strides, shared, a->keys, a->value_depth);
    q.lift = kiln_needed_lift(&q), k.lift = kiln_needed_lift(&k);
    /* Under a smaller scale, a lifted score could overflow though its key has some weight. */
    int may_lift = __builtin_fabsf(a->scale) >= power_of_two(-LIFT);
    if (!may_lift || !(q.lift || k.lift || kiln_needed_lift(&v))) return attend(context, a);
    lifted.scale *= power_of_two(-q.lift - k.lift);
    lifted.split_parts = 0;
    lifted.nan_weighs_nothing = 0; /* An overflow must show. */
    kiln_view output = view_of(a, (const float **)&lifted.output, a->output_strides, a->heads,
                               a->queries, a->value_depth);
    output.lift = v.lift = LIFT;
    return kiln_run_lifted(context, &(kiln_lifted_call){attend, a, &lifted, {q, k, v}, output});
}
