#include "window.h"

window_position kiln_window_position(const kiln_window *window, int64_t pixel) {
    int64_t line = pixel / window->width.outputs, plane = line / window->height.outputs;
    return (window_position){
        .image = plane / window->depth.outputs,
        .z = plane % window->depth.outputs,
        .y = line % window->height.outputs,
        .x = pixel % window->width.outputs,
    };
}

/* Locates `pixels` neighbours in one line. Unless `clipped`, no tap passes the line's ends. */
KILN_INLINE void locate_run(const kiln_window *window, const float *input, const float *padding,
                            const window_position *at, int pixels, int clipped,
                            const float **restrict table) {
    const kiln_axis *depth = &window->depth, *height = &window->height, *width = &window->width;
    const float *image = input + at->image * window->image_pitch;
    int64_t z = axis_input(depth, at->z, 0);
    for (int64_t i = 0; i < depth->taps; i++, z += depth->dilation) {
        int64_t y = axis_input(height, at->y, 0);
        for (int64_t j = 0; j < height->taps; j++, y += height->dilation) {
            int inside = axis_holds(depth, z) && axis_holds(height, y);
            const float *line =
                inside ? image + z * depth->pitch + window_line(window, y) : padding;
            int64_t pitch = inside ? width->pitch : 0;
            int64_t x = axis_input(width, at->x, 0);
            _Pragma("nounroll") for (int64_t k = 0; k < width->taps; k++) {
                KILN_UNROLL for (int r = 0; r < pixels; r++) {
                    int64_t position = x + r * width->stride;
                    int outside = clipped && !axis_holds(width, position);
                    table[r] = outside ? padding : line + position * pitch;
                }
                x += width->dilation;
                table += TILE_ROWS;
            }
        }
    }
}

void kiln_window_locate_one(const kiln_window *window, const float *input, const float *padding,
                            const window_position *at, const float **table) {
    locate_run(window, input, padding, at, 1, 1, table);
}

void kiln_window_locate(const kiln_window *window, const float *input, const float *padding,
                        window_position *at, int rows, const float **table) {
    const kiln_axis *width = &window->width;
    if (at->x + rows > width->outputs) {
        for (int r = 0; r < rows; r++) {
            kiln_window_locate_one(window, input, padding, at, table + r);
            window_advance(window, at, 1);
        }
        return;
    }
    int64_t first = axis_input(width, at->x, 0);
    int64_t last = axis_input(width, at->x + rows - 1, width->taps - 1);
    if (first >= 0 && last < width->inputs)
        locate_run(window, input, padding, at, TILE_ROWS, 0, table);
    else
        locate_run(window, input, padding, at, TILE_ROWS, 1, table);
    window_advance(window, at, rows);
}

window_scratch kiln_window_scratch(const kiln_context *context, int64_t channels,
                                   int64_t part_bytes, int64_t shared_bytes) {
    int64_t padding_bytes = kiln_round_up(channels * sizeof(float), KILN_ALIGNMENT);
    part_bytes = kiln_round_up(part_bytes, KILN_ALIGNMENT);
    int64_t own_bytes = padding_bytes + context->threads * part_bytes;
    float *memory = kiln_scratch(context, own_bytes + shared_bytes);
    if (!memory) return (window_scratch){0};
    for (int64_t c = 0; c < channels; c += LANES) vector_store(memory + c, 0);
    char *start = (char *)memory;
    return (window_scratch){memory, start + padding_bytes, part_bytes, start + own_bytes};
}
