#include "convolution.h"

/* A work item passes each of its panels over one block of pixels. The block's inputs should stay
 * in the second-level cache, and it should have enough pixels to hide the fetching of weights. */
#define BLOCK_FLOATS (32 * 1024)
#define FEWEST_BLOCK_PIXELS 96
#define MOST_BLOCK_PIXELS 240
/* Weights of up to this size stay in that cache from one block to the next. */
#ifndef RESIDENT_FLOATS
#define RESIDENT_FLOATS (48 * 1024)
#endif

typedef struct {
    const kiln_convolution_arguments *a;
    window_scratch scratch;
    int64_t pixels, taps;
    int64_t blocks;       /* Of pixels. */
    int64_t panel_shares; /* Work items for each block. */
} convolution_plan;

typedef struct {
    const float *weights, *ahead;
    int prefetches_input;    /* Instead of the next panel. */
    int64_t channel;         /* The first that its group reads. */
    int64_t column, columns; /* Its first filter, and how many its group has from there on. */
} panel_view;

KILN_INLINE void convolve_tile(int rows, int vectors, const convolution_plan *plan,
                               panel_view *panel, const float *const *table, int64_t pixel) {
    const kiln_convolution_arguments *a = plan->a;
    const float *weights = panel->weights, *ahead = panel->ahead;
    tile t;
    tile_begin(&t, rows, &a->epilogue, panel->column, panel->columns);
    for (int64_t tap = 0, line = 0; tap < plan->taps; tap++, table += TILE_ROWS) {
        if (panel->prefetches_input && tap == line) {
            ahead = table[0] + 2 * TILE_ROWS * a->window.width.stride * a->window.width.pitch;
            line += a->window.width.taps;
        }
        const float *left[TILE_ROWS];
        KILN_UNROLL for (int r = 0; r < rows; r++) left[r] = table[r] + panel->channel;
        ahead = tile_multiply_rows(&t, rows, left, weights, a->channels, ahead);
        weights += a->channels * PANEL;
    }
    panel->ahead = ahead;
    /* Sums that are overwritten here are never computed. */
    TILE_EACH(rows, r, v) if (v >= vectors) t.sums[r][v] = vector_splat(0);
    float *output = a->output + pixel * a->output_stride + panel->column;
    tile_finish(&t, rows, &a->epilogue, output, a->output_stride, pixel, panel->column,
                panel->columns);
}

static void convolve_panel(const convolution_plan *plan, int64_t number, const float *const *table,
                           int64_t pixel, int64_t end) {
    const kiln_convolution_arguments *a = plan->a;
    int64_t group_panels = kiln_divide_up(a->filters, PANEL);
    int64_t group = number / group_panels, filter = number % group_panels * PANEL;
    int64_t floats = plan->taps * a->channels * PANEL;
    panel_view panel = {
        .weights = a->weights + number * floats,
        .ahead = a->weights + (number + 1) * floats,
        .prefetches_input = number == 0 && a->groups * group_panels * floats <= RESIDENT_FLOATS,
        .channel = group * a->channels,
        .column = group * a->filters + filter,
        .columns = a->filters - filter,
    };
    for (int rows; pixel < end; pixel += rows, table += plan->taps * TILE_ROWS) {
        rows = tile_height(end - pixel);
        if (panel.ahead >= panel.weights + 2 * floats) panel.ahead = panel.weights;
        if (rows == TILE_ROWS && panel.columns <= LANES)
            convolve_tile(TILE_ROWS, 1, plan, &panel, table, pixel);
        else
            TILE_FOR_ROWS(rows, convolve_tile, TILE_VECTORS, plan, &panel, table, pixel)
    }
}

static void convolve_block(const void *arguments, int64_t item, int32_t thread) {
    const convolution_plan *plan = arguments;
    const kiln_convolution_arguments *a = plan->a;
    int64_t block = item % plan->blocks, share = item / plan->blocks;
    int64_t first = share_start(plan->pixels, TILE_ROWS, plan->blocks, block);
    int64_t end = share_start(plan->pixels, TILE_ROWS, plan->blocks, block + 1);

    const float **table = scratch_part(&plan->scratch, thread), **entry = table;
    window_position at = kiln_window_position(&a->window, first);
    for (int64_t left = end - first, rows; left; left -= rows, entry += plan->taps * TILE_ROWS) {
        rows = tile_height(left);
        kiln_window_locate(&a->window, a->input, plan->scratch.padding, &at, rows, entry);
    }

    int64_t panels = a->groups * kiln_divide_up(a->filters, PANEL);
    int64_t last = share_start(panels, 1, plan->panel_shares, share + 1);
    for (int64_t panel = share_start(panels, 1, plan->panel_shares, share); panel < last; panel++)
        convolve_panel(plan, panel, table, first, end);
}

kiln_status kiln_convolution(const kiln_context *context, const kiln_convolution_arguments *a) {
    convolution_plan plan = {a, .pixels = window_pixels(&a->window), .taps = window_taps(&a->window)};
    if (!plan.pixels) return KILN_OK;
    int64_t channels = a->groups * a->channels;
    int64_t panels = a->groups * kiln_divide_up(a->filters, PANEL);
    int64_t block_pixels = kiln_max(FEWEST_BLOCK_PIXELS, BLOCK_FLOATS / channels);
    block_pixels = kiln_min(block_pixels, MOST_BLOCK_PIXELS);
    plan.blocks = kiln_divide_up(plan.pixels, block_pixels);
    plan.panel_shares = 1;
    /* Threads split whichever is larger, so that less is read by all of them. */
    if (plan.taps * a->filters > 4 * plan.pixels && panels >= 2 * context->threads)
        plan.panel_shares = context->threads;
    else
        plan.blocks = kiln_min(kiln_round_up(plan.blocks, context->threads),
                               kiln_divide_up(plan.pixels, TILE_ROWS));

    int64_t entries = kiln_round_up(block_pixels, TILE_ROWS) * plan.taps;
    plan.scratch = kiln_window_scratch(context, channels, 0, entries * sizeof(float *));
    if (!plan.scratch.padding) return KILN_OUT_OF_MEMORY;
    kiln_parallel_for(context, convolve_block, &plan, plan.blocks * plan.panel_shares);
    return KILN_OK;
}
