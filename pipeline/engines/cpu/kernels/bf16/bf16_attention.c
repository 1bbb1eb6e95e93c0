/* A head's keys and values are packed once, as right operands. Each block of queries then gets its
 * whole rows of scores, so the masks and the output are read and written as they lie. */
#include "bf16_attention.h"
#include "bf16_gather.h"
#include "bf16_panels.h"
#include "bf16_softmax.h"
#include "bf16_threads.h"

#define BLOCK_QUERIES BF16_TILE_ROWS
#define FEWEST_QUERIES_ON_TILES 5

/* A thread's scratch. The arrays follow, and each starts a cache line. */
typedef struct {
    bf16_workspace head; /* It holds the keys and values of a head. */
    enum { UNCHECKED, ALL_MODEST, NOT_MODEST } size;
    bf16 *keys, *values, *queries, *weights;
    float *scores, *sums;
} workspace;

typedef struct {
    const kiln_attention_arguments *a;
    int on_tiles;
    int64_t item_queries, parts; /* A head is cut into `parts` items. */
    int64_t key_panels, value_panels, scores_stride;
    bf16_scratch scratch;
} plan;

/* Of the arguments `a`: where a row of a mask lies, and where one of an operand does. */
#define OFFSET(name, b, h, r) \
    ((b) * a->name##_strides.batch + (h) * a->name##_strides.head + (r) * a->name##_strides.row)
#define ROW(name, b, h, r) element_at(a->name, a->name##_is_narrow, OFFSET(name, b, h, r))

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
    const int64_t stride = bf16_row_stride(a->depth), padded = kiln_round_up(a->depth, BF16_STEP);
    for (int64_t r = 0; modest && r < rows->count; r++)
        modest = is_modest(w->queries + r * stride, padded);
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
    bf16_take_rows(w->queries, ROW(query, batch, head, query), a->query_is_narrow,
                   a->query_strides.row, count, a->depth);
    score_rows rows = {a, count, w->scores, p->scores_stride,
                       a->keep ? a->keep + OFFSET(keep, batch, head, query) : 0,
                       a->bias ? a->bias + OFFSET(bias, batch, head, query) : 0};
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
        void *to = ROW(output, batch, head, query + r);
        for (int64_t c = 0; c < columns; c += BF16_LANES) {
            doubled x = doubled_load(w->sums + r * stride + c, columns - c) * inverses[r];
            store_as(element_at(to, narrow, c), narrow, x, columns - c);
        }
    }
}

static void pack_head(const kiln_attention_arguments *a, workspace *w, int64_t batch,
                      int64_t head) {
    bf16_matrix keys = {ROW(key, batch, head, 0), a->key_is_narrow, a->depth, a->keys,
                        a->key_strides.row};
    bf16_matrix values = {ROW(value, batch, head, 0), a->value_is_narrow, a->keys, a->value_depth,
                          a->value_strides.row};
    kiln_bf16_pack_by_column(w->keys, &keys, w->queries);
    kiln_bf16_pack_by_step(w->values, &values);
    w->size = UNCHECKED;
}

static void run_item(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const kiln_attention_arguments *a = p->a;
    workspace *w = bf16_workspace_of(p->scratch, thread);
    const int64_t batch = item / p->parts / a->heads, head = item / p->parts % a->heads;
    const int64_t shared = head / kiln_max(a->group, 1);
    if (!bf16_holds(&w->head, batch * a->heads + shared)) pack_head(a, w, batch, shared);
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
    int64_t most = heads < threads ? 1 : kiln_max(4, heads * blocks / (8 * threads));
    p.item_queries = even_part(blocks, most, 1) * BLOCK_QUERIES;
    p.parts = kiln_divide_up(a->queries, p.item_queries);

    int64_t thread_bytes = sizeof(workspace) + (int64_t)lay_out(&p, &(workspace){0}, 0);
    p.scratch = bf16_scratch_for(context, thread_bytes);
    if (!p.scratch.memory) return KILN_OUT_OF_MEMORY;
    for (int32_t thread = 0; thread < threads; thread++) {
        workspace *w = bf16_workspace_of(p.scratch, thread);
        lay_out(&p, w, (char *)(w + 1));
    }
    bf16_parallel_for(context, run_item, &p, heads * p.parts);
    return KILN_OK;
}
