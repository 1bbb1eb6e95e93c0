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

#define ITEMS_PER_THREAD 3
#define FEWEST_ROWS 48
#define FEWEST_PAIRED_ROWS 34
/* From profiles on Zen 3: fetching a block of weights takes as long as multiplying it by so many
 * lines, and packing a band as long as so many of its items. */
#define FETCH_LINES 8
#define PACK_ITEMS 0.9f

static int pairs_pay(const kiln_gemm_arguments *g) { return HAS_SPARE_ADDERS && !g->unpaired; }

/* Below these sizes the extra passes over A, B and C cost more than is saved. */
int kiln_strassen_pays(const kiln_gemm_arguments *g) {
    if (!g->least_weights || g->least_weights[0] < 0) return 0;
    int64_t fewest_rows = pairs_pay(g) ? FEWEST_PAIRED_ROWS : FEWEST_ROWS;
    return g->item_rows >= 16 && g->rows >= fewest_rows && g->depth * g->columns >= 256 * 256;
}

/* ---- Products ---- */

/* The row of the packed weights that has depth `k` of a column. */
KILN_INLINE int64_t weight_row(const kiln_gemm_arguments *g, int64_t column, int64_t k) {
    return column / PANEL * g->depth + k;
}

/* Points the prefetching at `steps` rows of weights from `start` on, for so many products. */
static void look_ahead(band_state *s, int64_t start, int64_t steps, int products) {
    const strassen_plan *p = s->plan;
    int64_t step_bytes = PANEL * storage_bytes(p->gemm->storage);
    int64_t rounds = products * p->tiles * ((s->depth - paired_depth(p, s->depth) / 2) / STEP);
    s->ahead = (const char *)p->gemm->weights + start * step_bytes;
    s->turns = kiln_divide_up(steps * step_bytes, 2 * LINE_BYTES * rounds);
    s->pace = kiln_divide_up(steps * step_bytes, 2 * s->turns * rounds);
}

/* Adds the chunk whose weights begin at row `start` to each product's sums, and prefetches the one
 * that begins at `next`. `buffer` holds five blocks. */
static void multiply_chunk(band_state *s, int64_t start, int64_t next, float *sums, float *buffer) {
    const kiln_gemm_arguments *g = s->plan->gemm;
    int64_t block = s->depth * PANEL, steps = 2 * s->depth;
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
    _Alignas(KILN_ALIGNMENT) float buffer[5 * MOST_BLOCK_DEPTH * PANEL];
    float sums[]; /* For each WIDTH columns of an item. Spare room and the packed band follow. */
} workspace;

KILN_INLINE workspace *find_workspace(const strassen_plan *p, int32_t thread) {
    return (workspace *)(p->workspaces + thread * p->workspace_bytes);
}

/* The room for the sums of so many columns. */
KILN_INLINE int64_t sum_floats(const strassen_plan *p, int64_t columns) {
    return columns / WIDTH * (p->band_lines + 1) * LINE_SUMS;
}

KILN_INLINE int64_t count_chunks(const strassen_plan *p) {
    return kiln_divide_up(p->gemm->depth / 2, p->block_depth);
}

/* An item's share of the next band's rows. Packing has no products to hide its waiting behind. */
static row_stream share_of_next_band(const strassen_plan *p, int64_t band, int64_t part,
                                     int64_t columns) {
    const kiln_gemm_arguments *g = p->gemm;
    int64_t start = (band + 1) * p->band_lines;
    int64_t first = line_row(p, start + p->band_lines * part / p->across);
    int64_t rows = line_row(p, start + p->band_lines * (part + 1) / p->across) - first;
    int64_t tiles = kiln_divide_up(columns, WIDTH) * count_chunks(p) * PRODUCTS * p->tiles;
    return (row_stream){g->a + first * g->a_stride, rows, g->a_stride, g->depth,
                        .lines = kiln_divide_up(rows * (g->depth / LINE_FLOATS), tiles)};
}

/* Each chunk of the band meets all the item's columns while it is in the second-level cache. */
static void run_item(const void *arguments, int64_t item, int32_t thread) {
    const strassen_plan *p = arguments;
    const kiln_gemm_arguments *g = p->gemm;
    const int64_t band = item / p->across, first = item % p->across * p->item_columns;
    const int64_t end = kiln_min(g->columns, first + p->item_columns);
    workspace *w = find_workspace(p, thread);
    float *spare = w->sums + sum_floats(p, p->item_columns), *chunk = spare + spare_floats(p);
    /* Narrow weights are scaled only as they are widened. */
    uint64_t flushed = start_flushing(FLUSH_RESULTS | (g->widening_scales ? 0 : FLUSH_OPERANDS));
    if (w->band != band) kiln_strassen_pack(p, w->band = band, w->lines, chunk);
    band_state s = {p, .end = band_end(p, w->lines),
                    .next_band = share_of_next_band(p, band, item % p->across, end - first)};
    for (int64_t k = 0; k < g->depth; k += 2 * s.depth) {
        s.depth = kiln_min(p->block_depth, (g->depth - k) / 2), s.continues = k > 0;
        const int finishes = k + 2 * s.depth == g->depth;
        const int64_t after = finishes ? weight_row(g, end < g->columns ? end : 0, 0)
                                       : weight_row(g, first, k + 2 * s.depth);
        for (s.column = first; s.column < end; s.column += WIDTH) {
            float *sums = w->sums + sum_floats(p, s.column - first);
            int64_t next = s.column + WIDTH < end ? weight_row(g, s.column + WIDTH, k) : after;
            s.a = chunk, s.row = finishes ? w->lines->row : s.end;
            multiply_chunk(&s, weight_row(g, s.column, k), next, sums, w->buffer);
            if (!finishes) continue;
            stop_flushing(flushed);
            kiln_strassen_finish(p, w->lines, sums, s.column, spare);
            start_flushing(flushed);
        }
        chunk += PRODUCTS * product_floats(p, s.depth);
    }
    stop_flushing(flushed);
}

/* ---- The plan ---- */

/* More bands leave less to be packed twice, and fewer spread the cost of fetching the weights. */
static int64_t count_bands(const strassen_plan *p, int64_t threads) {
    const kiln_gemm_arguments *g = p->gemm;
    int64_t most_lines = kiln_min(g->blocking.rows / 2 ?: MOST_LINES, MOST_LINES);
    int64_t fewest = kiln_divide_up(p->lines, most_lines), best = fewest;
    int64_t most = kiln_min(fewest + threads - 1, p->lines / (2 * TILE_ROWS));
    float least = KILN_INFINITY;
    for (int64_t bands = fewest; bands <= most; bands++) {
        float items = kiln_divide_up(bands * kiln_divide_up(g->columns, WIDTH), threads);
        float cost = (kiln_divide_up(p->lines, bands) + FETCH_LINES) *
                     (items + kiln_divide_up(bands, threads) * PACK_ITEMS);
        if (cost < least) least = cost, best = bands;
    }
    return best;
}

/* A band that leaves the cache is read again for each item, so those are then as wide as their
 * sums allow, and as still leaves each thread several. On Zen 5 that gained 3% with paired steps.
 * Slower tiles have time to wait for the band, and with AVX2 it lost 5%. */
static int64_t choose_item_columns(const strassen_plan *p, int64_t band_floats, int64_t threads) {
    const kiln_gemm_arguments *g = p->gemm;
    if (g->blocking.columns) return g->blocking.columns;
    if (!p->pairs || count_chunks(p) == 1 || band_floats <= kiln_cache_floats / 2) return WIDTH;
    int64_t widths = kiln_divide_up(p->lines, p->band_lines) * kiln_divide_up(g->columns, WIDTH);
    int64_t shared = threads == 1 ? widths : widths / (ITEMS_PER_THREAD * threads);
    return kiln_max(1, kiln_min(kiln_cache_floats / 3 / sum_floats(p, WIDTH), shared)) * WIDTH;
}

static strassen_plan make_plan(const kiln_gemm_arguments *g, int64_t threads) {
    strassen_plan p = {g, .item_lines = kiln_divide_up(g->item_rows, 2), .pairs = pairs_pay(g)};
    p.lines = g->rows / g->item_rows * p.item_lines;
    p.band_lines = kiln_divide_up(p.lines, count_bands(&p, threads));
    p.tiles = kiln_divide_up(p.band_lines, TILE_ROWS);
    p.tile_lines = p.band_lines / p.tiles, p.taller_tiles = p.band_lines % p.tiles;
    int64_t usual_depth = g->depth / 2 <= MOST_BLOCK_DEPTH ? MOST_BLOCK_DEPTH : BLOCK_DEPTH;
    int64_t most_depth = kiln_min(g->blocking.depth ?: usual_depth, MOST_BLOCK_DEPTH);
    p.block_depth = even_part(g->depth / 2, most_depth, MAY_PAIR ? 2 * STEP : STEP);
    int64_t band_floats = count_chunks(&p) * PRODUCTS * product_floats(&p, p.block_depth);
    p.item_columns = even_part(g->columns, choose_item_columns(&p, band_floats, threads), WIDTH);
    p.across = kiln_divide_up(g->columns, p.item_columns);
    int64_t floats = sum_floats(&p, p.item_columns) + spare_floats(&p) + band_floats;
    p.workspace_bytes = kiln_round_up(sizeof(workspace) + floats * sizeof(float), KILN_ALIGNMENT);
    return p;
}

kiln_status kiln_strassen(const kiln_context *context, const kiln_gemm_arguments *g) {
    strassen_plan p = make_plan(g, context->threads);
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
