#include "convolution.h"

/* A work item passes each of its panels over one block of pixels.
 *
 * Small weights stay in the second-level cache, and the images are what comes from memory: blocks
 * are short, and each prefetches the pixels of the next. With large weights each panel prefetches
 * the next, and blocks are as tall as that cache allows, to hide the time that this takes. */
#define MOST_RESIDENT_FLOATS (48 * 1024)
#define SHORT_BLOCK_PIXELS 48
#define TALL_BLOCK_PIXELS 108

typedef struct {
    const kiln_convolution_arguments *a;
    kiln_epilogue early; /* What tiles apply. A heavier activation is left to whole blocks. */
    window_scratch scratch;
    int64_t pixels, taps, panels;
    int resident;         /* Whether the weights are small. */
    int64_t blocks;       /* Of pixels. */
    int64_t panel_shares; /* Work items for each block. */
} convolution_plan;

typedef struct {
    const float *weights, *ahead;
    int64_t lead;            /* From an input to the one to prefetch instead of `ahead`, or 0. */
    int64_t channel;         /* The first that its group reads. */
    int64_t column, columns; /* Its first filter, and how many its group has from there on. */
} panel_view;

KILN_INLINE void prefetch_tile(int rows, const float *first, int64_t stride) {
    KILN_UNROLL for (int r = 0; r < rows; r++)
        KILN_UNROLL for (int f = 0; f < PANEL; f += LINE_FLOATS)
            __builtin_prefetch(first + (SHORT_BLOCK_PIXELS + r) * stride + f, 0, 2);
}

KILN_INLINE void convolve_tile(int rows, int vectors, const convolution_plan *plan,
                               panel_view *panel, const float *const *table, int64_t pixel) {
    const kiln_convolution_arguments *a = plan->a;
    const float *weights = panel->weights, *ahead = panel->ahead;
    float *output = a->output + pixel * a->output_stride + panel->column;
    if (plan->resident) {
        int64_t stride = a->epilogue.residual_stride;
        prefetch_tile(rows, output, a->output_stride);
        if (a->epilogue.residual)
            prefetch_tile(rows, a->epilogue.residual + pixel * stride + panel->column, stride);
    }
    tile t;
    tile_begin(&t, rows, &a->epilogue, panel->column, panel->columns);
    for (int64_t tap = 0, line = 0; tap < plan->taps; tap++, table += TILE_ROWS) {
        if (panel->lead && tap == line) {
            ahead = table[0] + panel->lead;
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
    if (vectors == 1 && panel->columns == LANES) /* A constant here spares the masks. */
        tile_finish(&t, rows, &plan->early, output, a->output_stride, pixel, panel->column, LANES);
    else
        tile_finish(&t, rows, &plan->early, output, a->output_stride, pixel, panel->column,
                    kiln_min(panel->columns, vectors * LANES));
}

/* Each of the first panels prefetches a part of the inputs, as much as its tiles have time for. */
static int64_t input_lead(const convolution_plan *plan, int64_t panel) {
    const kiln_axis *width = &plan->a->window.width;
    int64_t step = width->stride * width->pitch;
    int64_t start = panel * width->taps * (plan->a->channels / 4) * LINE_FLOATS;
    return plan->resident && start < TILE_ROWS * step ? SHORT_BLOCK_PIXELS * step + start : 0;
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
        .lead = input_lead(plan, number),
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

KILN_INLINE int64_t first_column(const kiln_convolution_arguments *a, int64_t panel) {
    int64_t group_panels = kiln_divide_up(a->filters, PANEL);
    return panel / group_panels * a->filters + panel % group_panels * PANEL;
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

    int64_t panel = share_start(plan->panels, 1, plan->panel_shares, share);
    int64_t last = share_start(plan->panels, 1, plan->panel_shares, share + 1);
    int64_t column = first_column(a, panel);
    for (; panel < last; panel++) convolve_panel(plan, panel, table, first, end);
    if (epilogue_is_light(&a->epilogue)) return;
    kiln_epilogue_finish(&a->epilogue, a->output + first * a->output_stride + column,
                         a->output_stride, first, column, end - first,
                         first_column(a, last) - column);
}

kiln_status kiln_convolution(const kiln_context *context, const kiln_convolution_arguments *a) {
    convolution_plan plan = {
        a,
        .early = epilogue_for_tiles(&a->epilogue),
        .pixels = window_pixels(&a->window),
        .taps = window_taps(&a->window),
        .panels = a->groups * kiln_divide_up(a->filters, PANEL),
        .panel_shares = 1,
    };
    if (!plan.pixels) return KILN_OK;
    plan.resident = plan.panels * PANEL * plan.taps * a->channels <= MOST_RESIDENT_FLOATS;
    int64_t block_pixels = plan.resident ? SHORT_BLOCK_PIXELS : TALL_BLOCK_PIXELS;
    plan.blocks = kiln_divide_up(plan.pixels, block_pixels);
    /* Threads split whichever is larger, so that less is read by all of them. */
    if (plan.taps * a->filters > 4 * plan.pixels && plan.panels >= 2 * context->threads)
        plan.panel_shares = context->threads;
    else
        plan.blocks = kiln_min(kiln_round_up(plan.blocks, context->threads),
                               kiln_divide_up(plan.pixels, TILE_ROWS));

    int64_t table_bytes = kiln_round_up(block_pixels, TILE_ROWS) * plan.taps * sizeof(float *);
    plan.scratch = kiln_window_scratch(context, a->groups * a->channels, 0, table_bytes);
    if (!plan.scratch.padding) return KILN_OUT_OF_MEMORY;
    kiln_parallel_for(context, convolve_block, &plan, plan.blocks * plan.panel_shares);
    return KILN_OK;
}
