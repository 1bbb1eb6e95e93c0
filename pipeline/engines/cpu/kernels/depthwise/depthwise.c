/* A run of neighbouring output pixels is summed in registers, one vector of channels at a time.
 *
 * The window is taken in rows of `across` taps, and each input of a row is loaded once for all the
 * taps that meet it. Windows that have no code of their own are taken in rows of a single tap.
 */
#include "depthwise.h"
#include "lifted_convolution.h"

#define RUN 8 /* With seven taps and an input, this fills sixteen registers. */
#define MOST_ACROSS 7
#define CACHED_FLOATS (kiln_cache_floats / 4)
#define BLOCK_PRODUCTS (128 * 1024) /* In a work item: a few microseconds' worth. */

typedef struct {
    const kiln_depthwise_arguments *a;
    window_scratch scratch;
    int64_t rows, line_runs, runs, blocks;
    int across;
    int streams; /* Whether the images come from beyond the second-level cache. */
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
    int64_t interval = across == 1 ? width->stride : 1, pitch = interval * width->pitch;
    for (int64_t i = 0; i < depth->taps; i++) {
        int64_t z = axis_input(depth, at.z, i);
        for (int64_t j = 0; j < height->taps; j++) {
            int64_t y = axis_input(height, at.y, j);
            const float *line = image + z * depth->pitch + window_line(&window, y);
            uint64_t length = axis_holds(depth, z) && axis_holds(height, y) ? width->inputs : 0;
            for (int64_t k = 0; k < width->taps; k += across) {
                uint64_t x = axis_input(width, at.x, k);
                const float *pixel = line + (int64_t)x * width->pitch;
                if (x < length && x + (SPAN(across, step) - 1) * interval < length) {
                    KILN_UNROLL for (int n = 0; n < SPAN(across, step); n++, pixel += pitch)
                        *table++ = pixel;
                    continue;
                }
                KILN_UNROLL for (int n = 0; n < SPAN(across, step); n++, pixel += pitch)
                    *table++ = x + n * interval < length ? pixel : padding;
            }
        }
    }
}

/* A run's way along the channels. */
typedef struct {
    const float *const *table;
    float *const *outputs; /* Those past the line's end point at a spare pixel. */
    const float *weights, *bias;
    int64_t rows;
    kiln_bounds bounds;
    int clamps, streams;
    const float *next_inputs[2], *next_output; /* What to prefetch, if the images are streamed. */
} run_state;

/* Each vector of channels asks for its share of the next run's memory. */
KILN_INLINE void prefetch_share(const float *next, int step, int64_t channel) {
    KILN_UNROLL for (int f = 0; f < RUN * step * LANES; f += LINE_FLOATS)
        __builtin_prefetch(next + RUN * step * channel + f, 0, 2);
}

KILN_INLINE void convolve_vector(int across, int step, run_state *s, int64_t channel,
                                 int64_t count) {
    if (s->streams) {
        KILN_UNROLL for (int i = 0; i < step; i++) prefetch_share(s->next_inputs[i], step, channel);
        prefetch_share(s->next_output, 1, channel);
    }
    vector sums[RUN], bias = vector_load_first(s->bias + channel, count);
    KILN_UNROLL for (int r = 0; r < RUN; r++) sums[r] = bias;
    const float *const *table = s->table, *const *end = table + s->rows * SPAN(across, step);
    do {
        vector taps[MOST_ACROSS];
        KILN_UNROLL for (int k = 0; k < across; k++) taps[k] = vector_load(s->weights + k * LANES);
        KILN_UNROLL for (int n = 0; n < SPAN(across, step); n++) {
            vector x = vector_load_first(table[n] + channel, count);
            KILN_UNROLL for (int r = 0; r < RUN; r++) {
                int k = n - r * step;
                if (k >= 0 && k < across) sums[r] += x * taps[k];
            }
        }
        table += SPAN(across, step), s->weights += across * LANES;
    } while (table != end);
    if (s->clamps) {
        KILN_UNROLL for (int r = 0; r < RUN; r++)
            sums[r] = vector_clamp(sums[r], s->bounds.low, s->bounds.high);
    }
    KILN_UNROLL for (int r = 0; r < RUN; r++)
        vector_store_first(s->outputs[r] + channel, sums[r], count);
}

KILN_INLINE void convolve_runs(int across, int step, const depthwise_plan *plan, int64_t run,
                               int64_t end, const float **table) {
    const kiln_depthwise_arguments *a = plan->a;
    const int64_t width = a->window.width.outputs, channels = a->groups, stride = a->output_stride;
    const int64_t lead = RUN * a->window.width.stride * a->window.width.pitch;
    int64_t pixel = run / plan->line_runs * width + run % plan->line_runs * RUN;
    window_position at = kiln_window_position(&a->window, pixel);
    /* A clamp is applied in registers, and any other epilogue to what has been stored. */
    kiln_epilogue rest = a->epilogue;
    rest.bias = 0;
    const int light = epilogue_is_light(&rest) && !rest.residual;
    float *outputs[RUN], *spare = (float *)(table + plan->rows * SPAN(across, step));
    run_state s = {table, outputs, .bias = a->epilogue.bias ?: plan->scratch.padding,
                   .rows = plan->rows, .bounds = epilogue_bounds(&rest),
                   .clamps = light && rest.activation, .streams = plan->streams && across > 1};
    for (; run < end; run++) {
        int pixels = kiln_min(RUN, width - at.x);
        float *output = a->output + pixel * stride;
        KILN_UNROLL for (int r = 0; r < RUN; r++)
            outputs[r] = r < pixels ? output + r * stride : spare;
        locate_run(across, step, plan, at, table);
        KILN_UNROLL for (int i = 0; i < step; i++) { /* The upper rows are in the cache already. */
            int64_t row = kiln_max(0, s.rows - 1 - i);
            s.next_inputs[i] = table[row * SPAN(across, step) + across - 1] + lead;
        }
        s.next_output = output + RUN * stride;
        s.weights = a->weights;
        int64_t c = 0;
        for (; c + LANES <= channels; c += LANES) convolve_vector(across, step, &s, c, LANES);
        if (c < channels) convolve_vector(across, step, &s, c, channels - c);
        if (!light) kiln_epilogue_apply(&rest, output, stride, pixel, 0, pixels, channels);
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

static depthwise_plan plan_runs(const kiln_depthwise_arguments *a, window_scratch scratch) {
    depthwise_plan plan = {a, scratch, .across = taps_across(&a->window.width), .blocks = 1};
    plan.rows = window_taps(&a->window) / plan.across;
    plan.line_runs = kiln_divide_up(a->window.width.outputs, RUN);
    plan.runs = window_pixels(&a->window) / a->window.width.outputs * plan.line_runs;
    const kiln_axis *height = &a->window.height;
    plan.streams = !a->window.ring && height->inputs * height->pitch > CACHED_FLOATS;
    return plan;
}

void kiln_depthwise_alone(const kiln_depthwise_arguments *a, window_scratch scratch) {
    depthwise_plan plan = plan_runs(a, scratch);
    convolve_block(&plan, 0, 0);
}

static kiln_status convolve(const kiln_context *context, const void *arguments) {
    const kiln_depthwise_arguments *a = arguments;
    int64_t products = window_pixels(&a->window) * window_taps(&a->window) * a->groups;
    if (!products) return KILN_OK;
    window_scratch scratch = kiln_window_scratch(context, a->groups, thread_bytes(a), 0);
    if (!scratch.padding) return KILN_OUT_OF_MEMORY;
    depthwise_plan plan = plan_runs(a, scratch);
    plan.blocks = kiln_min(kiln_divide_up(products, BLOCK_PRODUCTS), plan.runs);
    kiln_parallel_for(context, convolve_block, &plan, plan.blocks);
    return KILN_OK;
}

kiln_status kiln_depthwise(const kiln_context *context, const kiln_depthwise_arguments *a) {
    return kiln_convolve(context, convolve, a, kiln_round_up(a->groups, LANES));
}
