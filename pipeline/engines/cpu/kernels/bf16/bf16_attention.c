/* A head's keys and values are packed once, as right operands. Each block of queries then gets its
 * whole rows of scores, so the masks and the output are read and written as they lie. */
#include "bf16_attention.h"
#include "bf16_gather.h"
#include "bf16_softmax.h"
#include "panel.h"

#define BLOCK_QUERIES BF16_TILE_ROWS
#define FEWEST_QUERIES_ON_TILES 5

/* One thread's memory. Every array starts a cache line. */
typedef struct {
    _Alignas(KILN_ALIGNMENT) int64_t packed; /* The head whose keys and values it holds. */
    enum { UNCHECKED, ALL_MODEST, NOT_MODEST } size;
    bf16 *keys, *values, *queries, *weights;
    float *scores, *sums;
} workspace;

typedef struct {
    const kiln_attention_arguments *a;
    int on_tiles;
    int64_t item_queries, parts; /* A head is cut into `parts` items. */
    int64_t key_panels, value_panels, scores_stride;
    workspace *workspaces;
} plan;

#define ROW_OF(a, name, batch_, head_, row_) \
    ((batch_) * (a)->name##_strides.batch + (head_) * (a)->name##_strides.head + \
     (row_) * (a)->name##_strides.row)

/* ---- Keys and values ---- */

_Static_assert(BF16_GROUP * sizeof(bf16) == sizeof(float), "A group is moved as a float");

static void pack_keys(const plan *p, workspace *w, const void *keys) {
    const kiln_attention_arguments *a = p->a;
    const int narrow = a->key_is_narrow;
    const int64_t stride = bf16_row_stride(a->depth), size = bf16_panel_size(a->depth);
    for (int64_t panel = 0; panel < p->key_panels; panel++) {
        int64_t key = panel * BF16_PANEL, count = kiln_min(BF16_PANEL, a->keys - key);
        kiln_bf16_copy_rows(w->queries, stride, element_at(keys, narrow, key * a->key_strides.row),
                            narrow, a->key_strides.row, count, a->depth);
        bf16_pad_rows(w->queries, stride, count, a->depth);
        bf16_clear_rows(w->queries + count * stride, stride, BF16_PANEL - count, size / BF16_PANEL);
        kiln_transpose((float *)(w->keys + panel * size), BF16_PANEL, (const float *)w->queries,
                       stride / BF16_GROUP, BF16_PANEL, size / BF16_PANEL / BF16_GROUP);
    }
}

static void pack_values(const plan *p, workspace *w, const void *values) {
    typedef uint32_t pairs __attribute__((ext_vector_type(BF16_LANES)));
    const kiln_attention_arguments *a = p->a;
    const int narrow = a->value_is_narrow;
    const int64_t keys = a->keys, stride = a->value_strides.row, size = bf16_panel_size(keys);
    const int64_t columns = a->value_depth, padded = p->value_panels * BF16_PANEL;
    for (int64_t key = 0; key < size / BF16_PANEL; key += 2) {
        for (int64_t c = 0; c < padded; c += BF16_LANES) {
            pairs both = 0;
            KILN_UNROLL for (int i = 0; i < 2; i++) {
                if (key + i >= keys || c >= columns) break;
                const void *from = element_at(values, narrow, (key + i) * stride + c);
                both |= __builtin_convertvector(load_rounded(from, narrow, columns - c), pairs) << 16 * i;
            }
            doubled_halves split = {(doubled)both};
            KILN_UNROLL for (int i = 0; i < 2; i++) {
                int64_t at = c + i * LANES;
                float *to = (float *)(w->values + at / BF16_PANEL * size + key * BF16_PANEL);
                if (at < padded) vector_store(to + at % BF16_PANEL, split.halves[i]);
            }
        }
    }
}

/* ---- Skipping hidden keys ---- */

/* `count` is a multiple of BF16_LANES. Magnitudes are ordered as their bits are, with NaN last. */
static int is_modest(const bf16 *x, int64_t count) {
    bf16_vector largest = 0;
    for (int64_t i = 0; i < count; i += BF16_LANES)
        largest = __builtin_elementwise_max(largest, *(const bf16_vector *)(x + i) & (bf16)0x7FFF);
    return __builtin_reduce_max(largest) < __builtin_bit_cast(uint32_t, MODEST) >> 16;
}

/* How many keys are left once those at the end that are hidden from all the queries are dropped. */
static int64_t visible_keys(const plan *p, workspace *w, const score_rows *rows) {
    const kiln_attention_arguments *a = p->a;
    int64_t keys = kiln_bf16_unmasked_keys(rows);
    if (keys == a->keys) return keys;
    if (w->size == UNCHECKED) {
        int modest = __builtin_fabsf(a->scale) <= MODEST_SCALE &&
                     is_modest(w->keys, p->key_panels * bf16_panel_size(a->depth)) &&
                     is_modest(w->values, p->value_panels * bf16_panel_size(a->keys));
        w->size = modest ? ALL_MODEST : NOT_MODEST;
    }
    int modest = w->size == ALL_MODEST;
    for (int64_t r = 0; modest && r < rows->count; r++)
        modest = is_modest(w->queries + r * bf16_row_stride(a->depth), kiln_round_up(a->depth, BF16_STEP));
    return modest ? keys : a->keys;
}

/* ---- Items ---- */

/* Returns whether each query turned out to have a score that outweighs any hidden one. */
static int weigh_keys(const plan *p, workspace *w, const score_rows *rows, int64_t keys,
                      float *inverses) {
    const kiln_attention_arguments *a = p->a;
    bf16_block scores = {rows->count, kiln_divide_up(keys, BF16_PANEL), a->depth,
                         w->queries, bf16_row_stride(a->depth), w->keys, bf16_panel_size(a->depth),
                         w->scores, p->scores_stride};
    kiln_bf16_multiply(&scores, p->on_tiles);
    return kiln_bf16_softmax(rows, keys, w->weights, bf16_row_stride(a->keys), inverses);
}

static void attend(const plan *p, workspace *w, int64_t batch, int64_t head, int64_t query,
                   int64_t count) {
    const kiln_attention_arguments *a = p->a;
    const void *from = element_at(a->query, a->query_is_narrow, ROW_OF(a, query, batch, head, query));
    kiln_bf16_copy_rows(w->queries, bf16_row_stride(a->depth), from, a->query_is_narrow,
                        a->query_strides.row, count, a->depth);
    bf16_pad_rows(w->queries, bf16_row_stride(a->depth), count, a->depth);

    score_rows rows = {a, count, w->scores, p->scores_stride,
                       a->keep ? a->keep + ROW_OF(a, keep, batch, head, query) : 0,
                       a->bias ? a->bias + ROW_OF(a, bias, batch, head, query) : 0};
    float inverses[BLOCK_QUERIES];
    int64_t keys = visible_keys(p, w, &rows);
    if (!weigh_keys(p, w, &rows, keys, inverses) && keys < a->keys)
        weigh_keys(p, w, &rows, keys = a->keys, inverses);

    const int64_t columns = a->value_depth, stride = p->value_panels * BF16_PANEL;
    bf16_block sums = {count, p->value_panels, keys, w->weights, bf16_row_stride(a->keys),
                       w->values, bf16_panel_size(a->keys), w->sums, stride};
    kiln_bf16_multiply(&sums, p->on_tiles);
    const int narrow = a->output_is_narrow;
    for (int64_t r = 0; r < count; r++) {
        void *to = element_at(a->output, narrow, ROW_OF(a, output, batch, head, query + r));
        for (int64_t c = 0; c < columns; c += BF16_LANES) {
            doubled x = doubled_load(w->sums + r * stride + c, columns - c) * inverses[r];
            store_as(element_at(to, narrow, c), narrow, x, columns - c);
        }
    }
}

static void run_item(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const kiln_attention_arguments *a = p->a;
    workspace *w = &p->workspaces[thread];
    const int64_t batch = item / p->parts / a->heads, head = item / p->parts % a->heads;
    const int64_t shared = head / kiln_max(a->group, 1);
    if (w->packed != batch * a->heads + shared) {
        pack_keys(p, w, element_at(a->key, a->key_is_narrow, ROW_OF(a, key, batch, shared, 0)));
        pack_values(p, w, element_at(a->value, a->value_is_narrow, ROW_OF(a, value, batch, shared, 0)));
        w->packed = batch * a->heads + shared, w->size = UNCHECKED;
    }
    const int64_t first = item % p->parts * p->item_queries;
    const int64_t end = kiln_min(a->queries, first + p->item_queries);
    if (p->on_tiles) amx_begin();
    for (int64_t query = first; query < end; query += BLOCK_QUERIES)
        attend(p, w, batch, head, query, kiln_min(BLOCK_QUERIES, end - query));
    if (p->on_tiles) amx_end();
}

/* Lays a workspace's arrays out from `memory` on, and returns their end. */
static char *lay_out(const plan *p, workspace *w, char *memory) {
    const kiln_attention_arguments *a = p->a;
#define TAKE(name, count) w->name = (void *)memory, memory += (count) * sizeof *w->name
    TAKE(keys, p->key_panels * bf16_panel_size(a->depth));
    TAKE(values, p->value_panels * bf16_panel_size(a->keys));
    TAKE(queries, BLOCK_QUERIES * bf16_row_stride(a->depth));
    TAKE(weights, BLOCK_QUERIES * bf16_row_stride(a->keys));
    TAKE(scores, BLOCK_QUERIES * p->scores_stride);
    TAKE(sums, BLOCK_QUERIES * p->value_panels * BF16_PANEL);
#undef TAKE
    w->packed = -1;
    return memory;
}

kiln_status kiln_bf16_attention(const kiln_context *context, const kiln_attention_arguments *a) {
    const int64_t heads = a->batches * a->heads, threads = context->threads;
    if (heads == 0 || a->queries == 0 || a->value_depth == 0) return KILN_OK;
    plan p = {a, a->queries >= FEWEST_QUERIES_ON_TILES && kiln_amx_usable(),
              .key_panels = kiln_divide_up(a->keys, BF16_PANEL),
              .value_panels = kiln_divide_up(a->value_depth, BF16_PANEL),
              .scores_stride = odd_lines(kiln_round_up(a->keys, WIDE_LANES))};
    /* Smaller items if the threads would otherwise not get eight each. */
    int64_t blocks = kiln_divide_up(a->queries, BLOCK_QUERIES);
    p.item_queries = even_part(blocks, kiln_max(4, heads * blocks / (8 * threads)), 1) * BLOCK_QUERIES;
    if (heads < threads) p.item_queries = BLOCK_QUERIES;
    p.parts = kiln_divide_up(a->queries, p.item_queries);

    int64_t thread_bytes = sizeof(workspace) + (int64_t)lay_out(&p, &(workspace){0}, 0);
    p.workspaces = kiln_scratch(context, threads * thread_bytes);
    if (!p.workspaces) return KILN_OUT_OF_MEMORY;
    char *memory = (char *)(p.workspaces + threads);
    for (int64_t thread = 0; thread < threads; thread++)
        memory = lay_out(&p, &p.workspaces[thread], memory);
    bf16_parallel_for(context, run_item, &p, heads * p.parts);
    return KILN_OK;
}
