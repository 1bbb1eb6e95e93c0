/* The last layer makes its result a line at a time, and asks the one before for the lines that it
 * lacks. Each result but the last lives in a ring, as tall as the window that reads it.
 */
#include "chain.h"
#include "depthwise.h"
#include "lifted_convolution.h"

/* A thread that takes over another's item makes some lines again, so items are few. */
#define ITEMS_PER_THREAD 8

/* A thread's scratch holds this, then what the kernels need, then the rings. */
typedef struct {
    int64_t image;
    int64_t ends[KILN_MOST_LAYERS]; /* Each layer has made its lines up to here. */
} progress;

typedef struct {
    const kiln_layer *layers;
    int64_t last; /* Layer. */
    kiln_line_method method;
    int64_t lines, items;
    window_scratch scratch;
    int64_t ring_offsets[KILN_MOST_LAYERS];
} chain_plan;

KILN_INLINE int64_t result_channels(const kiln_layer *layer) {
    return layer->a.groups * layer->a.filters;
}

KILN_INLINE int64_t line_floats(const kiln_layer *layer) {
    return odd_lines(layer->a.window.width.outputs * result_channels(layer));
}

/* Of the ring that a layer reads. */
KILN_INLINE int64_t ring_lines(const kiln_layer *reader) {
    const kiln_axis *height = &reader->a.window.height;
    return (height->taps - 1) * height->dilation + 1;
}

KILN_INLINE float *ring_line(const chain_plan *plan, progress *own, int64_t number, int64_t y) {
    const kiln_layer *layer = &plan->layers[number];
    float *ring = (float *)((char *)own + plan->ring_offsets[number]);
    return ring + y % ring_lines(layer + 1) * line_floats(layer);
}

/* A layer's arguments, cut down to one line of its result. */
static kiln_convolution_arguments one_line(const chain_plan *plan, progress *own, int64_t number,
                                           int64_t y) {
    const kiln_layer *layer = &plan->layers[number];
    kiln_convolution_arguments a = layer->a;
    kiln_window *window = &a.window;
    int64_t pixel = (own->image * window->height.outputs + y) * window->width.outputs;
    window->images = window->height.outputs = 1;
    window->height.pad -= y * window->height.stride;
    if (number == 0) {
        a.input += own->image * window->image_pitch;
    } else {
        a.input = ring_line(plan, own, number - 1, 0);
        window->ring = ring_lines(layer);
        window->height.pitch = line_floats(layer - 1);
        window->width.pitch = result_channels(layer - 1);
    }
    if (number == plan->last)
        a.output += pixel * a.output_stride;
    else
        a.output = ring_line(plan, own, number, y), a.output_stride = result_channels(layer);
    if (layer->residual_distance) {
        a.epilogue.residual = ring_line(plan, own, number - layer->residual_distance, y);
        a.epilogue.residual_stride = result_channels(layer);
    } else if (a.epilogue.residual) {
        a.epilogue.residual += pixel * a.epilogue.residual_stride;
    }
    return a;
}

static void make_line(const chain_plan *plan, progress *own, int64_t number, int64_t y) {
    const kiln_layer *layer = &plan->layers[number];
    if (number > 0) {
        const kiln_axis *height = &layer->a.window.height;
        int64_t first = axis_input(height, y, 0), *made = &own->ends[number - 1];
        int64_t end = kiln_min(first + ring_lines(layer), height->inputs);
        for (*made = kiln_max(*made, first); *made < end; ++*made)
            make_line(plan, own, number - 1, *made);
    }
    kiln_convolution_arguments a = one_line(plan, own, number, y);
    window_scratch scratch = {plan->scratch.padding, (char *)(own + 1)};
    if (layer->is_depthwise) kiln_depthwise_alone(&a, scratch);
    else plan->method.make_line(layer, &a, scratch);
}

static void run_item(const void *arguments, int64_t item, int32_t thread) {
    const chain_plan *plan = arguments;
    progress *own = scratch_part(&plan->scratch, thread);
    int64_t height = plan->layers[plan->last].a.window.height.outputs;
    int64_t end = share_start(plan->lines, 1, plan->items, item + 1);
    for (int64_t line = share_start(plan->lines, 1, plan->items, item); line < end; line++) {
        int64_t image = line / height, y = line % height;
        if (image != own->image || y != own->ends[plan->last]) *own = (progress){image};
        make_line(plan, own, plan->last, y);
        own->ends[plan->last] = y + 1;
    }
}

/* ---- With tiny numbers, the layers run one after another, so that each can be lifted ---- */

KILN_INLINE int64_t image_floats(const kiln_layer *layer) {
    return kiln_round_up(window_pixels(&layer->a.window) * result_channels(layer), LINE_FLOATS);
}

static kiln_status run_apart(const kiln_context *context, const kiln_layer *layers, int64_t last) {
    int64_t floats = 0;
    for (int64_t number = 0; number < last; number++) floats += image_floats(&layers[number]);
    float *images[KILN_MOST_LAYERS] = {kiln_scratch(context, floats * sizeof(float))};
    if (!images[0]) return KILN_OUT_OF_MEMORY;
    kiln_context inner = kiln_inner_context(context);
    for (int64_t number = 0; number <= last; number++) {
        const kiln_layer *layer = &layers[number];
        kiln_convolution_arguments a = layer->a;
        kiln_window *window = &a.window;
        if (number > 0) {
            a.input = images[number - 1];
            images[number] = images[number - 1] + image_floats(layer - 1);
            window->width.pitch = result_channels(layer - 1);
            window->height.pitch = window->width.inputs * window->width.pitch;
            window->image_pitch = window->height.inputs * window->height.pitch;
        }
        if (number < last) a.output = images[number], a.output_stride = result_channels(layer);
        if (layer->residual_distance) {
            a.epilogue.residual = images[number - layer->residual_distance];
            a.epilogue.residual_stride = result_channels(layer);
        }
        kiln_status status = (layer->is_depthwise ? kiln_depthwise : kiln_convolution)(&inner, &a);
        if (status) return status;
    }
    return KILN_OK;
}

static int64_t direct_bytes(const kiln_layer *layer) { return thread_bytes(&layer->a); }

static void direct_line(const kiln_layer *layer, const kiln_convolution_arguments *line,
                        window_scratch scratch) {
    kiln_convolution_alone(line, scratch);
}

kiln_status kiln_chain(const kiln_context *context, const kiln_chain_arguments *chain) {
    const kiln_layer *layers = chain->layers;
    const int64_t last = chain->count - 1;
    if (!window_pixels(&layers[last].a.window)) return KILN_OK;
    for (const kiln_layer *layer = layers; layer <= layers + last; layer++)
        if (kiln_convolution_has_tiny(&layer->a)) return run_apart(context, layers, last);
    return kiln_chain_by_lines(context, chain, (kiln_line_method){direct_bytes, direct_line});
}

kiln_status kiln_chain_by_lines(const kiln_context *context, const kiln_chain_arguments *chain,
                                kiln_line_method method) {
    chain_plan plan = {chain->layers, chain->count - 1, method};
    const kiln_window *window = &plan.layers[plan.last].a.window;
    if (!window_pixels(window)) return KILN_OK;
    plan.lines = window->images * window->height.outputs;
    plan.items = kiln_min(plan.lines, context->threads * ITEMS_PER_THREAD);

    int64_t channels = 0, kernel_bytes = 0;
    for (const kiln_layer *layer = plan.layers; layer <= plan.layers + plan.last; layer++) {
        channels = kiln_max(channels, layer->a.groups * layer->a.channels);
        kernel_bytes = kiln_max(kernel_bytes,
                                (layer->is_depthwise ? direct_bytes : method.scratch_bytes)(layer));
    }
    int64_t bytes = kiln_round_up(sizeof(progress) + kernel_bytes, KILN_ALIGNMENT);
    for (int64_t number = 0; number < plan.last; number++) {
        const kiln_layer *layer = &plan.layers[number];
        plan.ring_offsets[number] = bytes;
        bytes += ring_lines(layer + 1) * line_floats(layer) * sizeof(float);
    }
    plan.scratch = kiln_window_scratch(context, channels, bytes, 0);
    if (!plan.scratch.padding) return KILN_OUT_OF_MEMORY;
    for (int32_t thread = 0; thread < context->threads; thread++)
        *(progress *)scratch_part(&plan.scratch, thread) = (progress){0};
    kiln_parallel_for(context, run_item, &plan, plan.items);
    return KILN_OK;
}
