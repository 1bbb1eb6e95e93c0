#include "winograd_transforms.h"

/* Small weights are transformed once and kept, and each block of patches then keeps its values
 * and products in the second-level cache if it can. Otherwise every block transforms the weights
 * again, so blocks are taller. */
#ifndef MOST_KEPT_FLOATS
#define MOST_KEPT_FLOATS (768 * 1024)
#endif
#define BLOCK_FLOATS (64 * 1024)
#ifndef FEWEST_BLOCK_PATCHES
#define FEWEST_BLOCK_PATCHES 18
#endif
#ifndef MOST_BLOCK_PATCHES
#define MOST_BLOCK_PATCHES 72
#endif
#ifndef NARROW
#define NARROW 32
#endif

#define MOST_IMAGES 256 /* At a time, since each has a flag on the stack. */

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
    char *spoilt; /* For each image, whether a result was not finite. */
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

/* One strip of one panel, times one block. */
typedef struct {
    const float *values, *weights;
    float *products;
    int64_t patches, depth, filters;
    int continues;
} strip_product;

KILN_INLINE void multiply_tile(int rows, int vectors, const winograd_layout *layout,
                               const strip_product *s, int64_t patch, const float **ahead) {
    const float *values = s->values + patch * layout->value_patch_stride;
    float *products = s->products + patch * layout->product_patch_stride;
    tile t;
    tile_clear(&t, rows);
    *ahead = tile_multiply(&t, rows, values, layout->value_patch_stride, s->weights, s->depth, *ahead);
    if (s->continues) tile_add(&t, rows, products, layout->product_patch_stride, vectors * LANES);
    tile_store(&t, rows, products, layout->product_patch_stride, vectors * LANES);
}

static void multiply_strip(const winograd_plan *plan, strip_product s, weight_stream *stream) {
    const winograd_layout layout = plan->layout;
    const float *ahead = stream->next;
    for (int64_t point = 0; point < plan->points; point++) {
        for (int64_t patch = 0, rows; patch < s.patches; patch += rows) {
            if (ahead >= stream->end) {
                if (--stream->runs > 0) stream->end += stream->stride;
                ahead = stream->runs > 0 ? stream->end - stream->floats : s.weights;
                if (stream->runs <= 0) stream->end = 0;
            }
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

KILN_INLINE const float *plain_weights(const winograd_plan *plan, int64_t filter, int64_t channel) {
    const kiln_winograd_arguments *a = plan->layout.a;
    return a->weights + filter * window_taps(&a->window) * a->channels +
           channel * PANEL;
}

KILN_INLINE int64_t strip_channels(const winograd_plan *plan, int64_t strip) {
    return kiln_min(plan->layout.strip, plan->layout.a->channels - strip * plan->layout.strip);
}

static void keep_weights(const void *arguments, int64_t item, int32_t thread) {
    const winograd_plan *plan = arguments;
    int64_t filter = item / plan->strips * PANEL, strip = item % plan->strips;
    kiln_winograd_weights(&plan->layout, plain_weights(plan, filter, strip * plan->layout.strip),
                          strip_channels(plan, strip), plan->weights + item * plan->weight_floats);
}

/* The plain weights that follow a strip of the chunk that starts at `filter`. */
static weight_stream next_strip(const winograd_plan *plan, int64_t filter, int64_t strip) {
    const kiln_winograd_arguments *a = plan->layout.a;
    if (++strip == plan->strips) strip = 0, filter += plan->chunk;
    if (filter >= a->filters) filter = 0;
    return start_stream(plain_weights(plan, filter, strip * plan->layout.strip),
                        window_taps(&a->window) * plan->chunk / PANEL,
                        strip_channels(plan, strip) * PANEL, a->channels * PANEL);
}

static void finish_chunk(const winograd_plan *plan, int64_t block, int64_t chunk,
                         const float *values, int32_t thread) {
    const winograd_layout *layout = &plan->layout;
    int64_t first = block_start(plan, block), patches = block_start(plan, block + 1) - first;
    int64_t filter = chunk * plan->chunk;
    int64_t filters = kiln_min(plan->chunk, layout->a->filters - filter);
    float *products = plan->products + thread * plan->product_floats;
    for (int64_t strip = 0; strip < plan->strips; strip++, values += layout->value_strip_stride) {
        int64_t channels = strip_channels(plan, strip);
        weight_stream stream = next_strip(plan, filter, strip);
        for (int64_t f = 0; f < filters; f += PANEL) {
            int64_t part = plan->keeps_weights ? (filter + f) / PANEL * plan->strips + strip : thread;
            float *weights = plan->weights + part * plan->weight_floats;
            if (plan->keeps_weights)
                stream = start_stream(weights + layout->weight_point_stride, 1, plan->weight_floats, 0);
            else
                kiln_winograd_weights(layout, plain_weights(plan, filter + f, strip * layout->strip),
                                      channels, weights);
            strip_product s = {values, weights, products + f, .patches = patches,
                               .depth = channels * plan->segments, .filters = filters - f,
                               .continues = strip > 0};
            multiply_strip(plan, s, &stream);
        }
    }
    for (int64_t patch = first; patch < first + patches; patch++) {
        if (!kiln_winograd_outputs(layout, patch, products, filter, filters))
            __atomic_store_n(&plan->spoilt[patch / (layout->down * layout->across)], 1, __ATOMIC_RELAXED);
        products += layout->product_patch_stride;
    }
}

static void convolve_block(const void *arguments, int64_t block, int32_t thread) {
    const winograd_plan *plan = arguments;
    float *values = plan->values + thread * plan->value_floats;
    int64_t first = block_start(plan, block), patches = block_start(plan, block + 1) - first;
    for (int64_t i = 0; i < patches; i++)
        kiln_winograd_inputs(&plan->layout, first + i, values + i * plan->layout.value_patch_stride);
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

/* An odd number of cache lines, so that rows at this stride spread over the cache's sets. */
KILN_INLINE int64_t odd_lines(int64_t floats) {
    return (kiln_divide_up(floats, LINE_FLOATS) | 1) * LINE_FLOATS;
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
    plan->chunk = plan->keeps_weights ? STRIP : kiln_max(PANEL, NARROW);
    plan->chunks = kiln_divide_up(filters, plan->chunk);
    if (plan->keeps_weights) {
        int64_t floats = plan->strips * layout->value_patch_stride + kiln_min(filters, STRIP);
        patches = kiln_min(patches, BLOCK_FLOATS / (plan->points * floats));
        patches = kiln_max(patches, FEWEST_BLOCK_PATCHES);
    }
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

static kiln_convolution_arguments select_images(kiln_convolution_arguments a, int64_t first,
                                                int64_t images) {
    int64_t pixel = first * a.window.height.outputs * a.window.width.outputs;
    a.window.images = images;
    a.input += first * a.window.image_pitch;
    a.output += pixel * a.output_stride;
    if (a.epilogue.residual) a.epilogue.residual += pixel * a.epilogue.residual_stride;
    return a;
}

static kiln_status convolve_images(const kiln_context *context, const kiln_winograd_arguments *a) {
    char spoilt[MOST_IMAGES] = {0};
    winograd_plan plan = plan_strips(a);
    if (!plan.patches) return KILN_OK;
    plan.spoilt = spoilt;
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
    for (int64_t image = 0; image < a->window.images && !status; image++) {
        if (!spoilt[image]) continue;
        kiln_convolution_arguments one = select_images(*a, image, 1);
        status = kiln_convolution(context, &one);
    }
    return status;
}

kiln_status kiln_winograd(const kiln_context *context, const kiln_winograd_arguments *a) {
    kiln_status status = KILN_OK;
    int64_t images = a->window.images;
    for (int64_t first = 0; first < images && !status; first += MOST_IMAGES) {
        kiln_winograd_arguments part = select_images(*a, first, kiln_min(MOST_IMAGES, images - first));
        status = convolve_images(context, &part);
    }
    return status;
}
