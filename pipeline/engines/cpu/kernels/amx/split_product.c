/* A work item splits a band of rows, which stays in the second-level cache, and passes its panels
 * over it. Each panel is split while the tiles work on the one before. */
#include "split_product.h"

#if MAY_HAVE_AMX_TILE

/* With these a band has 128 rows or more, and takes under half of a 2 MB cache. */
#define MOST_DEPTH 768
#define BAND_BYTES (768 << 10)
#define MOST_BAND_ROWS 256 /* So that a shallow band's results stay there too. */

typedef struct {
    const kiln_split_product *product;
    kiln_epilogue early;
    int64_t block_depth, panel_bytes; /* The size of a split panel is also that of 32 rows. */
    int64_t height, width, across;    /* The size of an item, and how many lie side by side. */
    char *scratch;
    int64_t thread_bytes;
} split_plan;

/* An item's rows and columns, over the terms from `first` on. */
typedef struct {
    int64_t row, rows, column, columns, first, depth;
    char *band, *panels; /* The split rows, and two split panels. */
    float *buffer;       /* For the readers. */
    magnitudes seen;
} split_pass;

/* ---- The guard ----
 *
 * The parts of infinity sum to NaN, and the unit drops what is below 2^-126. A result that this
 * may have touched is summed again plainly. Its own row and column alone decide that, so results
 * do not depend on how the work was cut: the magnitudes of a whole item only rule it out quickly.
 */

/* A sum below this is in doubt. Each term loses under 2^-122 times the greatest magnitude, or 1,
 * and that must be lost in the rounding of the sum, or of the bias. */
KILN_INLINE vector least_trusted(const kiln_split_product *p, magnitudes seen, int64_t column) {
    bit_vector infinity = MAGNITUDE(KILN_INFINITY);
    bit_vector bits = __builtin_elementwise_min(seen.greatest, infinity);
    vector least = vector_max(1, (vector)(bits >> 1)) * (0x1p-98f * p->depth);
    if (p->epilogue.bias) {
        vector bias = vector_load_masked(p->epilogue.bias + column, p->columns - column);
        if (p->column_scales) bias /= vector_load(p->column_scales + column);
        least = vector_select(vector_abs(bias) > least, 0, least);
    }
    return vector_select(holds_tiny(seen), least, 0);
}

KILN_INLINE int_vector in_doubt(vector sum, vector least) {
    return ~((vector_abs(sum) >= least) & (vector_abs(sum) < KILN_INFINITY));
}

__attribute__((noinline)) static void settle_row(const kiln_split_product *p, int64_t row,
                                                 int64_t column, float *sums) {
    _Alignas(KILN_ALIGNMENT) float row_buffer[SPLIT_STEP], panel_buffer[SPLIT_STEP * PANEL];
    magnitudes own[TILE_VECTORS] = {NO_MAGNITUDES, NO_MAGNITUDES};
    vector plain[TILE_VECTORS] = {0};
    for (int64_t first = 0; first < p->depth; first += SPLIT_STEP) {
        int64_t depth = kiln_min(SPLIT_STEP, p->depth - first);
        const float *a = p->read_row(p->source, row, first, depth, row_buffer);
        const float *b = p->read_panel(p->source, column / PANEL, first, depth, panel_buffer);
        _Pragma("nounroll") for (int64_t k = 0; k < depth; k++) EACH_VECTOR(v) {
            vector weights = vector_load(b + k * PANEL + v * LANES);
            note_magnitude(&own[v], a[k]), note_magnitude(&own[v], weights);
            plain[v] += a[k] * weights;
        }
    }
    EACH_VECTOR(v) {
        vector sum = vector_load(sums + v * LANES);
        int_vector doubted = in_doubt(sum, least_trusted(p, own[v], column + v * LANES));
        vector_store(sums + v * LANES, vector_select(doubted, plain[v], sum));
    }
}

/* ---- A block of results ---- */

/* Adds the earlier passes' sums, and after the last pass applies the guard and a light epilogue. */
__attribute__((noinline)) static void finish_block(const split_plan *plan, const split_pass *s,
                                                   int64_t row, int64_t column, float *sums) {
    const kiln_split_product *p = plan->product;
    const kiln_epilogue e = plan->early;
    const int64_t end = kiln_min(row + SPLIT_ROWS, s->row + s->rows), stride = p->c_stride;
    const int64_t columns = p->columns - column;
    const int continues = s->first > 0, finishes = s->first + s->depth == p->depth;
    vector least[TILE_VECTORS], scales[TILE_VECTORS];
    EACH_VECTOR(v) {
        least[v] = least_trusted(p, across_lanes(s->seen), column + v * LANES);
        scales[v] = p->column_scales ? vector_load(p->column_scales + column + v * LANES) : 1;
    }
    for (float *c = p->c + row * stride + column; row < end; row++, c += stride, sums += PANEL) {
        tile t;
        EACH_VECTOR(v) t.sums[0][v] = vector_load(sums + v * LANES);
        if (continues) tile_add(&t, 1, c, 0, columns);
        if (!finishes) {
            tile_store(&t, 1, c, 0, columns);
            continue;
        }
        int_vector doubted = 0;
        EACH_VECTOR(v)
            doubted |= in_doubt(t.sums[0][v], least[v]) & first_lanes(columns - v * LANES);
        if (__builtin_expect(vector_any(doubted), 0)) {
            tile_store(&t, 1, sums, 0, PANEL);
            settle_row(p, row, column, sums);
            EACH_VECTOR(v) t.sums[0][v] = vector_load(sums + v * LANES);
        }
        EACH_VECTOR(v) t.sums[0][v] *= scales[v];
        if (e.bias) tile_add(&t, 1, e.bias + column, 0, columns);
        const float *residual = e.residual ? e.residual + row * e.residual_stride + column : 0;
        tile_finish_lightly(&t, 1, &e, c, 0, residual, columns);
    }
}

KILN_INLINE void prefetch_block(const float *matrix, int64_t stride, int64_t row, int64_t column) {
    _Pragma("nounroll") for (int64_t r = row; r < row + SPLIT_ROWS; r++)
        EACH_VECTOR(v) __builtin_prefetch(matrix + r * stride + column + v * LANES, 0, 2);
}

/* ---- Items ---- */

/* Past the pass's last panel there is nothing to split. */
KILN_INLINE panel_splitter start_panel(int parts, const split_plan *plan, const split_pass *s,
                                       int64_t column) {
    const kiln_split_product *p = plan->product;
    int64_t panel = column / PANEL, depth = column < s->column + s->columns ? s->depth : 0;
    return (panel_splitter){depth ? p->read_panel(p->source, panel, s->first, depth, s->buffer) : 0,
                            depth, s->panels + panel % 2 * plan->panel_bytes,
                            .turns = part_products(parts) * kiln_divide_up(s->rows, SPLIT_ROWS)};
}

KILN_INLINE void run_pass(int parts, const split_plan *plan, split_pass *s) {
    const kiln_split_product *p = plan->product;
    const int64_t steps = kiln_divide_up(s->depth, SPLIT_STEP), end = s->column + s->columns;
    _Alignas(KILN_ALIGNMENT) float sums[SPLIT_ROWS * PANEL];
    magnitudes seen = s->seen;
    /* The last block's spare rows hold anything, and their sums are dropped. */
    for (int64_t r = 0; r < s->rows; r++) {
        const float *terms = p->read_row(p->source, s->row + r, s->first, s->depth, s->buffer);
        split_row(parts, terms, s->depth, s->band, r, &seen);
    }
    panel_splitter next = start_panel(parts, plan, s, s->column);
    for (int64_t column = s->column; column < end; column += PANEL) {
        split_the_rest(parts, &next, &seen);
        s->seen = seen;
        const char *rows = s->band, *panel = next.to;
        next = start_panel(parts, plan, s, column + PANEL);
        for (int64_t row = s->row; row < s->row + s->rows; row += SPLIT_ROWS) {
            prefetch_block(p->c, p->c_stride, row, column);
            if (p->epilogue.residual)
                prefetch_block(p->epilogue.residual, p->epilogue.residual_stride, row, column);
            multiply_split(parts, rows, panel, steps, sums, &next, &seen);
            finish_block(plan, s, row, column, sums);
            rows += steps * parts * PART_BYTES;
        }
    }
}

static void run_item(const void *arguments, int64_t item, int32_t thread) {
    const split_plan *plan = arguments;
    const kiln_split_product *p = plan->product;
    split_pass s = {item / plan->across * plan->height, .column = item % plan->across * plan->width,
                    .band = plan->scratch + thread * plan->thread_bytes, .seen = NO_MAGNITUDES};
    s.rows = kiln_min(plan->height, p->rows - s.row);
    s.columns = kiln_min(plan->width, p->columns - s.column);
    s.panels = s.band + plan->height / SPLIT_ROWS * plan->panel_bytes;
    s.buffer = (float *)(s.panels + 2 * plan->panel_bytes);
    amx_begin();
    for (; s.first < p->depth; s.first += s.depth) {
        s.depth = kiln_min(plan->block_depth, p->depth - s.first);
        FOR_PARTS(p->parts, run_pass, plan, &s);
    }
    amx_end();
    if (!epilogue_is_light(&p->epilogue))
        kiln_epilogue_finish(&p->epilogue, p->c + s.row * p->c_stride + s.column, p->c_stride,
                             s.row, s.column, s.rows, s.columns);
}

/* Each item splits its own rows and panels, so there are few: the cut that ends soonest. */
static void cut_items(split_plan *plan, int64_t threads) {
    const kiln_split_product *p = plan->product;
    int64_t blocks = kiln_divide_up(p->rows, SPLIT_ROWS);
    int64_t panels = kiln_divide_up(p->columns, PANEL);
    float soonest = KILN_INFINITY;
    int64_t most = kiln_min(BAND_BYTES / plan->panel_bytes, MOST_BAND_ROWS / SPLIT_ROWS);
    for (int64_t tall = kiln_min(most, blocks); tall > 0; tall--) {
        int64_t bands = kiln_divide_up(blocks, tall);
        int64_t height = even_part(blocks, tall, 1) * SPLIT_ROWS;
        int64_t width = kiln_divide_up(panels, kiln_max(1, threads / bands)) * PANEL;
        int64_t across = kiln_divide_up(p->columns, width);
        /* An item's first panel is split before the tiles can start. */
        float start = splitting_cost(p->parts) * kiln_divide_up(p->depth, SPLIT_STEP);
        float rounds = kiln_divide_up(bands * across, threads);
        float time = rounds * (start + split_cost(p, height, width));
        if (time >= soonest * 0.95f) continue; /* Taller bands read the weights less often. */
        soonest = time;
        plan->height = height, plan->width = width, plan->across = across;
    }
}

kiln_status kiln_split_multiply(const kiln_context *context, const kiln_split_product *p) {
    split_plan plan = {p, epilogue_for_tiles(&p->epilogue),
                       .block_depth = even_part(p->depth, MOST_DEPTH, SPLIT_STEP)};
    plan.panel_bytes = plan.block_depth / SPLIT_STEP * p->parts * PART_BYTES;
    cut_items(&plan, context->threads);
    plan.thread_bytes = (plan.height / SPLIT_ROWS + 2) * plan.panel_bytes +
                        plan.block_depth * PANEL * sizeof(float);
    plan.scratch = kiln_scratch(context, context->threads * plan.thread_bytes);
    if (!plan.scratch) return KILN_OUT_OF_MEMORY;
    kiln_parallel_for(context, run_item, &plan, kiln_divide_up(p->rows, plan.height) * plan.across);
    return KILN_OK;
}

#endif
