/* One level of Strassen's method, in Winograd's form, on the ordinary weight layout.
 *
 * It makes a 2 x 2 block product from seven products. The blocks are neighbouring rows,
 * neighbouring panels and the halves of a chunk of the depth. Where it pays, the tiles also take
 * steps in pairs, as strassen_bands.h describes.
 *
 * The packer scales each column to a norm near 1, and each row is scaled likewise at run time, so
 * that no block's errors swamp another's. strassen_guard.h says which rows take part. Their
 * terms then add up to so much that subnormals can be flushed.
 */
#include "strassen.h"
#include "float_mode.h"
#include "strassen_guard.h"
#include "strassen_tiles.h"
#include "traits.h"

#define MOST_LINES 160 /* In a band. */
/* From profiles on Zen 3: fetching a block of weights takes as long as multiplying it by so many
 * lines, and packing a band as long as so many of its items. */
#define FETCH_LINES 8
#define PACK_ITEMS 0.9f

static int pairs_pay(void) { return HAS_SPARE_ADDERS; }

/* Below these sizes the extra passes over A, B and C cost more than is saved. */
int kiln_strassen_pays(const kiln_gemm_arguments *g) {
    if (!g->least_weights || g->least_weights[0] < 0) return 0;
    int64_t fewest_rows = pairs_pay() ? 34 : 48;
    return g->item_rows >= 16 && g->rows >= fewest_rows && g->depth * g->columns >= 256 * 256;
}

/* ---- Products ---- */

/* Points the prefetching at `steps` rows of weights from `start` on, for so many products. */
static void look_ahead(band_state *s, int64_t start, int64_t steps, int products) {
    const kiln_gemm_arguments *g = s->plan->gemm;
    int64_t step_bytes = PANEL * storage_bytes(g->storage);
    s->ahead = (const char *)g->weights + start * step_bytes;
    int64_t fetches = products * s->plan->tiles * (s->depth / STEP) * FETCHES;
    s->pace = kiln_divide_up(steps * step_bytes, fetches);
}

/* Adds the chunk from depth `k` on to each product's sums. `buffer` holds five blocks. */
static void multiply_chunk(band_state *s, int64_t k, float *sums, float *buffer) {
    const kiln_gemm_arguments *g = s->plan->gemm;
    int64_t block = s->depth * PANEL, steps = 2 * s->depth;
    int64_t start = s->column / PANEL * g->depth + k;
    int64_t next = start + steps + (k + steps == g->depth ? g->depth : 0);
    const float *b11 = kiln_gemm_weights(g, start, steps, buffer + block), *b21 = b11 + block;
    const float *b12 = kiln_gemm_weights(g, start + g->depth, steps, buffer + 3 * block);
    const float *b22 = b12 + block, *last = buffer;
    /* In this order nearly every difference finds one of its terms in the first-level cache. */
    const float *operands[PRODUCTS][2] = {{b11}, {b12, b11}, {b22, last}, {last, b21},
                                          {b21}, {b22, b12}, {b22}};
    for (int i = 0; i < PRODUCTS; i++) {
        /* Each quarter is asked for shortly before its first use, lest A push it out again. */
        if (i == 0) look_ahead(s, start + g->depth + s->depth, s->depth, 1);
        if (i == 1) look_ahead(s, start + s->depth, s->depth, 2);
        if (i == 3) look_ahead(s, next, s->plan->block_depth, 2);
        if (i == 5) look_ahead(s, next + g->depth, s->plan->block_depth, 2);
        operand b = {operands[i][0], operands[i][1], buffer};
        kiln_strassen_multiply(s, b, sums + i * PANEL);
    }
}

/* ---- Work items ---- */

/* Each thread packs the bands that it works on for itself. Sharing them would save work, but costs
 * more: a barrier, and lines that pass from one core's cache to another's and back. */
typedef struct {
    int64_t band; /* The one that is packed, or -1. */
    line lines[MOST_LINES];
    _Alignas(KILN_ALIGNMENT) float buffer[5 * BLOCK_DEPTH * PANEL];
    float sums[(MOST_LINES + 1) * LINE_SUMS];
    float packed[];
} workspace;

KILN_INLINE workspace *find_workspace(const strassen_plan *p, int32_t thread) {
    return (workspace *)(p->workspaces + thread * p->workspace_bytes);
}

static void run_item(const void *arguments, int64_t item, int32_t thread) {
    const strassen_plan *p = arguments;
    const kiln_gemm_arguments *g = p->gemm;
    workspace *w = find_workspace(p, thread);
    int64_t band = item / p->across;
    /* Narrow weights are scaled only as they are widened. */
    uint64_t flushed = start_flushing(FLUSH_RESULTS | (g->widening_scales ? 0 : FLUSH_OPERANDS));
    if (w->band != band) kiln_strassen_pack(p, w->band = band, w->lines, w->packed);
    band_state s = {p, w->packed, .end = band_end(p, w->lines), .column = item % p->across * WIDTH};
    for (int64_t k = 0; k < g->depth; k += 2 * s.depth) {
        s.depth = kiln_min(p->block_depth, (g->depth - k) / 2);
        s.continues = k > 0;
        s.row = k + 2 * s.depth == g->depth ? w->lines->row : s.end;
        multiply_chunk(&s, k, w->sums, w->buffer);
    }
    stop_flushing(flushed);
    kiln_strassen_finish(p, w->lines, w->sums, s.column);
}

/* More bands leave less to be packed twice, and fewer spread the cost of fetching the weights. */
static int64_t count_bands(const strassen_plan *p, int64_t threads) {
    int64_t fewest = kiln_divide_up(p->lines, MOST_LINES), best = fewest;
    int64_t most = kiln_min(fewest + threads - 1, p->lines / (2 * TILE_ROWS));
    float least = KILN_INFINITY;
    for (int64_t bands = fewest; bands <= most; bands++) {
        float items = kiln_divide_up(bands * p->across, threads);
        float cost = (kiln_divide_up(p->lines, bands) + FETCH_LINES) *
                     (items + kiln_divide_up(bands, threads) * PACK_ITEMS);
        if (cost < least) least = cost, best = bands;
    }
    return best;
}

kiln_status kiln_strassen(const kiln_context *context, const kiln_gemm_arguments *g) {
    strassen_plan p = {g, .item_lines = kiln_divide_up(g->item_rows, 2)};
    p.lines = g->rows / g->item_rows * p.item_lines;
    p.across = kiln_divide_up(g->columns, WIDTH);
    p.band_lines = kiln_divide_up(p.lines, count_bands(&p, context->threads));
    p.tiles = kiln_divide_up(p.band_lines, TILE_ROWS);
    p.tile_lines = p.band_lines / p.tiles, p.taller_tiles = p.band_lines % p.tiles;
    p.pairs = pairs_pay();
    p.block_depth = even_part(g->depth / 2, BLOCK_DEPTH, MAY_PAIR ? 2 * STEP : STEP);
    int64_t chunks = kiln_divide_up(g->depth / 2, p.block_depth);
    int64_t packed = chunks * PRODUCTS * product_floats(&p, p.block_depth);
    p.workspace_bytes = sizeof(workspace) + packed * sizeof(float);
    /* The guard is done with its memory before the workspaces are used. */
    int64_t bytes = kiln_max(context->threads * p.workspace_bytes, kiln_strassen_exclude_bytes(g));
    p.workspaces = kiln_scratch(context, bytes + g->rows);
    if (!p.workspaces) return KILN_OUT_OF_MEMORY;
    p.excluded = p.workspaces + bytes;
    uint64_t flushed = start_flushing(FLUSH_RESULTS | FLUSH_OPERANDS);
    int any_takes_part = kiln_strassen_exclude(context, g, p.excluded, p.workspaces);
    stop_flushing(flushed);
    if (!any_takes_part) return kiln_gemm_plainly(context, g);
    for (int32_t thread = 0; thread < context->threads; thread++)
        find_workspace(&p, thread)->band = -1;
    kiln_parallel_for(context, run_item, &p, kiln_divide_up(p.lines, p.band_lines) * p.across);
    return KILN_OK;
}
