#include "winograd.h"

#include "winograd_transforms.h"

/* A block of patches keeps its values and products in the second-level cache if it can, but has
 * enough patches to hide the fetching of weights. */
#ifndef BLOCK_FLOATS
#define BLOCK_FLOATS (64 * 1024)
#endif
#ifndef FEWEST_BLOCK_PATCHES
#define FEWEST_BLOCK_PATCHES 30
#endif
#define MOST_BLOCK_PATCHES 48

#define MOST_IMAGES 256 /* At a time, since each has a flag on the stack. */

/* Between the two axes of a transform lies a grid of this many channels at each point. */
#define STRIP 64
typedef float strip_grid[MOST_POINTS][MOST_POINTS][STRIP] __attribute__((aligned(KILN_ALIGNMENT)));
_Static_assert(WINOGRAD_CHUNK <= STRIP && WINOGRAD_CHUNK % PANEL == 0, "A chunk is whole panels");

typedef struct {
    const kiln_winograd_arguments *a;
    int64_t down, across; /* Patches in an image. */
    int64_t lead;         /* Pixels from a patch to the one that it prefetches. */
    int64_t patches, blocks, chunks, points, depth;
    /* Values are [point][patch][depth], and products [patch][point][WINOGRAD_CHUNK]. */
    int64_t value_stride, point_stride, product_stride;
    int64_t value_floats, product_floats; /* Of a block. */
    const float *zeros;
    float *values, *products;
    char *spoilt; /* For each image, whether a result was not finite. */
} winograd_plan;

/* The first output of a patch. Its others follow at intervals of the dilation. */
typedef struct {
    int64_t image, y, x;
} patch_corner;

static int64_t count_patches(const kiln_axis *axis, const kiln_winograd_form *form) {
    int64_t span = form->outputs * axis->dilation;
    return axis->outputs / span * axis->dilation + kiln_min(axis->outputs % span, axis->dilation);
}

KILN_INLINE int64_t patch_start(const kiln_axis *axis, const kiln_winograd_form *form,
                                int64_t patch) {
    int64_t phase = axis->dilation == 1 ? 0 : patch % axis->dilation;
    return (patch - phase) * form->outputs + phase;
}

/* How many outputs of the patch at `start` lie inside the image. */
KILN_INLINE int patch_extent(const kiln_axis *axis, const kiln_winograd_form *form, int64_t start) {
    if (start + form->outputs * axis->dilation <= axis->outputs) return form->outputs;
    return kiln_divide_up(axis->outputs - start, axis->dilation);
}

KILN_INLINE patch_corner find_patch(const winograd_plan *plan, int64_t patch) {
    const kiln_winograd_arguments *a = plan->a;
    int64_t line = patch / plan->across;
    return (patch_corner){
        .image = line / plan->down,
        .y = patch_start(&a->direct.window.height, &a->height, line % plan->down),
        .x = patch_start(&a->direct.window.width, &a->width, patch % plan->across),
    };
}

/* The input transform. */

KILN_INLINE void forward_vector(int points, const float *const *from, int64_t channel,
                                int64_t count, float *to, int64_t stride) {
    vector inputs[MOST_POINTS], values[MOST_POINTS];
    KILN_UNROLL for (int i = 0; i < points; i++)
        inputs[i] = vector_load_first(from[i] + channel, count);
    winograd_forward(points, inputs, values);
    KILN_UNROLL for (int i = 0; i < points; i++) vector_store(to + i * stride + channel, values[i]);
}

/* Stores whole vectors, so `to` needs room past `channels`. */
KILN_INLINE void forward_channels(int points, const float *const *from, int64_t channels, float *to,
                                  int64_t stride) {
    int64_t c = 0;
    for (; c + LANES <= channels; c += LANES) forward_vector(points, from, c, LANES, to, stride);
    if (c < channels) forward_vector(points, from, c, channels - c, to, stride);
}

/* Transforms the pixels that start at `position` on `axis`; a null `line` is all padding. */
KILN_INLINE void forward_pixels(int points, const winograd_plan *plan, const float *line,
                                const kiln_axis *axis, int64_t position, int64_t channels,
                                float *to, int64_t stride) {
    const float *from[MOST_POINTS];
    KILN_UNROLL for (int i = 0; i < points; i++, position += axis->dilation)
        from[i] = line && axis_holds(axis, position) ? line + position * axis->pitch : plan->zeros;
    int64_t lead = plan->lead * plan->a->direct.window.width.pitch;
    for (int64_t c = 0; c < channels; c += LINE_FLOATS)
        KILN_UNROLL for (int i = 0; i < points; i++) __builtin_prefetch(from[i] + lead + c);
    forward_channels(points, from, channels, to, stride);
}

KILN_INLINE void forward_columns(int points, const winograd_plan *plan, const float *image,
                                 int64_t y, int64_t x, int64_t channels, strip_grid grid) {
    const kiln_window *window = &plan->a->direct.window;
    for (int j = 0; j < plan->a->width.points; j++, x += window->width.dilation) {
        const float *column = axis_holds(&window->width, x) ? image + x * window->width.pitch : 0;
        forward_pixels(points, plan, column, &window->height, y, channels, grid[0][j],
                       MOST_POINTS * STRIP);
    }
}

KILN_INLINE void forward_rows(int points, const winograd_plan *plan, strip_grid grid,
                              int64_t channels, float *to) {
    for (int i = 0; i < plan->a->height.points; i++, to += points * plan->point_stride) {
        const float *from[MOST_POINTS];
        KILN_UNROLL for (int j = 0; j < points; j++) from[j] = grid[i][j];
        forward_channels(points, from, kiln_round_up(channels, LANES), to, plan->point_stride);
    }
}

/* Transforms the inputs whose corner is (y, x). */
static void forward_segment(const winograd_plan *plan, const float *image, int64_t y, int64_t x,
                            float *to) {
    const kiln_winograd_arguments *a = plan->a;
    const kiln_window *window = &a->direct.window;
    if (a->height.points == 1) {
        const float *line = axis_holds(&window->height, y) ? image + y * window->height.pitch : 0;
        FOR_POINTS(a->width.points, forward_pixels, plan, line, &window->width, x,
                   a->direct.channels, to, plan->point_stride)
        return;
    }
    strip_grid grid;
    for (int64_t c = 0; c < a->direct.channels; c += STRIP) {
        int64_t channels = kiln_min(STRIP, a->direct.channels - c);
        FOR_POINTS(a->height.points, forward_columns, plan, image + c, y, x, channels, grid)
        FOR_POINTS(a->width.points, forward_rows, plan, grid, channels, to + c)
    }
}

static void forward_patch(const winograd_plan *plan, int64_t patch, float *to) {
    const kiln_winograd_arguments *a = plan->a;
    const kiln_window *window = &a->direct.window;
    patch_corner corner = find_patch(plan, patch);
    const float *image = a->direct.input + corner.image * window->image_pitch;
    int64_t down = (a->height.points - a->height.outputs + 1) * window->height.dilation;
    int64_t across = (a->width.points - a->width.outputs + 1) * window->width.dilation;
    for (int64_t i = 0; i < a->height.segments; i++)
        for (int64_t j = 0; j < a->width.segments; j++, to += a->direct.channels)
            forward_segment(plan, image, corner.y + i * down - window->height.pad,
                            corner.x + j * across - window->width.pad, to);
}

/* The products. */

KILN_INLINE void multiply_tile(int rows, int vectors, const winograd_plan *plan,
                               const float *values, const float *panel, float *products,
                               const float **ahead) {
    tile t;
    tile_clear(&t, rows);
    *ahead = tile_multiply(&t, rows, values, plan->value_stride, panel, plan->depth, *ahead);
    tile_store(&t, rows, products, plan->product_stride, vectors * LANES);
}

static void multiply_panel(const winograd_plan *plan, const float *values, const float *panel,
                           float *products, int64_t patches, int64_t filters) {
    int64_t floats = plan->depth * PANEL;
    const float *ahead = panel + floats;
    for (int rows; patches; patches -= rows) {
        rows = tile_height(patches);
        if (ahead >= panel + 2 * floats) ahead = panel;
        if (rows == TILE_ROWS && filters <= LANES)
            multiply_tile(TILE_ROWS, 1, plan, values, panel, products, &ahead);
        else
            TILE_FOR_ROWS(rows, multiply_tile, TILE_VECTORS, plan, values, panel, products, &ahead)
        values += rows * plan->value_stride;
        products += rows * plan->product_stride;
    }
}

/* The output transform. */

KILN_INLINE void backward_columns(int points, const winograd_plan *plan, const float *products,
                                  int64_t filters, strip_grid grid) {
    int outputs = plan->a->height.outputs, columns = plan->a->width.points;
    for (int j = 0; j < columns; j++) {
        for (int64_t f = 0; f < filters; f += LANES) {
            vector column[MOST_POINTS];
            KILN_UNROLL for (int i = 0; i < points; i++)
                column[i] = vector_load(products + (i * columns + j) * WINOGRAD_CHUNK + f);
            KILN_UNROLL for (int i = 0; i < points; i++) {
                if (i < outputs)
                    vector_store(grid[i][j] + f, winograd_backward(points, column, i, outputs));
            }
        }
    }
}

/* A line of a patch's outputs, with an epilogue that starts at its first pixel and filter. */
typedef struct {
    float *output;
    int64_t stride, filters;
    int pixels, outputs; /* Those inside the image, and all. */
    kiln_epilogue epilogue;
    vector total; /* Of the sums so far, which is finite only if they all are. */
} output_line;

KILN_INLINE void backward_vector(int points, const float *products, output_line *line, int64_t f,
                                 int64_t count) {
    const kiln_epilogue *epilogue = &line->epilogue;
    vector row[MOST_POINTS], total = vector_splat(-0.0f);
    KILN_UNROLL for (int j = 0; j < points; j++)
        row[j] = vector_load(products + j * WINOGRAD_CHUNK + f);
    vector bias = epilogue->bias ? vector_load_first(epilogue->bias + f, count) : vector_splat(0);
    KILN_UNROLL for (int j = 0; j < points; j++) {
        if (j >= line->pixels) continue;
        vector sum = winograd_backward(points, row, j, line->outputs);
        total += sum;
        sum += bias;
        if (epilogue->residual && !epilogue->residual_is_late)
            sum += vector_load_first(epilogue->residual + j * epilogue->residual_stride + f, count);
        if (epilogue->activation == KILN_RELU) sum = vector_max(vector_splat(0), sum);
        vector_store_first(line->output + j * line->stride + f, sum, count);
    }
    line->total += total;
}

KILN_INLINE void backward_row(int points, const float *products, output_line *line) {
    int64_t f = 0;
    for (; f + LANES <= line->filters; f += LANES) backward_vector(points, products, line, f, LANES);
    if (f < line->filters) backward_vector(points, products, line, f, line->filters - f);
}

/* Asks for the pixels that follow these. */
KILN_INLINE void prefetch_pixels(const float *first, int64_t stride, int pixels, int64_t floats) {
    for (int j = pixels; j < 2 * pixels; j++)
        for (int64_t f = 0; f < floats; f += LINE_FLOATS) __builtin_prefetch(first + j * stride + f);
}

static void backward_patch(const winograd_plan *plan, int64_t patch, const float *products,
                           int64_t filter, int64_t filters) {
    const kiln_winograd_arguments *a = plan->a;
    const kiln_axis *height = &a->direct.window.height, *width = &a->direct.window.width;
    const kiln_epilogue *epilogue = &a->direct.epilogue;
    strip_grid grid;
    if (a->height.points > 1) {
        FOR_POINTS(a->height.points, backward_columns, plan, products, filters, grid)
        products = grid[0][0];
    }
    patch_corner corner = find_patch(plan, patch);
    output_line line = {
        .stride = a->direct.output_stride * width->dilation,
        .filters = filters,
        .pixels = patch_extent(width, &a->width, corner.x),
        .outputs = a->width.outputs,
        .epilogue = *epilogue,
    };
    line.epilogue.residual_stride *= width->dilation;
    if (epilogue->bias) line.epilogue.bias += filter;
    int finished = epilogue_is_light(epilogue) && epilogue->activation != KILN_CLIP;
    int64_t pixel = (corner.image * height->outputs + corner.y) * width->outputs + corner.x;
    for (int i = patch_extent(height, &a->height, corner.y); i > 0; i--) {
        line.output = a->direct.output + pixel * a->direct.output_stride + filter;
        if (epilogue->residual)
            line.epilogue.residual = epilogue->residual + pixel * epilogue->residual_stride + filter;
        prefetch_pixels(line.output, line.stride, line.outputs, filters);
        if (epilogue->residual)
            prefetch_pixels(line.epilogue.residual, line.epilogue.residual_stride, line.outputs, filters);
        FOR_POINTS(a->width.points, backward_row, products, &line)
        if (!finished) {
            kiln_epilogue rest = line.epilogue; /* A copy, so that `line` can stay in registers. */
            kiln_epilogue_finish(&rest, line.output, line.stride, 0, 0, line.pixels, filters);
        }
        products += MOST_POINTS * STRIP;
        pixel += height->dilation * width->outputs;
    }
    if (vector_any(line.total * 0 != 0))
        __atomic_store_n(plan->spoilt + corner.image, 1, __ATOMIC_RELAXED);
}

/* The schedule. */

KILN_INLINE int64_t block_start(const winograd_plan *plan, int64_t block) {
    return plan->patches * block / plan->blocks;
}

static void finish_chunk(const winograd_plan *plan, int64_t block, int64_t chunk,
                         const float *values, int32_t thread) {
    int64_t first = block_start(plan, block), patches = block_start(plan, block + 1) - first;
    int64_t filter = chunk * WINOGRAD_CHUNK;
    int64_t filters = kiln_min(WINOGRAD_CHUNK, plan->a->direct.filters - filter);
    const float *panel = plan->a->weights + filter * plan->points * plan->depth;
    float *products = plan->products + thread * plan->product_floats;
    for (int64_t point = 0; point < plan->points; point++, values += plan->point_stride)
        for (int64_t f = 0; f < filters; f += PANEL, panel += plan->depth * PANEL)
            multiply_panel(plan, values, panel, products + point * WINOGRAD_CHUNK + f, patches,
                           filters - f);
    for (int64_t i = 0; i < patches; i++)
        backward_patch(plan, first + i, products + i * plan->product_stride, filter, filters);
}

static void convolve_block(const void *arguments, int64_t block, int32_t thread) {
    const winograd_plan *plan = arguments;
    float *values = plan->values + thread * plan->value_floats;
    int64_t first = block_start(plan, block), end = block_start(plan, block + 1);
    for (int64_t patch = first; patch < end; patch++)
        forward_patch(plan, patch, values + (patch - first) * plan->value_stride);
    for (int64_t chunk = 0; chunk < plan->chunks; chunk++)
        finish_chunk(plan, block, chunk, values, thread);
}

/* With fewer blocks than threads, all transform the input together and then split the filters. */

static void forward_shared_patch(const void *arguments, int64_t patch, int32_t thread) {
    const winograd_plan *plan = arguments;
    int64_t block = ((patch + 1) * plan->blocks - 1) / plan->patches;
    float *values = plan->values + block * plan->value_floats;
    forward_patch(plan, patch, values + (patch - block_start(plan, block)) * plan->value_stride);
}

static void finish_shared_chunk(const void *arguments, int64_t item, int32_t thread) {
    const winograd_plan *plan = arguments;
    int64_t block = item % plan->blocks;
    finish_chunk(plan, block, item / plan->blocks, plan->values + block * plan->value_floats, thread);
}

/* An odd number of cache lines, so that rows at this stride spread over the cache's sets. */
KILN_INLINE int64_t odd_lines(int64_t floats) {
    return (kiln_divide_up(floats, LINE_FLOATS) | 1) * LINE_FLOATS;
}

static void plan_blocks(winograd_plan *plan, int64_t threads) {
    const kiln_winograd_arguments *a = plan->a;
    int64_t channels = a->direct.channels;
    plan->chunks = kiln_divide_up(a->direct.filters, WINOGRAD_CHUNK);
    plan->lead = a->width.outputs * a->direct.window.width.dilation;
    plan->points = a->height.points * a->width.points;
    plan->depth = a->height.segments * a->width.segments * channels;
    plan->value_stride = plan->depth - channels + kiln_round_up(channels, LANES);
    if (plan->value_stride % 256 == 0) plan->value_stride += LINE_FLOATS;
    plan->product_stride = odd_lines(plan->points * WINOGRAD_CHUNK);

    int64_t patches = BLOCK_FLOATS / (plan->points * plan->value_stride + plan->product_stride);
    patches = kiln_max(FEWEST_BLOCK_PATCHES, kiln_min(patches, MOST_BLOCK_PATCHES));
    plan->blocks = kiln_divide_up(plan->patches, patches);
    if (plan->blocks >= threads || plan->blocks * plan->chunks < threads)
        plan->blocks = kiln_min(kiln_round_up(plan->blocks, threads), plan->patches);
    patches = kiln_divide_up(plan->patches, plan->blocks);
    plan->point_stride = odd_lines(patches * plan->value_stride);
    plan->value_floats = plan->points * plan->point_stride;
    plan->product_floats = patches * plan->product_stride;
}

static kiln_status allocate(winograd_plan *plan, const kiln_context *context) {
    int64_t zeros = kiln_round_up(plan->a->direct.channels, LINE_FLOATS);
    int64_t values = kiln_min(plan->blocks, context->threads) * plan->value_floats;
    int64_t floats = zeros + values + context->threads * plan->product_floats;
    float *memory = kiln_scratch(context, floats * sizeof(float));
    if (!memory) return KILN_OUT_OF_MEMORY;
    for (int64_t i = 0; i < zeros; i += LANES) vector_store(memory + i, vector_splat(0));
    plan->zeros = memory;
    plan->values = memory + zeros;
    plan->products = plan->values + values;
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
    winograd_plan plan = {
        a,
        .down = count_patches(&a->direct.window.height, &a->height),
        .across = count_patches(&a->direct.window.width, &a->width),
        .spoilt = spoilt,
    };
    plan.patches = a->direct.window.images * plan.down * plan.across;
    if (!plan.patches) return KILN_OK;
    plan_blocks(&plan, context->threads);
    kiln_status status = allocate(&plan, context);
    if (status) return status;
    if (plan.blocks >= context->threads) {
        kiln_parallel_for(context, convolve_block, &plan, plan.blocks);
    } else {
        kiln_parallel_for(context, forward_shared_patch, &plan, plan.patches);
        kiln_parallel_for(context, finish_shared_chunk, &plan, plan.blocks * plan.chunks);
    }
    for (int64_t image = 0; image < a->direct.window.images && !status; image++) {
        if (!spoilt[image]) continue;
        kiln_convolution_arguments one = select_images(a->direct, image, 1);
        status = kiln_convolution(context, &one);
    }
    return status;
}

kiln_status kiln_winograd(const kiln_context *context, const kiln_winograd_arguments *a) {
    kiln_status status = KILN_OK;
    kiln_winograd_arguments part = *a;
    int64_t images = a->direct.window.images;
    for (int64_t first = 0; first < images && !status; first += MOST_IMAGES) {
        part.direct = select_images(a->direct, first, kiln_min(MOST_IMAGES, images - first));
        status = convolve_images(context, &part);
    }
    return status;
}
