#include "depthwise.h"

/* The products in one work item: a few microseconds' worth. */
#define BLOCK_PRODUCTS (128 * 1024)

typedef struct {
    const kiln_depthwise_arguments *a;
    window_scratch scratch;
    int64_t pixels, taps, blocks;
} depthwise_plan;

KILN_INLINE void convolve_tile(int rows, const depthwise_plan *plan, const float *const *table,
                               int64_t pixel, int64_t channel, int64_t channels) {
    const kiln_depthwise_arguments *a = plan->a;
    const float *weights = a->weights + channel * plan->taps;
    /* Of a later tile's inputs, only those of the last tap have not been read before. */
    const float *const *last = table + (plan->taps - 1) * TILE_ROWS;
    float *output = a->output + pixel * a->output_stride + channel;
    KILN_UNROLL for (int r = 0; r < rows; r++) {
        __builtin_prefetch(last[r] + window_lead(&a->window) + channel, 0, 2);
        __builtin_prefetch(output + (r + WINDOW_LEAD) * a->output_stride, 0, 2);
    }
    tile t;
    tile_begin(&t, rows, &a->epilogue, channel, channels);
    for (int64_t tap = 0; tap < plan->taps; tap++, table += TILE_ROWS, weights += PANEL) {
        TILE_EACH(rows, r, v) {
            vector x = vector_load_first(table[r] + channel + v * LANES, channels - v * LANES);
            t.sums[r][v] += x * vector_load(weights + v * LANES);
        }
    }
    tile_finish(&t, rows, &a->epilogue, output, a->output_stride, pixel, channel, channels);
}

KILN_INLINE void convolve_pixels(int rows, const depthwise_plan *plan, const float *const *table,
                                 int64_t pixel) {
    int64_t channel = 0, channels = plan->a->channels;
    for (; channel + PANEL <= channels; channel += PANEL)
        convolve_tile(rows, plan, table, pixel, channel, PANEL);
    if (channel < channels) convolve_tile(rows, plan, table, pixel, channel, channels - channel);
}

static void convolve_block(const void *arguments, int64_t block, int32_t thread) {
    const depthwise_plan *plan = arguments;
    const kiln_depthwise_arguments *a = plan->a;
    int64_t pixel = share_start(plan->pixels, TILE_ROWS, plan->blocks, block);
    int64_t end = share_start(plan->pixels, TILE_ROWS, plan->blocks, block + 1);
    const float **table = scratch_part(&plan->scratch, thread);
    window_position at = kiln_window_position(&a->window, pixel);
    for (int rows; pixel < end; pixel += rows) {
        rows = tile_height(end - pixel);
        kiln_window_locate(&a->window, a->input, plan->scratch.padding, &at, rows, table);
        TILE_FOR_ROWS(rows, convolve_pixels, plan, table, pixel)
    }
}

kiln_status kiln_depthwise(const kiln_context *context, const kiln_depthwise_arguments *a) {
    depthwise_plan plan = {a, .pixels = window_pixels(&a->window), .taps = window_taps(&a->window)};
    if (!plan.pixels) return KILN_OK;
    plan.blocks = kiln_min(kiln_divide_up(plan.pixels * plan.taps * a->channels, BLOCK_PRODUCTS),
                           kiln_divide_up(plan.pixels, TILE_ROWS));
    plan.scratch =
        kiln_window_scratch(context, a->channels, 0, plan.taps * TILE_ROWS * sizeof(float *));
    if (!plan.scratch.padding) return KILN_OUT_OF_MEMORY;
    kiln_parallel_for(context, convolve_block, &plan, plan.blocks);
    return KILN_OK;
}
