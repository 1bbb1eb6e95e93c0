/* A run of neighbouring output pixels is summed in registers, one vector of channels at a time.
 *
 * The window is taken in rows of `across` taps, and each input of a row is loaded once for all the
 * taps that meet it. Windows that have no code of their own are taken in rows of a single tap.
 */
#include "depthwise.h"

#define RUN 8 /* With seven taps and an input, this fills sixteen registers. */
#define MOST_ACROSS 7
#define BLOCK_PRODUCTS (128 * 1024) /* In a work item: a few microseconds' worth. */

typedef struct {
    const kiln_depthwise_arguments *a;
    window_scratch scratch;
    int64_t rows, line_runs, runs, blocks;
    int across;
} depthwise_plan;

/* The inputs of one row of a run, whose outputs lie `step` inputs apart. */
#define SPAN(across, step) ((RUN - 1) * (step) + (across))

/* Fills `table[row][SPAN]` for the run that starts at `at`. */
KILN_INLINE void locate_run(int across, int step, const depthwise_plan *plan, window_position at,
                            const float **restrict table) {
    const kiln_window window = plan->a->window;
    const kiln_axis *depth = &window.depth, *height = &window.height, *width = &window.width;
    const float *image = plan->a->input + at.image * window.image_pitch;
    const float *padding = plan->scratch.padding;
    int64_t interval = across == 1 ? width->stride : 1;
    for (int64_t i = 0; i < depth->taps; i++) {
        int64_t z = axis_input(depth, at.z, i);
        for (int64_t j = 0; j < height->taps; j++) {
            int64_t y = axis_input(height, at.y, j);
            const float *line = image + z * depth->pitch + y * height->pitch;
            uint64_t length = axis_holds(depth, z) && axis_holds(height, y) ? width->inputs : 0;
            for (int64_t k = 0; k < width->taps; k += across) {
                uint64_t x = axis_input(width, at.x, k);
                const float *pixel = line + (int64_t)x * width->pitch;
                KILN_UNROLL for (int n = 0; n < SPAN(across, step); n++) {
                    *table++ = x < length ? pixel : padding;
                    x += interval, pixel += interval * width->pitch;
                }
            }
        }
    }
}

/* Asks for the share of the next run's memory that falls to this vector of channels. */
KILN_INLINE void prefetch_run(const float *next, int step, int64_t channel) {
    KILN_UNROLL for (int f = 0; f < RUN * step * LANES; f += LINE_FLOATS)
        __builtin_prefetch(next + RUN * step * channel + f, 0, 2);
}

KILN_INLINE void sum_vector(int across, int step, const depthwise_plan *plan,
                            const float *const *table, int64_t channel, int64_t count,
                            vector sums[RUN]) {
    const kiln_depthwise_arguments *a = plan->a;
    const float *weights = a->weights + channel * plan->rows * across;
    int64_t lead = RUN * a->window.width.stride * a->window.width.pitch;
    vector bias = a->epilogue.bias ? vector_load_first(a->epilogue.bias + channel, count) : 0;
    KILN_UNROLL for (int r = 0; r < RUN; r++) sums[r] = bias;
    for (int64_t row = plan->rows; row > 0; row--) {
        /* A small window finds its upper rows in the cache. */
        if (across > 3 || (across > 1 && row <= step))
            prefetch_run(table[across - 1] + lead, step, channel);
        vector taps[MOST_ACROSS];
        KILN_UNROLL for (int k = 0; k < across; k++) taps[k] = vector_load(weights + k * LANES);
        KILN_UNROLL for (int n = 0; n < SPAN(across, step); n++) {
            vector x = vector_load_first(table[n] + channel, count);
            KILN_UNROLL for (int r = 0; r < RUN; r++) {
                int k = n - r * step;
                if (k >= 0 && k < across) sums[r] += x * taps[k];
            }
        }
        table += SPAN(across, step), weights += across * LANES;
    }
}

KILN_INLINE void convolve_vector(int across, int step, const depthwise_plan *plan,
                                 const float *const *table, float *output, int pixels,
                                 int64_t channel, int64_t count, kiln_bounds bounds) {
    int64_t stride = plan->a->output_stride;
    vector sums[RUN];
    sum_vector(across, step, plan, table, channel, count, sums);
    prefetch_run(output + RUN * stride, 1, channel);
    KILN_UNROLL for (int r = 0; r < RUN; r++, output += stride) {
        vector x = vector_clamp(sums[r], bounds.low, bounds.high);
        if (r < pixels) vector_store_first(output + channel, x, count);
    }
}

KILN_INLINE void convolve_runs(int across, int step, const depthwise_plan *plan, int64_t run,
                               int64_t end, const float **table) {
    const kiln_depthwise_arguments *a = plan->a;
    int64_t width = a->window.width.outputs, channels = a->groups;
    int64_t pixel = run / plan->line_runs * width + run % plan->line_runs * RUN;
    window_position at = kiln_window_position(&a->window, pixel);
    /* A clamp is applied in registers, and any other epilogue to what has been stored. */
    kiln_epilogue rest = a->epilogue;
    rest.bias = 0;
    int clamps = epilogue_is_light(&rest) && !rest.residual;
    kiln_bounds bounds = epilogue_bounds(clamps ? &rest : &(kiln_epilogue){0});
    for (; run < end; run++) {
        int pixels = kiln_min(RUN, width - at.x);
        float *output = a->output + pixel * a->output_stride;
        locate_run(across, step, plan, at, table);
        int64_t c = 0;
        for (; c + LANES <= channels; c += LANES)
            convolve_vector(across, step, plan, table, output, pixels, c, LANES, bounds);
        if (c < channels)
            convolve_vector(across, step, plan, table, output, pixels, c, channels - c, bounds);
        if (!clamps)
            kiln_epilogue_apply(&rest, output, a->output_stride, pixel, 0, pixels, channels);
        window_advance(&a->window, &at, pixels);
        pixel += pixels;
    }
}

static void convolve_block(const void *arguments, int64_t block, int32_t thread) {
    const depthwise_plan plan = *(const depthwise_plan *)arguments;
    int64_t first = share_start(plan.runs, 1, plan.blocks, block);
    int64_t end = share_start(plan.runs, 1, plan.blocks, block + 1);
    const float **table = scratch_part(&plan.scratch, thread);
    int strided = plan.a->window.width.stride == 2;
    if (plan.across == 3 && strided) convolve_runs(3, 2, &plan, first, end, table);
    else if (plan.across == 3) convolve_runs(3, 1, &plan, first, end, table);
    else if (plan.across == 5 && strided) convolve_runs(5, 2, &plan, first, end, table);
    else if (plan.across == 5) convolve_runs(5, 1, &plan, first, end, table);
    else if (plan.across == 7) convolve_runs(7, 1, &plan, first, end, table);
    else convolve_runs(1, 1, &plan, first, end, table);
}

static int taps_across(const kiln_axis *width) {
    if (width->dilation > 1 || width->stride > 2) return 1;
    if (width->stride == 1 && width->taps % 7 == 0) return 7;
    return width->taps % 5 == 0 ? 5 : width->taps % 3 == 0 ? 3 : 1;
}

kiln_status kiln_depthwise(const kiln_context *context, const kiln_depthwise_arguments *a) {
    int64_t pixels = window_pixels(&a->window), taps = window_taps(&a->window);
    if (!pixels) return KILN_OK;
    depthwise_plan plan = {a, .across = taps_across(&a->window.width)};
    plan.rows = taps / plan.across;
    plan.line_runs = kiln_divide_up(a->window.width.outputs, RUN);
    plan.runs = pixels / a->window.width.outputs * plan.line_runs;
    plan.blocks = kiln_min(kiln_divide_up(pixels * taps * a->groups, BLOCK_PRODUCTS), plan.runs);
    int64_t entries = plan.rows * SPAN(plan.across, 2);
    plan.scratch = kiln_window_scratch(context, a->groups, 0, entries * sizeof(float *));
    if (!plan.scratch.padding) return KILN_OUT_OF_MEMORY;
    kiln_parallel_for(context, convolve_block, &plan, plan.blocks);
    return KILN_OK;
}
