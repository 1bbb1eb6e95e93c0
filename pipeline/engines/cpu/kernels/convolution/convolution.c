#include "convolution.h"
#include "lifted_convolution.h"
#include "split_convolution.h"

/* A work item passes each of its panels over one block of pixels.
 *
 * Small weights stay in the second-level cache, and the images are what comes from memory: blocks
 * are short, and each prefetches the pixels of the next. With large weights each panel prefetches
 * the next, and blocks are as tall as that cache allows, to hide the time that this takes. */
#define MOST_RESIDENT_FLOATS (kiln_cache_floats * 3 / 8)
#define SHORT_BLOCK_PIXELS 48

typedef struct {
    const kiln_convolution_arguments *a;
    kiln_epilogue early; /* What tiles apply. A heavier activation is left to whole blocks. */
    window_scratch scratch;
    int64_t pixels, taps, panels;
    int resident;         /* Whether the weights are small. */
    int streams;          /* Whether they are, and the images come from memory. */
    int64_t weights_pace; /* At which a block's tiles fetch one panel between them. */
    int64_t blocks;       /* Of pixels. */
    int64_t panel_shares; /* Work items for each block. */
} convolution_plan;

/* One panel's way over a block. All that its tiles need is copied here: clang must assume that
 * their stores change whatever a pointer leads to. */
typedef struct {
    vector bias[TILE_VECTORS];
    kiln_epilogue epilogue; /* Its residual moves along with `output`. */
    const float *weights;
    const float *const *table;
    float *output;
    int64_t output_stride, taps, line_taps, channels;
    int64_t channel; /* The first that its group reads. */
    int64_t columns; /* How many filters its group has from this panel on. */
    int streams;     /* Whether to prefetch the next block's results and residual. */
    int64_t lead;    /* From an input to the one to prefetch instead of weights, or 0. */
    tile_prefetcher ahead;
} panel_pass;

KILN_INLINE void prefetch_tile(int rows, const float *first, int64_t stride) {
    first += SHORT_BLOCK_PIXELS * stride;
    KILN_UNROLL for (int r = 0; r < rows; r++, first += stride)
        KILN_UNROLL for (int f = 0; f < PANEL; f += LINE_FLOATS)
            __builtin_prefetch(first + f, 0, 2);
}

/* All but `p` are constants where they can be. Only the first `vectors` are computed. */
KILN_INLINE void convolve_tile(int rows, int pointwise, int vectors, int64_t columns,
                               panel_pass *p) {
    kiln_epilogue *e = &p->epilogue;
    if (p->streams) {
        prefetch_tile(rows, p->output, p->output_stride);
        if (e->residual) prefetch_tile(rows, e->residual, e->residual_stride);
    }
    tile t;
    TILE_EACH(rows, r, v) t.sums[r][v] = p->bias[v];
    const float *weights = p->weights;
    for (int64_t tap = 0, line = 0; tap < (pointwise ? 1 : p->taps); tap++, p->table += TILE_ROWS) {
        if (p->lead && tap == line) {
            p->ahead.next = (const char *)(p->table[0] + p->lead);
            line += p->line_taps;
        }
        const float *left[TILE_ROWS];
        KILN_UNROLL for (int r = 0; r < rows; r++) left[r] = p->table[r] + p->channel;
        tile_multiply_rows(&t, rows, vectors, left, weights, p->channels, &p->ahead);
        weights += p->channels * PANEL;
    }
    tile_finish_lightly(&t, rows, e, p->output, p->output_stride, e->residual, columns);
    p->output += rows * p->output_stride;
    if (e->residual) e->residual += rows * e->residual_stride;
}

KILN_INLINE void convolve_whole_tiles(int pointwise, int vectors, int64_t columns, panel_pass *p,
                                      int64_t count) {
    _Pragma("nounroll") while (count--) convolve_tile(TILE_ROWS, pointwise, vectors, columns, p);
}

/* Each of the first panels prefetches a part of the inputs, as much as its tiles have time for. */
static int64_t input_lead(const convolution_plan *plan, int64_t panel) {
    if (!plan->resident || plan->a->window.ring) return 0;
    const kiln_axis *width = &plan->a->window.width;
    int64_t step = width->stride * width->pitch;
    int64_t start = panel * width->taps * (plan->a->channels / 4) * LINE_FLOATS;
    return start < TILE_ROWS * step ? SHORT_BLOCK_PIXELS * step + start : 0;
}

KILN_INLINE panel_pass start_pass(const convolution_plan *plan, int64_t number, int64_t group,
                                  int64_t filter, int64_t pixel) {
    const kiln_convolution_arguments *a = plan->a;
    int64_t floats = plan->taps * a->channels * PANEL, column = group * a->filters + filter;
    panel_pass p = {
        .epilogue = plan->early,
        .weights = a->weights + number * floats,
        .output = a->output + pixel * a->output_stride + column,
        .output_stride = a->output_stride,
        .taps = plan->taps,
        .line_taps = a->window.width.taps,
        .channels = a->channels,
        .channel = group * a->channels,
        .columns = a->filters - filter,
        .streams = plan->streams,
        .lead = input_lead(plan, number),
        .ahead.turns = 1,
    };
    /* With small weights the prefetching stands still, unless it has inputs to fetch. */
    p.ahead.next = (const char *)(p.weights + (plan->resident ? 0 : floats));
    p.ahead.pace = p.lead ? LINE_BYTES : plan->resident ? 0 : plan->weights_pace;
    tile first;
    tile_begin(&first, 1, &a->epilogue, column, p.columns);
    EACH_VECTOR(v) p.bias[v] = first.sums[0][v];
    if (p.epilogue.residual) p.epilogue.residual += pixel * p.epilogue.residual_stride + column;
    return p;
}

KILN_INLINE void convolve_panel(panel_pass *p, int64_t pixels) {
    /* `tile_height` makes the last two tiles lower, unless the pixels are whole tiles. */
    int64_t whole = kiln_max(0, pixels / TILE_ROWS - (pixels % TILE_ROWS != 0));
    if (p->columns >= PANEL && p->taps == 1) convolve_whole_tiles(1, TILE_VECTORS, PANEL, p, whole);
    else if (p->columns >= PANEL) convolve_whole_tiles(0, TILE_VECTORS, PANEL, p, whole);
    else if (p->columns == LANES) convolve_whole_tiles(0, 1, LANES, p, whole);
    else if (p->columns < LANES) convolve_whole_tiles(0, 1, p->columns, p, whole);
    else convolve_whole_tiles(0, TILE_VECTORS, p->columns, p, whole);
    for (int64_t left = pixels - whole * TILE_ROWS, rows; left; left -= rows) {
        rows = tile_height(left);
        TILE_FOR_ROWS(rows, convolve_tile, 0, TILE_VECTORS, p->columns, p)
    }
}

KILN_INLINE int64_t first_column(const kiln_convolution_arguments *a, int64_t panel) {
    int64_t group_panels = kiln_divide_up(a->filters, PANEL);
    return panel / group_panels * a->filters + panel % group_panels * PANEL;
}

/* Fills the table of each tile. Most tiles lie beside the one before, and clear of the padding at
 * the line's ends, so their pointers are its own moved along. */
static void locate_block(const convolution_plan *plan, int64_t first, int64_t pixels,
                         const float **table) {
    const kiln_window *window = &plan->a->window;
    const kiln_axis width = window->width;
    const float *padding = plan->scratch.padding;
    const int64_t entries = plan->taps * TILE_ROWS, step = TILE_ROWS * width.stride * width.pitch;
    window_position at = kiln_window_position(window, first);
    for (int64_t left = pixels, rows; left; left -= rows, table += entries) {
        rows = tile_height(left);
        int64_t last = at.x + TILE_ROWS - 1;
        int follows = left < pixels && rows == TILE_ROWS && at.x >= TILE_ROWS &&
                      axis_input(&width, at.x - TILE_ROWS, 0) >= 0 && last < width.outputs &&
                      axis_input(&width, last, width.taps - 1) < width.inputs;
        if (!follows) {
            kiln_window_locate(window, plan->a->input, padding, &at, rows, table);
            continue;
        }
        _Pragma("nounroll") for (int64_t tap = 0; tap < entries; tap += TILE_ROWS) {
            const float *before[TILE_ROWS];
            __builtin_memcpy(before, table - entries + tap, sizeof before);
            int64_t move = before[0] == padding ? 0 : step;
            KILN_UNROLL for (int r = 0; r < TILE_ROWS; r++) table[tap + r] = before[r] + move;
        }
        window_advance(window, &at, rows);
    }
}

static void convolve_block(const void *arguments, int64_t item, int32_t thread) {
    const convolution_plan *plan = arguments;
    const kiln_convolution_arguments *a = plan->a;
    int64_t block = item % plan->blocks, share = item / plan->blocks;
    int64_t first = share_start(plan->pixels, TILE_ROWS, plan->blocks, block);
    int64_t end = share_start(plan->pixels, TILE_ROWS, plan->blocks, block + 1);

    const float **table = scratch_part(&plan->scratch, thread);
    locate_block(plan, first, end - first, table);

    int64_t panel = share_start(plan->panels, 1, plan->panel_shares, share);
    int64_t last = share_start(plan->panels, 1, plan->panel_shares, share + 1);
    int64_t column = first_column(a, panel);
    int64_t group = column / a->filters, filter = column % a->filters;
    for (; panel < last; panel++) {
        panel_pass pass = start_pass(plan, panel, group, filter, first);
        pass.table = table;
        convolve_panel(&pass, end - first);
        if ((filter += PANEL) >= a->filters) filter = 0, group++;
    }
    if (epilogue_is_light(&a->epilogue)) return;
    kiln_epilogue_finish(&a->epilogue, a->output + first * a->output_stride + column,
                         a->output_stride, first, column, end - first,
                         first_column(a, last) - column);
}

/* Images that are `cached` are neither cut into short blocks nor have their results prefetched. */
static convolution_plan plan_blocks(const kiln_convolution_arguments *a, window_scratch scratch,
                                    int cached) {
    convolution_plan plan = {
        a,
        .early = epilogue_for_tiles(&a->epilogue),
        .scratch = scratch,
        .pixels = window_pixels(&a->window),
        .taps = window_taps(&a->window),
        .panels = a->groups * kiln_divide_up(a->filters, PANEL),
        .panel_shares = 1,
    };
    plan.resident = plan.panels * PANEL * plan.taps * a->channels <= MOST_RESIDENT_FLOATS;
    plan.streams = plan.resident && !cached;
    int64_t block_pixels = plan.streams ? SHORT_BLOCK_PIXELS : MOST_TABLE_PIXELS;
    if (a->blocking.rows) block_pixels = kiln_min(a->blocking.rows, MOST_TABLE_PIXELS);
    plan.blocks = kiln_divide_up(plan.pixels, kiln_round_up(block_pixels, TILE_ROWS));
    int64_t tiles = kiln_divide_up(plan.pixels, plan.blocks * TILE_ROWS);
    plan.weights_pace =
        kiln_min(LINE_BYTES, kiln_divide_up(4 * PANEL * sizeof(float), tiles));
    return plan;
}

void kiln_convolution_alone(const kiln_convolution_arguments *a, window_scratch scratch) {
    convolution_plan plan = plan_blocks(a, scratch, 1);
    for (int64_t block = 0; block < plan.blocks; block++) convolve_block(&plan, block, 0);
}

static kiln_status convolve(const kiln_context *context, const void *arguments) {
    const kiln_convolution_arguments *a = arguments;
    window_scratch scratch =
        kiln_window_scratch(context, a->groups * a->channels, thread_bytes(a), 0);
    if (!scratch.padding) return KILN_OUT_OF_MEMORY;
    convolution_plan plan = plan_blocks(a, scratch, 0);
    /* Threads split whichever is larger, so that less is read by all of them. */
    if (plan.taps * a->filters > 4 * plan.pixels && plan.panels >= 2 * context->threads)
        plan.panel_shares = context->threads;
    else
        plan.blocks = kiln_min(kiln_round_up(plan.blocks, context->threads),
                               kiln_divide_up(plan.pixels, TILE_ROWS));
    kiln_parallel_for(context, convolve_block, &plan, plan.blocks * plan.panel_shares);
    return KILN_OK;
}

kiln_status kiln_convolution(const kiln_context *context, const kiln_convolution_arguments *a) {
    if (!window_pixels(&a->window)) return KILN_OK;
    kiln_split_product split = split_convolution(a);
    if (split_beats(&split, 1)) return kiln_split_multiply(context, &split);
    return kiln_convolve(context, convolve, a, panel_slots(a));
}
