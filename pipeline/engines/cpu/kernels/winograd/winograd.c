#include "few_patches.h"
#include "lifted_convolution.h"
#include "split_convolution.h"
#include "winograd_guard.h"
#include "winograd_transforms.h"

/* Small weights are transformed once and kept, and each block of patches then keeps its values
 * and products in the second-level cache if it can. Otherwise every block transforms the weights
 * again, so blocks are taller. */
#define MOST_KEPT_FLOATS (768 * 1024)
#define BLOCK_FLOATS (kiln_cache_floats / 2)
#define FEWEST_BLOCK_PATCHES 18 /* 12 and 30 were slower on ResNet's layers, on Zen 3. */
#define MOST_BLOCK_PATCHES 72   /* With 36, 128 channels at 28 x 28 took 7% longer there. */
#define NARROW_CHUNK 32         /* Tall blocks have fewer filters, and leave more items to share. */

_Static_assert(STRIP % PANEL == 0, "A strip of filters is whole panels");

typedef struct {
    winograd_layout layout;
    int64_t points, segments, strips;
    int64_t patches, blocks, block_patches; /* The last is the most in any block. */
    int64_t chunk, chunks;                  /* Of filters whose products are made together. */
    int keeps_weights;
    /* Values and products have a part for each thread. Weights have one for each strip of each
     * panel if they are kept, in the order of their use, or else one for each thread. */
    float *values, *products, *weights;
    int64_t value_floats, product_floats, weight_floats;
} winograd_plan;

/* ---- Products ---- */

/* What the tiles prefetch between them: `runs` runs of `floats`, which lie `stride` apart. */
typedef struct {
    const float *next, *end;
    int64_t runs, floats, stride;
} weight_stream;

KILN_INLINE weight_stream start_stream(const float *first, int64_t runs, int64_t floats,
                                       int64_t stride) {
    return (weight_stream){first, first + floats, runs, floats, stride};
}

/* Returns `idle` once the stream has ended. */
KILN_INLINE const float *next_run(weight_stream *stream, const float *idle) {
    if (--stream->runs <= 0) {
        stream->end = 0;
        return idle;
    }
    stream->end += stream->stride;
    return stream->end - stream->floats;
}

KILN_INLINE void multiply_tile(int rows, int vectors, const winograd_layout *layout,
                               const strip_product *s, int64_t patch, const float **ahead) {
    const float *values = s->values + patch * layout->value_patch_stride;
    float *products = s->products + patch * layout->product_patch_stride;
    int64_t stride = layout->value_patch_stride;
    tile t;
    tile_clear(&t, rows);
    tile_prefetcher lines = {(const char *)*ahead, LINE_BYTES, .turns = STEP_LINES};
    tile_multiply(&t, rows, vectors, values, stride, s->weights, s->depth, &lines);
    *ahead = (const float *)lines.next;
    if (s->continues) tile_add(&t, rows, products, layout->product_patch_stride, vectors * LANES);
    tile_store(&t, rows, products, layout->product_patch_stride, vectors * LANES);
}

static void multiply_strip(const winograd_plan *plan, strip_product s, weight_stream *stream) {
    const winograd_layout layout = plan->layout;
    const float *ahead = stream->next;
    for (int64_t point = 0; point < plan->points; point++) {
        for (int64_t patch = 0, rows; patch < s.patches; patch += rows) {
            if (ahead >= stream->end) ahead = next_run(stream, s.weights);
            rows = tile_height(s.patches - patch);
            if (rows == TILE_ROWS && s.filters <= LANES)
                multiply_tile(TILE_ROWS, 1, &layout, &s, patch, &ahead);
            else
                TILE_FOR_ROWS(rows, multiply_tile, TILE_VECTORS, &layout, &s, patch, &ahead)
        }
        s.values += layout.value_point_stride;
        s.weights += layout.weight_point_stride;
        s.products += STRIP;
    }
    stream->next = ahead;
}

/* ---- Work items ---- */

KILN_INLINE int64_t block_start(const winograd_plan *plan, int64_t block) {
    return share_start(plan->patches, TILE_ROWS, plan->blocks, block);
}

KILN_INLINE int64_t strip_channels(const winograd_plan *plan, int64_t strip) {
    const winograd_layout *layout = &plan->layout;
    return kiln_min(layout->strip, layout->a->channels - strip * layout->strip);
}

KILN_INLINE const float *plain_weights(const winograd_plan *plan, int64_t filter, int64_t strip) {
    const kiln_winograd_arguments *a = plan->layout.a;
    int64_t panel = filter * window_taps(&a->window) * a->channels;
    return a->weights + panel + strip * plan->layout.strip * PANEL;
}

static const float *transform_weights(const winograd_plan *plan, int64_t filter, int64_t strip,
                                      int64_t part) {
    float *weights = plan->weights + part * plan->weight_floats;
    kiln_winograd_weights(&plan->layout, plain_weights(plan, filter, strip),
                          strip_channels(plan, strip), weights);
    return weights;
}

static void keep_weights(const void *arguments, int64_t item, int32_t thread) {
    const winograd_plan *plan = arguments;
    transform_weights(plan, item / plan->strips * PANEL, item % plan->strips, item);
}

/* The plain weights that follow a strip of the chunk that starts at `filter`. */
static weight_stream next_strip(const winograd_plan *plan, int64_t filter, int64_t strip) {
    const kiln_winograd_arguments *a = plan->layout.a;
    if (++strip == plan->strips) strip = 0, filter += plan->chunk;
    if (filter >= a->filters) filter = 0;
    return start_stream(plain_weights(plan, filter, strip),
                        window_taps(&a->window) * plan->chunk / PANEL,
                        strip_channels(plan, strip) * PANEL, a->channels * PANEL);
}

/* Multiplies one strip by each panel of a chunk. `s` is set up for the first of them. */
static void multiply_panels(const winograd_plan *plan, strip_product s, int64_t filter,
                            int64_t strip, int32_t thread) {
    weight_stream stream = next_strip(plan, filter, strip);
    for (; s.filters > 0; filter += PANEL, s.filters -= PANEL, s.products += PANEL) {
        if (has_few_patches(&plan->layout, &s)) {
            s.weights = plain_weights(plan, filter, strip);
            kiln_multiply_few_patches(&plan->layout, &s, stream.next);
            continue;
        }
        if (plan->keeps_weights) {
            int64_t part = filter / PANEL * plan->strips + strip;
            s.weights = plan->weights + part * plan->weight_floats;
            const float *second_point = s.weights + plan->layout.weight_point_stride;
            stream = start_stream(second_point, 1, plan->weight_floats, 0);
        } else {
            s.weights = transform_weights(plan, filter, strip, thread);
        }
        multiply_strip(plan, s, &stream);
    }
}

static void finish_chunk(const winograd_plan *plan, int64_t block, int64_t chunk,
                         const float *values, int32_t thread) {
    const winograd_layout *layout = &plan->layout;
    int64_t first = block_start(plan, block), end = block_start(plan, block + 1);
    int64_t filter = chunk * plan->chunk;
    strip_product s = {
        .values = values,
        .products = plan->products + thread * plan->product_floats,
        .patches = end - first,
        .filters = kiln_min(plan->chunk, layout->a->filters - filter),
    };
    for (int64_t strip = 0; strip < plan->strips; strip++) {
        s.depth = strip_channels(plan, strip) * plan->segments;
        multiply_panels(plan, s, filter, strip, thread);
        s.values += layout->value_strip_stride;
        s.continues = 1;
    }
    for (int64_t patch = first; patch < end; patch++, s.products += layout->product_patch_stride)
        kiln_winograd_outputs(layout, patch, s.products, filter, s.filters);
}

static void convolve_block(const void *arguments, int64_t block, int32_t thread) {
    const winograd_plan *plan = arguments;
    float *values = plan->values + thread * plan->value_floats;
    int64_t first = block_start(plan, block), patches = block_start(plan, block + 1) - first;
    int64_t stride = plan->layout.value_patch_stride;
    for (int64_t i = 0; i < patches; i++)
        kiln_winograd_inputs(&plan->layout, first + i, values + i * stride);
    for (int64_t chunk = 0; chunk < plan->chunks; chunk++)
        finish_chunk(plan, block, chunk, values, thread);
}

/* With fewer blocks than threads, all transform the input together and then split the filters. */

static void transform_shared_patch(const void *arguments, int64_t item, int32_t thread) {
    const winograd_plan *plan = arguments;
    int64_t block = item / plan->block_patches, i = item % plan->block_patches;
    int64_t patch = block_start(plan, block) + i;
    float *values = plan->values + block * plan->value_floats + i * plan->layout.value_patch_stride;
    if (patch < block_start(plan, block + 1)) kiln_winograd_inputs(&plan->layout, patch, values);
}

static void finish_shared_chunk(const void *arguments, int64_t item, int32_t thread) {
    const winograd_plan *plan = arguments;
    int64_t block = item % plan->blocks, chunk = item / plan->blocks;
    finish_chunk(plan, block, chunk, plan->values + block * plan->value_floats, thread);
}

/* ---- The plan ---- */

static int64_t count_patches(const kiln_axis *axis, const kiln_winograd_form *form) {
    int64_t span = form->outputs * axis->dilation;
    return axis->outputs / span * axis->dilation + kiln_min(axis->outputs % span, axis->dilation);
}

/* All that decides the order of the sums, and so may not depend on the threads. */
static winograd_plan plan_strips(const kiln_winograd_arguments *a) {
    winograd_plan plan = {
        .layout = {a, .down = count_patches(&a->window.height, &a->height_form),
                   .across = count_patches(&a->window.width, &a->width_form)},
        .points = a->height_form.points * a->width_form.points,
        .segments = a->height_form.segments * a->width_form.segments,
        .strips = kiln_divide_up(a->channels, STRIP),
    };
    winograd_layout *layout = &plan.layout;
    plan.patches = a->window.images * layout->down * layout->across;
    layout->strip = kiln_round_up(kiln_divide_up(a->channels, plan.strips), LANES);
    int64_t channels = strip_channels(&plan, 0);
    layout->value_patch_stride = (plan.segments - 1) * channels + layout->strip;
    layout->weight_point_stride = odd_lines(plan.segments * channels * PANEL);
    layout->product_patch_stride = odd_lines(plan.points * STRIP);
    plan.weight_floats = plan.points * layout->weight_point_stride;
    return plan;
}

KILN_INLINE int64_t panel_strips(const winograd_plan *plan) {
    return kiln_divide_up(plan->layout.a->filters, PANEL) * plan->strips;
}

static void plan_blocks(winograd_plan *plan, int64_t threads) {
    winograd_layout *layout = &plan->layout;
    int64_t filters = layout->a->filters, patches = MOST_BLOCK_PATCHES;
    plan->keeps_weights = plan->patches > 2 * MOST_BLOCK_PATCHES &&
                          panel_strips(plan) * plan->weight_floats <= MOST_KEPT_FLOATS;
    plan->chunk = plan->keeps_weights ? STRIP : kiln_max(PANEL, NARROW_CHUNK);
    plan->chunks = kiln_divide_up(filters, plan->chunk);
    if (plan->keeps_weights) {
        int64_t floats = plan->strips * layout->value_patch_stride + kiln_min(filters, STRIP);
        patches = kiln_min(patches, BLOCK_FLOATS / (plan->points * floats));
        patches = kiln_max(patches, FEWEST_BLOCK_PATCHES);
    }
    patches = layout->a->blocking.rows ?: patches;
    int64_t tiles = kiln_divide_up(plan->patches, TILE_ROWS);
    plan->blocks = kiln_divide_up(plan->patches, patches);
    if (plan->blocks >= threads || plan->blocks * plan->chunks < threads)
        plan->blocks = kiln_min(kiln_round_up(plan->blocks, threads), tiles);
    plan->block_patches = kiln_min(plan->patches, kiln_divide_up(tiles, plan->blocks) * TILE_ROWS);
    layout->value_point_stride = odd_lines(plan->block_patches * layout->value_patch_stride);
    layout->value_strip_stride = plan->points * layout->value_point_stride;
    plan->value_floats = plan->strips * layout->value_strip_stride;
    plan->product_floats = plan->block_patches * layout->product_patch_stride;
}

static kiln_status allocate(winograd_plan *plan, const kiln_context *context) {
    int64_t zeros = plan->layout.strip * PANEL, threads = context->threads;
    int64_t values = kiln_min(plan->blocks, threads) * plan->value_floats;
    int64_t products = threads * plan->product_floats;
    int64_t weights = (plan->keeps_weights ? panel_strips(plan) : threads) * plan->weight_floats;
    float *memory = kiln_scratch(context, (zeros + values + products + weights) * sizeof(float));
    if (!memory) return KILN_OUT_OF_MEMORY;
    for (int64_t i = 0; i < zeros; i += LANES) vector_store(memory + i, vector_splat(0));
    plan->layout.zeros = memory;
    plan->values = memory + zeros;
    plan->products = plan->values + values;
    plan->weights = plan->products + products;
    return KILN_OK;
}

static kiln_status convolve(const kiln_context *context, const void *arguments) {
    const kiln_winograd_arguments *a = arguments;
    winograd_plan plan = plan_strips(a);
    if (!plan.patches) return KILN_OK;
    plan_blocks(&plan, context->threads);
    kiln_status status = allocate(&plan, context);
    if (status) return status;
    if (plan.keeps_weights) kiln_parallel_for(context, keep_weights, &plan, panel_strips(&plan));
    if (plan.blocks >= context->threads) {
        kiln_parallel_for(context, convolve_block, &plan, plan.blocks);
    } else {
        kiln_parallel_for(context, transform_shared_patch, &plan, plan.blocks * plan.block_patches);
        kiln_parallel_for(context, finish_shared_chunk, &plan, plan.blocks * plan.chunks);
    }
    return kiln_winograd_guard(context, a);
}

kiln_status kiln_winograd(const kiln_context *context, const kiln_winograd_arguments *a) {
    kiln_split_product split = split_convolution(a);
    if (a->channel_sizes[0] < 0 || split_beats(&split, a->winograd_cost))
        return kiln_convolution(context, a);
    return kiln_convolve(context, convolve, a, panel_slots(a));
}
