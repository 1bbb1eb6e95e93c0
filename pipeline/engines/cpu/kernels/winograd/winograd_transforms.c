#include "winograd_transforms.h"

#include "winograd_points.h"

/* What lies between the two axes of a transform. */
typedef float strip_grid[MOST_POINTS][MOST_POINTS][STRIP] __attribute__((aligned(KILN_ALIGNMENT)));

/* The first output of a patch. Its others follow at intervals of the dilation. */
typedef struct {
    int64_t image, y, x;
} patch_corner;

KILN_INLINE int64_t first_tap(const kiln_axis *axis, const kiln_winograd_form *form,
                              int64_t segment) {
    int64_t phase = axis->stride == 1 ? 0 : segment % axis->stride;
    return (segment - phase) * form_taps(form) + phase;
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

KILN_INLINE patch_corner find_patch(const winograd_layout *layout, int64_t patch) {
    const kiln_winograd_arguments *a = layout->a;
    int64_t line = patch / layout->across;
    return (patch_corner){
        .image = line / layout->down,
        .y = patch_start(&a->window.height, &a->height_form, line % layout->down),
        .x = patch_start(&a->window.width, &a->width_form, patch % layout->across),
    };
}

/* ---- Inputs ---- */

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
KILN_INLINE void forward_pixels(int points, const winograd_layout *layout, const float *line,
                                const kiln_axis *axis, int64_t position, int64_t channels,
                                float *to, int64_t stride) {
    const float *from[MOST_POINTS];
    KILN_UNROLL for (int i = 0; i < points; i++, position += axis->stride * axis->dilation) {
        int inside = line && axis_holds(axis, position);
        from[i] = inside ? line + position * axis->pitch : layout->zeros;
    }
    const kiln_axis *width = &layout->a->window.width;
    int64_t step = width->stride * width->dilation * width->pitch;
    int64_t next_patch = layout->a->width_form.outputs * step;
    for (int64_t c = 0; c < channels; c += LINE_FLOATS)
        KILN_UNROLL for (int i = 0; i < points; i++) __builtin_prefetch(from[i] + next_patch + c);
    forward_channels(points, from, channels, to, stride);
}

KILN_INLINE void forward_columns(int points, const winograd_layout *layout, const float *image,
                                 int64_t y, int64_t x, int64_t channels, strip_grid grid) {
    const kiln_axis *width = &layout->a->window.width;
    for (int j = 0; j < layout->a->width_form.points; j++, x += width->stride * width->dilation) {
        const float *column = axis_holds(width, x) ? image + x * width->pitch : 0;
        forward_pixels(points, layout, column, &layout->a->window.height, y, channels,
                       grid[0][j], MOST_POINTS * STRIP);
    }
}

KILN_INLINE void forward_rows(int points, const winograd_layout *layout, strip_grid grid,
                              int64_t channels, float *to) {
    int64_t stride = layout->value_point_stride;
    for (int i = 0; i < layout->a->height_form.points; i++, to += points * stride) {
        const float *from[MOST_POINTS];
        KILN_UNROLL for (int j = 0; j < points; j++) from[j] = grid[i][j];
        forward_channels(points, from, kiln_round_up(channels, LANES), to, stride);
    }
}

/* Transforms a strip of the inputs whose corner is (y, x). */
static void forward_segment(const winograd_layout *layout, const float *image, int64_t y, int64_t x,
                            int64_t channels, float *to) {
    const kiln_winograd_arguments *a = layout->a;
    const kiln_window *window = &a->window;
    if (a->height_form.points == 1) {
        const float *line = axis_holds(&window->height, y) ? image + y * window->height.pitch : 0;
        FOR_POINTS(a->width_form.points, forward_pixels, layout, line, &window->width, x, channels,
                   to, layout->value_point_stride)
        return;
    }
    strip_grid grid;
    FOR_POINTS(a->height_form.points, forward_columns, layout, image, y, x, channels, grid)
    FOR_POINTS(a->width_form.points, forward_rows, layout, grid, channels, to)
}

void kiln_winograd_inputs(const winograd_layout *layout, int64_t patch, float *values) {
    const kiln_winograd_arguments *a = layout->a;
    const kiln_axis *height = &a->window.height, *width = &a->window.width;
    patch_corner corner = find_patch(layout, patch);
    const float *image = a->input + corner.image * a->window.image_pitch;
    for (int64_t c = 0; c < a->channels; c += layout->strip) {
        int64_t channels = kiln_min(layout->strip, a->channels - c);
        float *to = values;
        for (int64_t i = 0; i < a->height_form.segments; i++) {
            int64_t y = axis_input(height, corner.y, first_tap(height, &a->height_form, i));
            for (int64_t j = 0; j < a->width_form.segments; j++, to += channels) {
                int64_t x = axis_input(width, corner.x, first_tap(width, &a->width_form, j));
                forward_segment(layout, image + c, y, x, channels, to);
            }
        }
        values += layout->value_strip_stride;
    }
}

/* ---- Weights ---- */

/* The usual case, in one pass. */
KILN_INLINE void evaluate_three_by_three(int points, const float *from, int64_t tap_stride,
                                         int64_t floats, float *to, int64_t stride) {
    for (int64_t f = 0; f < floats; f += LANES) {
        vector columns[3][MOST_POINTS], values[MOST_POINTS];
        KILN_UNROLL for (int j = 0; j < 3; j++) {
            vector taps[MOST_POINTS] = {0};
            KILN_UNROLL for (int i = 0; i < 3; i++)
                taps[i] = vector_load(from + (3 * i + j) * tap_stride + f);
            winograd_evaluate(points, taps, 3, columns[j]);
        }
        float *point = to + f;
        KILN_UNROLL for (int i = 0; i < points; i++) {
            vector taps[MOST_POINTS] = {columns[0][i], columns[1][i], columns[2][i]};
            winograd_evaluate(points, taps, 3, values);
            KILN_UNROLL for (int j = 0; j < points; j++, point += stride)
                vector_store(point, values[j]);
        }
    }
}

/* One axis of any other case. It may work in place. */
KILN_INLINE void evaluate_axis(int points, const float *const *from, int count, int64_t floats,
                               float *to, int64_t stride) {
    for (int64_t f = 0; f < floats; f += LANES) {
        vector taps[MOST_POINTS] = {0}, values[MOST_POINTS];
        KILN_UNROLL for (int i = 0; i < points; i++)
            if (i < count) taps[i] = vector_load(from[i] + f);
        winograd_evaluate(points, taps, count, values);
        KILN_UNROLL for (int i = 0; i < points; i++) vector_store(to + i * stride + f, values[i]);
    }
}

/* Transforms the segment whose first tap is (top, left). Taps past the window are zero. */
static void evaluate_segment(const winograd_layout *layout, const float *panel, int64_t top,
                             int64_t left, int64_t floats, float *to) {
    const kiln_winograd_arguments *a = layout->a;
    const kiln_axis *height = &a->window.height, *width = &a->window.width;
    int down = form_taps(&a->height_form), across = form_taps(&a->width_form);
    int64_t stride = layout->weight_point_stride, row_stride = a->width_form.points * stride;
    const float *column[MOST_POINTS], *row[MOST_POINTS];
    for (int64_t j = 0, x = left; j < across; j++, x += width->stride) {
        for (int64_t i = 0, y = top; i < down; i++, y += height->stride) {
            int64_t offset = (y * width->taps + x) * a->channels * PANEL;
            column[i] = y < height->taps && x < width->taps ? panel + offset : layout->zeros;
        }
        row[j] = a->height_form.points == 1 ? column[0] : to + j * stride;
        if (a->height_form.points > 1)
            FOR_POINTS(a->height_form.points, evaluate_axis, column, down, floats, to + j * stride,
                       row_stride)
    }
    for (int i = 0; i < a->height_form.points; i++, to += row_stride) {
        FOR_POINTS(a->width_form.points, evaluate_axis, row, across, floats, to, stride)
        for (int j = 0; j < across; j++) row[j] += row_stride;
    }
}

void kiln_winograd_weights(const winograd_layout *layout, const float *panel, int64_t channels,
                           float *weights) {
    const kiln_winograd_arguments *a = layout->a;
    const kiln_axis *height = &a->window.height, *width = &a->window.width;
    int64_t floats = channels * PANEL;
    if (is_usual_form(a)) {
        evaluate_three_by_three(6, panel, a->channels * PANEL, floats, weights,
                                layout->weight_point_stride);
        return;
    }
    for (int64_t i = 0; i < a->height_form.segments; i++)
        for (int64_t j = 0; j < a->width_form.segments; j++, weights += floats)
            evaluate_segment(layout, panel, first_tap(height, &a->height_form, i),
                             first_tap(width, &a->width_form, j), floats, weights);
}

/* ---- Outputs ---- */

KILN_INLINE void backward_columns(int points, const kiln_winograd_arguments *a,
                                  const float *products, int64_t filters, strip_grid grid) {
    int outputs = a->height_form.outputs, columns = a->width_form.points;
    for (int j = 0; j < columns; j++) {
        for (int64_t f = 0; f < filters; f += LANES) {
            vector column[MOST_POINTS];
            KILN_UNROLL for (int i = 0; i < points; i++)
                column[i] = vector_load(products + (i * columns + j) * STRIP + f);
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
} output_line;

KILN_INLINE void backward_vector(int points, const float *products, output_line *line, int64_t f,
                                 int64_t count) {
    const kiln_epilogue *epilogue = &line->epilogue;
    vector row[MOST_POINTS];
    KILN_UNROLL for (int j = 0; j < points; j++) row[j] = vector_load(products + j * STRIP + f);
    vector bias = epilogue->bias ? vector_load_first(epilogue->bias + f, count) : vector_splat(0);
    int relu = epilogue->activation == KILN_RELU;
    vector floor = vector_splat(relu ? 0 : -KILN_INFINITY);
    KILN_UNROLL for (int j = 0; j < points; j++) {
        if (j >= line->pixels) continue;
        vector sum = winograd_backward(points, row, j, line->outputs) + bias;
        if (epilogue->residual && !epilogue->residual_is_late)
            sum += vector_load_first(epilogue->residual + j * epilogue->residual_stride + f, count);
        vector_store_first(line->output + j * line->stride + f, vector_max(floor, sum), count);
    }
}

KILN_INLINE void backward_row(int points, const float *products, output_line *line) {
    int64_t f = 0, filters = line->filters;
    for (; f + LANES <= filters; f += LANES) backward_vector(points, products, line, f, LANES);
    if (f < filters) backward_vector(points, products, line, f, filters - f);
}

/* Asks for the same line of the next patch. */
KILN_INLINE void prefetch_line(const output_line *line, const float *first, int64_t stride) {
    for (int j = line->outputs; j < 2 * line->outputs; j++)
        for (int64_t f = 0; f < line->filters; f += LINE_FLOATS)
            __builtin_prefetch(first + j * stride + f);
}

void kiln_winograd_outputs(const winograd_layout *layout, int64_t patch, const float *products,
                           int64_t filter, int64_t filters) {
    const kiln_winograd_arguments *a = layout->a;
    const kiln_axis *height = &a->window.height, *width = &a->window.width;
    const kiln_epilogue *epilogue = &a->epilogue;
    strip_grid grid;
    if (a->height_form.points > 1) {
        FOR_POINTS(a->height_form.points, backward_columns, a, products, filters, grid)
        products = grid[0][0];
    }
    patch_corner corner = find_patch(layout, patch);
    output_line line = {
        .stride = a->output_stride * width->dilation,
        .filters = filters,
        .pixels = patch_extent(width, &a->width_form, corner.x),
        .outputs = a->width_form.outputs,
        .epilogue = *epilogue,
    };
    line.epilogue.residual_stride *= width->dilation;
    if (epilogue->bias) line.epilogue.bias += filter;
    int64_t pixel = (corner.image * height->outputs + corner.y) * width->outputs + corner.x;
    for (int i = patch_extent(height, &a->height_form, corner.y); i > 0; i--) {
        line.output = a->output + pixel * a->output_stride + filter;
        prefetch_line(&line, line.output, line.stride);
        if (epilogue->residual) {
            int64_t offset = pixel * epilogue->residual_stride + filter;
            line.epilogue.residual = epilogue->residual + offset;
            prefetch_line(&line, line.epilogue.residual, line.epilogue.residual_stride);
        }
        FOR_POINTS(a->width_form.points, backward_row, products, &line)
        if (!epilogue_is_light(epilogue) || epilogue->activation == KILN_CLIP) {
            kiln_epilogue rest = line.epilogue; /* A copy, so that `line` can stay in registers. */
            kiln_epilogue_finish(&rest, line.output, line.stride, 0, 0, line.pixels, filters);
        }
        products += MOST_POINTS * STRIP;
        pixel += height->dilation * width->outputs;
    }
}
