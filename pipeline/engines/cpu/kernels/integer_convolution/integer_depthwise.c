/* An item is a rectangle of output pixels. For each panel of channels it goes down the lines, and
 * keeps those of the input that the window covers, spread out, in a ring. */
#include "integer_depthwise.h"
#include "integers.h"

#define MOST_LINES 32
#define MOST_LEAD 3 /* The pixels that a lane takes in before it is full. */
#define ROWS (TILE_ROWS - 2 * !MAY_DOT) /* Products take a register unless they are dots. */

typedef enum { DOTS, WIDENED_BYTES, WORDS } method;

typedef struct {
    const kiln_integer_depthwise_arguments *d;
    int64_t width, height, across, down; /* The rectangles' size, and their numbers in an image. */
    int64_t ring_lines, line_pixels;
    char *scratch;
    int64_t thread_bytes;
} plan;

/* Some channels of a rectangle. */
typedef struct {
    window_position corner;
    int64_t width, height, column;
    int_vector *ring;
    int64_t *step_offsets; /* From the ring's start, for the present line of the output. */
} strip;

/* Spreads `count` pixels of line `y`, from pixel `x` on. Those outside are the zero point. */
KILN_INLINE void spread_line(int bits, int vectors, const kiln_integer_depthwise_arguments *d,
                             const uint8_t *image, int64_t y, int64_t x, int64_t count,
                             int_vector *to) {
    const kiln_window *w = &d->window;
    const int32_t zero_point = d->ending.input_zero_point ? *d->ending.input_zero_point : 0;
    const int64_t lead = 32 / bits - 1, pitch = w->width.pitch, end = x + count + lead;
    const int64_t inside = axis_holds(&w->height, y) ? kiln_min(end, w->width.inputs) : 0;
    const uint8_t *from = image + y * w->height.pitch + kiln_max(x, 0) * pitch;
    const int32_t flip = bits == 8 ? DOT_FLIP : 0;
    int_vector lanes[TILE_VECTORS] = {};
    to -= lead * vectors; /* Lanes that are not yet full land before the line. */
#define TAKE(value) EACH(v, vectors) *to++ = lanes[v] = lanes[v] << bits | ((value) ^ flip)
    KILN_SCALAR for (; x < kiln_min(0, end); x++) TAKE(zero_point);
    _Pragma("unroll 2") for (; x < inside; x++, from += pitch) TAKE(load_codes(from + v * LANES));
    KILN_SCALAR for (; x < end; x++) TAKE(zero_point);
#undef TAKE
}

/* Some neighbouring pixels of a line of the output. */
typedef struct {
    const int_vector *pixels;
    const int64_t *offsets, *end;
    const int32_t *weights;
    int64_t weight_stride;
    int_vector starts[TILE_VECTORS];
    int_vector *sums;
} run;

/* Also moves the run on. */
KILN_INLINE void run_tile(int rows, method way, int vectors, int64_t stride, run *at) {
    const int32_t *weights = at->weights;
    const int64_t *offset = at->offsets;
    int_vector sums[TILE_ROWS][TILE_VECTORS];
    EACH(r, rows) EACH(v, vectors) sums[r][v] = at->starts[v];
    _Pragma("nounroll") do {
        const int_vector *pixels = at->pixels + *offset;
        int_vector b[TILE_VECTORS];
        EACH(v, vectors) b[v] = ((const unaligned_ints *)weights)[v];
        EACH(r, rows) EACH(v, vectors) {
            const int_vector a = pixels[r * stride * vectors + v];
            if (way == DOTS)
                sums[r][v] = add_byte_dots(sums[r][v], a, b[v]);
            else if (way == WIDENED_BYTES)
                sums[r][v] += multiply_widened_bytes(a, b[v]);
            else
                sums[r][v] += multiply_words((word_vector)a, (word_vector)b[v]);
            PIN(sums[r][v]);
        }
        weights += at->weight_stride;
    } while (++offset < at->end);
    EACH(r, rows) EACH(v, vectors) *at->sums++ = sums[r][v];
    at->pixels += rows * stride * vectors;
}

KILN_INLINE void run_line(method way, int vectors, const plan *p, const strip *s,
                          const int32_t *starts, int_vector *to) {
    const kiln_integer_depthwise_arguments *d = p->d;
    const int64_t stride = d->window.width.stride;
    run at = {s->ring, s->step_offsets, s->step_offsets + d->steps, d->weights + s->column,
              d->channels, .sums = to};
    EACH(v, vectors) at.starts[v] = ((const int_vector *)starts)[v];
    int64_t left = s->width;
    if (stride == 1) /* Its addresses are constants. */
        for (; left >= ROWS; left -= ROWS) run_tile(ROWS, way, vectors, 1, &at);
    for (; left >= 4; left -= 4) run_tile(4, way, vectors, stride, &at);
    for (; left > 0; left--) run_tile(1, way, vectors, stride, &at);
}

KILN_INLINE void run_strip(method way, int vectors, const plan *p, const strip *s) {
    const kiln_integer_depthwise_arguments *d = p->d;
    const kiln_window *w = &d->window;
    const uint8_t *image = d->input + s->corner.image * w->image_pitch + s->column;
    const int64_t left = axis_input(&w->width, s->corner.x, 0), pitch = p->line_pixels * vectors;
    const int64_t top = axis_input(&w->height, s->corner.y, 0), columns = vectors * LANES;
    const int64_t count = (s->width - 1) * w->width.stride + d->step_places[2 * d->steps - 1] + 1;
    _Alignas(KILN_ALIGNMENT) int32_t starts[PANEL];
    kiln_requantize_starts(&d->ending, d->column_sums + s->column, s->column, columns, starts);
    if (DOT_FLIP && way == DOTS)
        EACH(c, columns) starts[c] += DOT_FLIP * d->column_sums[s->column + c];
    band_sums sums;
    row_places places;
    places.rows = 0;
    window_position at = s->corner;
    for (int64_t line = 0, ready = 0, slot = 0; line < s->height; line++, at.y++) {
        /* Afterwards `slot` holds the window's first line. */
        for (; ready < line * w->height.stride + p->ring_lines; ready++) {
            spread_line(way == WORDS ? 16 : 8, vectors, d, image, top + ready, left, count,
                        s->ring + slot * pitch);
            slot = slot + 1 < p->ring_lines ? slot + 1 : 0;
        }
        KILN_SCALAR for (int64_t i = 0; i < d->steps; i++) {
            const int64_t y = slot + d->step_places[2 * i];
            s->step_offsets[i] = (y < p->ring_lines ? y : y - p->ring_lines) * pitch +
                                 d->step_places[2 * i + 1] * vectors;
        }
        run_line(way, vectors, p, s, starts, (int_vector *)sums.at + places.rows * vectors);
        list_line(d->output_pitches, at, s->width, places.output + places.rows);
        if (d->ending.term) list_line(d->term_pitches, at, s->width, places.term + places.rows);
        places.rows += s->width;
        if (places.rows + s->width > d->strip_pixels || line + 1 == s->height) {
            kiln_requantize(&d->ending, &sums, &places, s->column, columns);
            places.rows = 0;
        }
    }
}

KILN_INLINE void run_strips(method way, const plan *p, strip *s) {
    const int64_t channels = p->d->channels;
    for (; s->column + PANEL <= channels; s->column += PANEL) run_strip(way, TILE_VECTORS, p, s);
    for (; s->column < channels; s->column += LANES) {
        s->column = kiln_min(s->column, channels - LANES); /* The last may do some again. */
        run_strip(way, 1, p, s);
    }
}

static void run_item(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const kiln_window *w = &p->d->window;
    const int64_t row = item / p->across;
    strip s = {.corner = {.image = row / p->down, .y = row % p->down * p->height}};
    s.corner.x = item % p->across * p->width;
    s.width = kiln_min(p->width, w->width.outputs - s.corner.x);
    s.height = kiln_min(p->height, w->height.outputs - s.corner.y);
    int_vector *memory = (int_vector *)(p->scratch + thread * p->thread_bytes);
    s.ring = memory + MOST_LEAD * TILE_VECTORS;
    s.step_offsets = (int64_t *)(memory + p->ring_lines * p->line_pixels * TILE_VECTORS);
    if (p->d->in_words || !MAY_DOT)
        run_strips(WORDS, p, &s);
    else if (HAS_DOTS)
        run_strips(DOTS, p, &s);
    else
        run_strips(WIDENED_BYTES, p, &s);
}

kiln_status kiln_integer_depthwise(const kiln_context *context,
                                   const kiln_integer_depthwise_arguments *d) {
    const kiln_window *w = &d->window;
    if (window_pixels(w) == 0) return KILN_OK;
    plan p = {d};
    p.width = kiln_min(d->strip_pixels, even_part(w->width.outputs, d->strip_pixels, ROWS));
    p.across = kiln_divide_up(w->width.outputs, p.width);
    p.ring_lines = (w->height.taps - 1) * w->height.dilation + 1;
    const int64_t reach = (w->width.taps - 1) * w->width.dilation + 1;
    p.line_pixels = MOST_LEAD + (p.width - 1) * w->width.stride + reach;
    /* Lower rectangles keep more threads busy, but spread more lines twice. */
    const int64_t parts = kiln_divide_up(context->threads, w->images * p.across);
    const int64_t lines = kiln_min(MOST_LINES, kiln_divide_up(w->height.outputs, parts));
    p.height = even_part(w->height.outputs, lines, 1);
    p.down = kiln_divide_up(w->height.outputs, p.height);
    const int64_t ring_bytes = p.ring_lines * p.line_pixels * sizeof(int32_t[PANEL]);
    p.thread_bytes = kiln_round_up(ring_bytes + d->steps * sizeof(int64_t), KILN_ALIGNMENT);
    p.scratch = kiln_scratch(context, context->threads * p.thread_bytes);
    if (!p.scratch) return KILN_OUT_OF_MEMORY;
    kiln_parallel_for(context, run_item, &p, w->images * p.down * p.across);
    return KILN_OK;
}
