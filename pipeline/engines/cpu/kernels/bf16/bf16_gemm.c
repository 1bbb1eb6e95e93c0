/* The windows of a band of pixels are gathered into rows, which then meet each strip of the
 * weights, a block at a time. A copy costs a cycle or two for each vector, and lets the one
 * micro-kernel serve every window, type and instruction set.
 *
 * Small weights stay in the second-level cache, and the images are what comes from memory: a band
 * is one block, and prefetches the pixels of the next. With large weights each strip prefetches
 * the next, and bands are tall, to hide the time that this takes.
 */
#include "bf16_gemm.h"
#include "bf16_gather.h"
#include "bf16_threads.h"

#define SHORT_BAND_ROWS 48 /* Whole tiles of six rows or of eight. */
#define RESIDENT_BYTES (320 << 10) /* A third of the second-level cache of Zen 4 and 5. */
#define FEWEST_ROWS_TO_RESIDE 256 /* With fewer, the first reading of the weights counts too. */
#define FEWEST_ROWS_ON_TILES 5 /* Fewer are bound by memory on vectors too. */
#define ITEM_WORK (16 * ITEM_PRODUCTS) /* About five microseconds on vectors. */

typedef struct {
    const kiln_bf16_gemm_arguments *a;
    int64_t pixels, depth, panels, strips; /* The last two are of one group. */
    int on_tiles, resident;
    int in_place; /* Whether the input is the left operand as it stands. */
    int64_t row_unit, band_rows, item_strips, shares; /* A band of a group is `shares` items. */
    bf16_scratch scratch;
} gemm_plan;

typedef struct {
    bf16_workspace head; /* It holds a band of one group. */
    float sums[BF16_MOST_SUMS];
    bf16 rows[];
} workspace;

typedef struct {
    int64_t group, row, rows;
    const bf16 *left;
    int64_t stride;
    const char *ahead; /* What is left to prefetch, */
    int64_t row_ahead; /* and so many bytes of it for each row that is multiplied. */
} band;

static void multiply_strip(const gemm_plan *plan, band *b, int64_t strip, float *sums) {
    const kiln_bf16_gemm_arguments *a = plan->a;
    const int64_t panel = strip * STRIP_PANELS, size = bf16_panel_size(plan->depth);
    const int64_t panels = kiln_min(STRIP_PANELS, plan->panels - panel);
    const int64_t column = panel * BF16_PANEL;
    bf16_block block = {.panels = panels, .depth = plan->depth, .left_stride = b->stride,
                        .right = a->weights + (b->group * plan->panels + panel) * size,
                        .right_stride = size, .sums = sums, .sums_stride = panels * BF16_PANEL};
    bf16_sums done = {sums, block.sums_stride, .column = b->group * a->filters + column,
                      .columns = kiln_min(STRIP_COLUMNS, a->filters - column)};
    if (!plan->resident) {
        b->ahead = (const char *)(block.right + panels * size);
        b->row_ahead = kiln_divide_up(STRIP_PANELS * size * sizeof(bf16), b->rows);
    }
    const int64_t height = even_part(b->rows, BLOCK_ROWS, plan->row_unit);
    for (int64_t row = 0; row < b->rows; row += height) {
        block.rows = done.rows = kiln_min(height, b->rows - row);
        block.left = b->left + row * b->stride;
        block.ahead = b->ahead, block.ahead_bytes = block.rows * b->row_ahead;
        b->ahead += block.ahead_bytes;
        kiln_bf16_multiply(&block, plan->on_tiles);
        int moves_down = plan->resident || row + height < b->rows;
        done.row = b->row + row, done.rows_to_next = moves_down ? height : -row;
        done.columns_to_next = moves_down ? 0 : STRIP_COLUMNS;
        kiln_bf16_finish(&a->output, &done);
    }
}

/* Aims the prefetching at the lowest line that the next band reads, as the others are cached. */
static void aim_at_next_band(const gemm_plan *plan, band *b) {
    const kiln_bf16_gemm_arguments *a = plan->a;
    const kiln_window *w = &a->window;
    if (w->ring) return;
    window_position at = kiln_window_position(w, b->row + b->rows - 1);
    int64_t start = at.image * w->image_pitch +
                    axis_input(&w->depth, at.z, w->depth.taps - 1) * w->depth.pitch +
                    axis_input(&w->height, at.y, w->height.taps - 1) * w->height.pitch +
                    axis_input(&w->width, at.x + 1, w->width.taps - 1) * w->width.pitch;
    b->ahead = element_at(a->input, a->input_is_narrow, start);
    b->row_ahead = kiln_divide_up(
        w->width.stride * w->width.pitch * element_bytes(a->input_is_narrow), plan->strips);
}

static void run_item(const void *arguments, int64_t item, int32_t thread) {
    const gemm_plan *plan = arguments;
    const kiln_bf16_gemm_arguments *a = plan->a;
    workspace *own = bf16_workspace_of(plan->scratch, thread);
    const int64_t number = item / plan->shares, first = item % plan->shares * plan->item_strips;
    band b = {number % a->groups, number / a->groups * plan->band_rows,
              .left = own->rows, .stride = bf16_row_stride(plan->depth)};
    b.rows = kiln_min(plan->band_rows, plan->pixels - b.row);
    const void *input = element_at(a->input, a->input_is_narrow, b.group * a->channels);
    if (plan->in_place) {
        b.stride = a->window.width.stride * a->window.width.pitch;
        b.left = (const bf16 *)input + b.row * b.stride;
    } else if (!bf16_holds(&own->head, number)) {
        bf16_image image = {input, a->input_is_narrow, a->channels, &a->window};
        kiln_bf16_gather(own->rows, b.stride, &image, b.row, b.rows);
    }
    if (plan->resident && b.group == 0) aim_at_next_band(plan, &b);
    if (plan->on_tiles) amx_begin();
    for (int64_t strip = first; strip < kiln_min(first + plan->item_strips, plan->strips); strip++)
        multiply_strip(plan, &b, strip, own->sums);
    if (plan->on_tiles) amx_end();
}

/* Whether each pixel of the result reads one pixel of the input, and those are evenly spaced. */
static int is_matrix(const kiln_window *w) {
    const kiln_axis *axes[] = {&w->width, &w->height, &w->depth};
    int64_t span = w->width.stride * w->width.pitch;
    for (int i = 0; i < 3; span *= axes[i++]->outputs) {
        const kiln_axis *axis = axes[i];
        int64_t last = axis_input(axis, axis->outputs - 1, 0);
        if (axis->taps > 1 || axis->pad || !axis_holds(axis, last)) return 0;
        if (axis->outputs > 1 && axis->stride * axis->pitch != span) return 0;
    }
    return w->images == 1 || w->image_pitch == span;
}

static gemm_plan plan_operands(const kiln_bf16_gemm_arguments *a) {
    gemm_plan p = {a, window_pixels(&a->window), window_taps(&a->window) * a->channels};
    p.panels = kiln_divide_up(a->filters, BF16_PANEL);
    p.strips = kiln_divide_up(p.panels, STRIP_PANELS);
    p.on_tiles = p.pixels >= FEWEST_ROWS_ON_TILES && kiln_amx_usable();
    p.row_unit = p.on_tiles ? BF16_TILE_ROWS : 1;
    p.in_place = a->input_is_narrow && !p.on_tiles && is_matrix(&a->window) &&
                 (a->channels | a->window.width.pitch) % BF16_GROUP == 0;
    return p;
}

static void plan_for_small_weights(gemm_plan *p) {
    p->resident = p->shares = 1;
    p->item_strips = p->strips;
    p->band_rows = p->on_tiles ? BLOCK_ROWS : SHORT_BAND_ROWS;
}

static void plan_for_large_weights(gemm_plan *p, int64_t threads) {
    int64_t most = (p->a->band_kilobytes << 10) / (bf16_row_stride(p->depth) * sizeof(bf16));
    int64_t bands = kiln_divide_up(p->pixels, kiln_max(most, BF16_TILE_ROWS));
    bands = bf16_share_bands(bands, p->a->groups * p->strips, p->pixels, threads);
    p->band_rows = kiln_round_up(kiln_divide_up(p->pixels, bands), p->row_unit);
    /* A few rows take as long as eight, which is the pace of memory. */
    int64_t strip_work = kiln_max(p->band_rows, 8) * kiln_max(p->depth, BF16_STEP) * STRIP_COLUMNS;
    p->item_strips = kiln_divide_up(p->on_tiles ? 4 * ITEM_WORK : ITEM_WORK, strip_work);
    p->shares = kiln_divide_up(p->strips, p->item_strips);
}

KILN_INLINE int64_t workspace_bytes(int64_t rows, int64_t depth) {
    return sizeof(workspace) + rows * bf16_row_stride(depth) * sizeof(bf16);
}

KILN_INLINE int64_t count_items(const gemm_plan *p) {
    return kiln_divide_up(p->pixels, p->band_rows) * p->a->groups * p->shares;
}

int64_t kiln_bf16_gemm_alone_bytes(int64_t depth) { return workspace_bytes(BLOCK_ROWS, depth); }

void kiln_bf16_gemm_alone(const kiln_bf16_gemm_arguments *a, void *scratch) {
    gemm_plan plan = plan_operands(a);
    plan_for_small_weights(&plan);
    plan.band_rows = even_part(plan.pixels, BLOCK_ROWS, plan.row_unit);
    plan.scratch.memory = scratch;
    ((bf16_workspace *)scratch)->held = -1;
    for (int64_t item = 0, end = count_items(&plan); item < end; item++) run_item(&plan, item, 0);
}

kiln_status kiln_bf16_gemm(const kiln_context *context, const kiln_bf16_gemm_arguments *a) {
    if (!window_pixels(&a->window) || !a->filters) return KILN_OK;
    gemm_plan plan = plan_operands(a);
    int64_t weight_bytes = a->groups * plan.panels * bf16_panel_size(plan.depth) * sizeof(bf16);
    if (weight_bytes <= RESIDENT_BYTES && plan.pixels > FEWEST_ROWS_TO_RESIDE)
        plan_for_small_weights(&plan);
    else
        plan_for_large_weights(&plan, context->threads);
    int64_t gathered_rows = plan.in_place ? 0 : plan.band_rows;
    plan.scratch = bf16_scratch_for(context, workspace_bytes(gathered_rows, plan.depth));
    if (!plan.scratch.memory) return KILN_OUT_OF_MEMORY;
    bf16_parallel_for(context, run_item, &plan, count_items(&plan));
    return KILN_OK;
}
