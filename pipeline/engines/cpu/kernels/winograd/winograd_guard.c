#include "winograd_guard.h"

#include "pixel_sums.h"

#define COLOURS 3
#define SPAN 512               /* The most pixels of a line in one work item. */
#define REDONE_PIXELS 4096     /* The most that one work item looks over. */
#define LEAST_ENERGY 0x1p-100f /* Below it the squares underflow. */

typedef struct {
    const kiln_winograd_arguments *a;
    /* For each input pixel: its channels' magnitudes, summed without the largest; and a bound on
     * the sum of their squares, which is infinite or NaN if the transforms could overflow. */
    float *bulks, *energies;
    /* For each output pixel: the sum of its window's bulks, negated unless they support it. */
    float *ratings;
    int64_t line_floats, redo_items;
    window_scratch scratch;
} guard_plan;

/* A piece of one line of one image. Lines are counted through all the images. */
typedef struct {
    int64_t line, image, y, x, pixels;
} span;

KILN_INLINE int64_t count_spans(int64_t images, int64_t height, int64_t width) {
    return images * height * kiln_divide_up(width, SPAN);
}

KILN_INLINE span find_span(int64_t item, int64_t height, int64_t width) {
    int64_t across = kiln_divide_up(width, SPAN), line = item / across, x = item % across * SPAN;
    return (span){line, line / height, line % height, x, kiln_min(SPAN, width - x)};
}

/* Magnitudes are ordered like their bits, with NaN above infinity. */
KILN_INLINE vector larger(vector x, vector y) {
    return (vector)__builtin_elementwise_max((int_vector)x, (int_vector)y);
}

/* ---- Input pixels ---- */

/* Dense pixels of three channels would leave most of a vector idle. Clang vectorises this. */
static void measure_colours(const float *restrict pixel, const float *restrict sizes, int64_t count,
                            float *restrict bulks, float *restrict energies) {
    for (int64_t i = 0; i < count; i++) {
        float sum = 0, top = 0;
        KILN_UNROLL for (int c = 0; c < COLOURS; c++) {
            float x = __builtin_fabsf(pixel[i * COLOURS + c]) * sizes[c];
            sum += x, top = x > top ? x : top;
        }
        bulks[i] = sum - top, energies[i] = sum * top;
    }
}

static void measure_span(const void *arguments, int64_t item, int32_t thread) {
    const guard_plan *plan = arguments;
    const kiln_window *window = &plan->a->window;
    span s = find_span(item, window->height.inputs, window->width.inputs);
    const int64_t channels = plan->a->channels, pitch = window->width.pitch;
    const float *sizes = plan->a->channel_sizes;
    const float *pixel =
        plan->a->input + s.image * window->image_pitch + s.y * window->height.pitch + s.x * pitch;
    float *bulks = plan->bulks + s.line * window->width.inputs + s.x;
    float *energies = plan->energies + (bulks - plan->bulks);
    if (channels == COLOURS && pitch == COLOURS) {
        measure_colours(pixel, sizes, s.pixels, bulks, energies);
        return;
    }
    for (int64_t i = 0; i < s.pixels; i++, pixel += pitch) {
        vector sums = 0, tops = 0;
        int64_t c = 0;
        _Pragma("unroll 4") for (; c + LANES <= channels; c += LANES) {
            vector x = vector_abs(vector_load(pixel + c)) * vector_load(sizes + c);
            sums += x, tops = larger(tops, x);
        }
        if (c < channels) {
            vector x = vector_abs(vector_load_masked(pixel + c, channels - c));
            x *= vector_load(sizes + c);
            sums += x, tops = larger(tops, x);
        }
        float sum = vector_sum(sums);
        float top = __builtin_bit_cast(float, __builtin_reduce_max((int_vector)tops));
        bulks[i] = sum - top, energies[i] = sum * top;
    }
}

/* ---- Windows ---- */

/* The taps, from `first` to before `end`, that a patch with this window in it may read. */
typedef struct {
    int64_t first, end;
} tap_range;

KILN_INLINE tap_range patch_taps(const kiln_axis *axis, const kiln_winograd_form *form) {
    int64_t spread = (form->outputs - 1) * axis->stride;
    return (tap_range){-spread, form->segments * form_taps(form) + spread};
}

KILN_INLINE vector sum_of(const float *origin, tap_range taps, int64_t step) {
    vector sum = 0;
    for (int64_t tap = taps.first; tap < taps.end; tap++) sum += vector_load(origin + tap * step);
    return sum;
}

KILN_INLINE vector largest_of(const float *origin, tap_range taps, int64_t step) {
    vector top = 0;
    for (int64_t tap = taps.first; tap < taps.end; tap++)
        top = larger(top, vector_load(origin + tap * step));
    return top;
}

/* For each column of a span's windows: the sum and the largest of their bulks, and the largest
 * energy that their patches may hold. */
typedef struct {
    float *sums, *tops, *energies;
} columns;

/* Fills in the columns from input position `left` on. Padding counts as zeros. */
static void gather_columns(const guard_plan *plan, span s, int64_t left, int64_t count,
                           columns to) {
    const kiln_axis height = plan->a->window.height;
    const int64_t width = plan->a->window.width.inputs, step = height.dilation * width;
    for (int64_t x = 0; x < count + LANES; x += LANES) {
        vector_store(to.sums + x, 0), vector_store(to.tops + x, 0);
        vector_store(to.energies + x, 0);
    }
    tap_range near = patch_taps(&height, &plan->a->height_form);
    while (near.first < near.end && axis_input(&height, s.y, near.first) < 0) near.first++;
    while (near.first < near.end && axis_input(&height, s.y, near.end - 1) >= height.inputs)
        near.end--;
    tap_range own = {kiln_max(near.first, 0), kiln_min(near.end, height.taps)};
    int64_t line = (s.image * height.inputs + axis_input(&height, s.y, 0)) * width;
    int64_t end = kiln_min(left + count, width);
    for (int64_t x = kiln_max(left, 0); x < end; x += LANES) {
        /* Loads may pass a line's end, where another array follows. */
        vector energy = largest_of(plan->energies + line + x, near, step);
        vector top = largest_of(plan->bulks + line + x, own, step);
        vector sum = sum_of(plan->bulks + line + x, own, step);
        int_vector inside = first_lanes(end - x);
        vector_store(to.sums + x - left, vector_select(inside, sum, 0));
        vector_store(to.tops + x - left, vector_select(inside, top, 0));
        vector_store(to.energies + x - left, vector_select(inside, energy, 0));
    }
}

static void rate_span(const void *arguments, int64_t item, int32_t thread) {
    const guard_plan *plan = arguments;
    const kiln_winograd_arguments *a = plan->a;
    const kiln_axis width = a->window.width;
    span s = find_span(item, a->window.height.outputs, width.outputs);
    tap_range taps = patch_taps(&width, &a->width_form);
    int64_t left = axis_input(&width, s.x, taps.first);
    float *line = scratch_part(&plan->scratch, thread);
    columns c = {line, line + plan->line_floats, line + 2 * plan->line_floats};
    gather_columns(plan, s, left, axis_input(&width, s.x + s.pixels - 1, taps.end) - left, c);
    tap_range own = {0, width.taps};
    const int64_t origin = -taps.first * width.dilation;
    /* Every position is rated, in place, and the stride then picks from them. */
    for (int64_t x = 0; x <= (s.pixels - 1) * width.stride; x += LANES) {
        vector energy = largest_of(c.energies + origin + x, taps, width.dilation);
        vector top = largest_of(c.tops + origin + x, own, width.dilation);
        vector sum = sum_of(c.sums + origin + x, own, width.dilation);
        vector support = sum - top, least = a->least_support * a->least_support * energy;
        int_vector enough = support * support > least + LEAST_ENERGY;
        vector_store(c.sums + x, vector_select(enough, sum, -vector_abs(sum)));
    }
    float *ratings = plan->ratings + s.line * width.outputs + s.x;
    KILN_SCALAR for (int64_t i = 0; i < s.pixels; i++) ratings[i] = c.sums[i * width.stride];
}

/* ---- Results ---- */

/* Equal windows have equal ratings, so a plateau shows as neighbours that agree. */
KILN_INLINE int is_doubtful(const kiln_window *window, window_position at, const float *rating) {
    const int64_t width = window->width.outputs, height = window->height.outputs;
    float own = *rating;
    return !(own > 0) || (at.x > 0 && __builtin_fabsf(rating[-1]) == own) ||
           (at.x + 1 < width && __builtin_fabsf(rating[1]) == own) ||
           (at.y > 0 && __builtin_fabsf(rating[-width]) == own) ||
           (at.y + 1 < height && __builtin_fabsf(rating[width]) == own);
}

static void redo_doubtful(const void *arguments, int64_t item, int32_t thread) {
    const guard_plan *plan = arguments;
    const kiln_window window = plan->a->window;
    int64_t first = share_start(window_pixels(&window), 1, plan->redo_items, item);
    int64_t end = share_start(window_pixels(&window), 1, plan->redo_items, item + 1);
    pixel_batch *batch = kiln_pixel_batch(plan->a, &plan->scratch, thread);
    window_position at = kiln_window_position(&window, first);
    for (int64_t pixel = first; pixel < end; pixel++, window_advance(&window, &at, 1))
        if (is_doubtful(&window, at, plan->ratings + pixel)) kiln_pixel_add(batch, pixel, at);
    kiln_pixel_flush(batch);
}

kiln_status kiln_winograd_guard(const kiln_context *context, const kiln_winograd_arguments *a) {
    const kiln_axis *height = &a->window.height, *width = &a->window.width;
    int64_t images = a->window.images, outputs = window_pixels(&a->window);
    int64_t inputs = images * height->inputs * width->inputs;
    tap_range taps = patch_taps(width, &a->width_form);
    guard_plan plan = {
        a,
        .line_floats = SPAN * width->stride + (taps.end - taps.first) * width->dilation + 2 * LANES,
        .redo_items = kiln_max(context->threads, outputs / REDONE_PIXELS),
    };
    int64_t part_bytes = kiln_max(3 * plan.line_floats * sizeof(float), kiln_pixel_batch_bytes(a));
    plan.scratch = kiln_window_scratch(context, a->channels, part_bytes,
                                       (2 * inputs + outputs + LANES) * sizeof(float));
    if (!plan.scratch.padding) return KILN_OUT_OF_MEMORY;
    plan.bulks = plan.scratch.shared;
    plan.energies = plan.bulks + inputs;
    plan.ratings = plan.energies + inputs;
    kiln_parallel_for(context, measure_span, &plan,
                      count_spans(images, height->inputs, width->inputs));
    kiln_parallel_for(context, rate_span, &plan,
                      count_spans(images, height->outputs, width->outputs));
    kiln_parallel_for(context, redo_doubtful, &plan, plan.redo_items);
    return KILN_OK;
}
