/* An item transforms a band of patches. For each panel it then transforms the weights for one row
 * of points at a time, while they are in the cache, and multiplies at each point. */
#include "integer_winograd.h"
#include "amx.h"
#include "integer_steps.h"
#include "integer_transforms.h"

#define WORD_LANES (2 * LANES)
#define FINISHED_PATCHES (BAND_ROWS / (RESULTS * RESULTS)) /* At a time. */
#define CHUNK 128 /* Channels whose weights are transformed at a time. On Zen 5, 64 is 3% slower. */
#define WEIGHT_PLANE ((CHUNK / 2 + 1) * TILE_VECTORS)

typedef struct {
    const kiln_integer_winograd_arguments *c;
    int64_t channels, across, down, patches; /* The patches of an image, and of all images. */
    int64_t band_patches, bands, panels, shares;
    int64_t row_vectors;               /* Of one patch's pixels at one point. */
    int64_t pixel_plane, sum_plane;    /* Vectors from one point to the next. */
    int64_t item_vectors;
    int_vector *scratch;
} plan;

typedef struct {
    int64_t count;
    window_position corners[MOST_PATCHES];
    row_places places[MOST_PATCHES / FINISHED_PATCHES];
    int_vector *pixels;  /* [point][patch][channel] */
    int_vector *weights; /* [point of one row][pair of channels in a chunk][vector] */
    int_vector *sums;    /* [point][patch][vector] */
    const int8_t *ahead; /* The next panel, prefetched `pace` bytes for each product. */
    int64_t pace;
} band;

KILN_INLINE int64_t results_inside(const kiln_axis *axis, int64_t corner) {
    return kiln_min(RESULTS, axis->outputs - corner);
}

static void locate_patches(const plan *p, band *b, int64_t first) {
    const kiln_integer_winograd_arguments *c = p->c;
    for (int64_t n = 0; n < b->count; n++) {
        const uint64_t row = (uint64_t)(first + n) / p->across;
        window_position at = {.image = row / p->down, .y = row % p->down * RESULTS};
        at.x = (first + n - row * p->across) * RESULTS;
        b->corners[n] = at;
        row_places *places = &b->places[n / FINISHED_PATCHES];
        if (n % FINISHED_PATCHES == 0) places->rows = 0;
        const int64_t width = results_inside(&c->window.width, at.x);
        for (int64_t y = results_inside(&c->window.height, at.y); y > 0; y--, at.y++) {
            list_line(c->output_pitches, at, width, places->output + places->rows);
            list_line(c->term_pitches, at, width, places->term + places->rows);
            places->rows += width;
        }
    }
}

/* Widens bytes. Each four go in the order 0, 2, 1, 3, as a step's weights fall apart. */
KILN_INLINE word_vector load_pixel(int whole, const uint8_t *from, int64_t count) {
    typedef uint8_t half __attribute__((ext_vector_type(WORD_LANES), aligned(1)));
    const byte_lanes some = whole ? 0 : bytes_load_first(from, count);
    const half bytes = whole ? *(const half *)from : some.lo;
    half mixed;
    EACH(i, WORD_LANES) mixed[i] = bytes[(i & ~3) | (i >> 1 & 1) | (i << 1 & 2)];
    return __builtin_convertvector(mixed, word_vector);
}

KILN_INLINE void transform_channels(int whole, const uint8_t *lines[POINTS], const int64_t *columns,
                                    int64_t channel, int64_t count, int_vector *to, int64_t plane) {
    word_vector half_done[POINTS][POINTS];
    EACH(x, POINTS) {
        EACH(y, POINTS) half_done[x][y] = load_pixel(whole, lines[y] + columns[x] + channel, count);
        transform_pixels(half_done[x]);
    }
    EACH(y, POINTS) {
        word_vector row[POINTS];
        EACH(x, POINTS) row[x] = half_done[x][y];
        transform_pixels(row);
        EACH(x, POINTS) *to = (int_vector)row[x], to += plane;
    }
}

/* A patch that overhangs the image repeats its last pixels, which only its spare results see. */
static void transform_patch(const plan *p, window_position at, int_vector *to) {
    const kiln_window *w = &p->c->window;
    const uint8_t *lines[POINTS];
    int64_t columns[POINTS], channel = 0;
    EACH(i, POINTS) {
        const int64_t y = kiln_min(at.y + i, w->height.outputs + 1);
        lines[i] = p->c->input + at.image * w->image_pitch + y * w->height.pitch;
        columns[i] = kiln_min(at.x + i, w->width.outputs + 1) * w->width.pitch;
    }
    for (; channel + WORD_LANES <= p->channels; channel += WORD_LANES)
        transform_channels(1, lines, columns, channel, WORD_LANES, to++, p->pixel_plane);
    if (channel < p->channels)
        transform_channels(0, lines, columns, channel, p->channels - channel, to, p->pixel_plane);
}

/* `from` is the first tap of some channels. */
KILN_INLINE void transform_weights(int row, const plan *p, const unaligned_ints *from,
                                   int64_t channels, int_vector *to) {
    const int64_t tap = p->channels / 4 * TILE_VECTORS;
    const unaligned_ints *end = from + channels / 4 * TILE_VECTORS;
    _Pragma("nounroll") for (; from < end; from += TILE_VECTORS, to += 2 * TILE_VECTORS) {
        EACH_VECTOR(v) {
            word_vector steps[TAPS][TAPS];
            EACH(y, TAPS) EACH(x, TAPS) steps[x][y] = (word_vector)from[(y * TAPS + x) * tap + v];
            EACH(odd, 2) {
                word_vector across[TAPS], down[TAPS];
                EACH(x, TAPS) {
                    EACH(y, TAPS) down[y] = (odd ? steps[x][y] : steps[x][y] << 8) >> 8;
                    across[x] = transformed_weight(row, down);
                }
                int_vector *pair = to + odd * TILE_VECTORS + v;
                EACH(x, POINTS) pair[x * WEIGHT_PLANE] = (int_vector)transformed_weight(x, across);
            }
        }
    }
}

/* Some channels of all patches, at one point. */
typedef struct {
    const uint8_t *pixels;
    int64_t stride, channels;
    const int_vector *weights;
    int_vector *sums;
    int is_first;
} product;

KILN_INLINE void run_tile(int rows, int dots, const product *p, int64_t first) {
    const int64_t stride = p->stride;
    const uint8_t *a = p->pixels + first * stride, *end = a + 2 * p->channels;
    const int_vector *weights = p->weights;
    int_vector *stored = p->sums + first * TILE_VECTORS;
    tile_sums sums = {};
    if (!p->is_first) TILE_EACH(rows, r, v) sums[r][v] = stored[r * TILE_VECTORS + v];
    _Pragma("nounroll") do {
        EACH(r, rows) {
            const word_vector left = (word_vector)broadcast_step(a + r * stride);
            EACH_VECTOR(v) {
                const word_vector right = (word_vector)weights[v];
                sums[r][v] = dots ? add_word_dots(sums[r][v], left, right)
                                  : sums[r][v] + multiply_words(left, right);
                PIN(sums[r][v]);
            }
        }
        a += sizeof(step), weights += TILE_VECTORS;
    } while (a < end);
    TILE_EACH(rows, r, v) stored[r * TILE_VECTORS + v] = sums[r][v];
}

KILN_INLINE void multiply_row(int dots, const plan *p, band *b, int row, int64_t channel,
                              int64_t channels) {
    _Pragma("nounroll") for (int x = 0; x < POINTS; x++) {
        const int point = row * POINTS + x;
        const product each = {
            (const uint8_t *)(b->pixels + point * p->pixel_plane) + 2 * channel,
            p->row_vectors * sizeof(int_vector),
            channels,
            b->weights + x * WEIGHT_PLANE,
            b->sums + point * p->sum_plane,
            channel == 0,
        };
        for (const int8_t *end = b->ahead + b->pace; b->ahead < end; b->ahead += LINE_BYTES)
            __builtin_prefetch(b->ahead, 0, 2);
        for (int64_t n = 0, rows; n < b->count; n += rows) {
            rows = tile_height(b->count - n);
            TILE_FOR_ROWS(rows, run_tile, dots, &each, n);
        }
    }
}

static void multiply_panel(const plan *p, band *b, int64_t panel) {
    const int64_t size = kiln_round_up(TAPS * TAPS * p->channels, 8) * PANEL;
    const int8_t *weights = p->c->b.weights + panel * size;
    b->ahead = weights + size;
    b->pace = size / (POINTS * POINTS * kiln_divide_up(p->channels, CHUNK));
    _Pragma("nounroll") for (int row = 0; row < POINTS; row++) {
        for (int64_t channel = 0; channel < p->channels; channel += CHUNK) {
            const int64_t count = kiln_min(CHUNK, p->channels - channel);
            const unaligned_ints *from = (const unaligned_ints *)(weights + channel * PANEL);
            EACH(i, POINTS) if (i == row) transform_weights(i, p, from, count, b->weights);
            if (HAS_DOTS)
                multiply_row(1, p, b, row, channel, count);
            else
                multiply_row(0, p, b, row, channel, count);
        }
    }
}

/* Puts one vector of a patch's results `vectors` apart, leaving out those beyond the image. */
KILN_INLINE void recover_sums(const int_vector *from, int64_t plane, int_vector starts,
                              int64_t height, int64_t width, int vectors, int_vector *to) {
    int_vector half_done[POINTS][RESULTS];
    EACH(y, POINTS) {
        int_vector row[POINTS];
        EACH(x, POINTS) row[x] = *from, from += plane;
        transform_sums(row, half_done[y]);
    }
    EACH(x, RESULTS) {
        int_vector column[POINTS], results[RESULTS];
        EACH(y, POINTS) column[y] = half_done[y][x];
        transform_sums(column, results);
        EACH(y, RESULTS) {
            const int shift = RESULT_SHIFT(x) + RESULT_SHIFT(y);
            const int_vector sums = results[y] * INVERSE_OF_NINE >> shift;
            if (y < height && x < width) to[(y * width + x) * vectors] = sums + starts;
        }
    }
}

static void finish_panel(const plan *p, band *b, int64_t column) {
    const kiln_integer_winograd_arguments *c = p->c;
    const int64_t columns = kiln_min(PANEL, c->filters - column);
    const int vectors = band_vectors(columns);
    int_vector starts[TILE_VECTORS];
    const int32_t *column_sums = c->b.column_sums + column;
    kiln_requantize_starts(&c->ending, column_sums, column, columns, (int32_t *)starts);
    band_sums sums;
    int_vector *to = (int_vector *)sums.at;
    for (int64_t n = 0; n < b->count; n++) {
        const int64_t height = results_inside(&c->window.height, b->corners[n].y);
        const int64_t width = results_inside(&c->window.width, b->corners[n].x);
        _Pragma("nounroll") for (int v = 0; v < vectors; v++) {
            const int_vector *from = b->sums + n * TILE_VECTORS + v;
            if (height * width == RESULTS * RESULTS)
                recover_sums(from, p->sum_plane, starts[v], RESULTS, RESULTS, vectors, to + v);
            else
                recover_sums(from, p->sum_plane, starts[v], height, width, vectors, to + v);
        }
        to += height * width * vectors;
        if ((n + 1) % FINISHED_PATCHES == 0 || n + 1 == b->count) {
            kiln_requantize(&c->ending, &sums, &b->places[n / FINISHED_PATCHES], column, columns);
            to = (int_vector *)sums.at;
        }
    }
}

static void run_item(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const int64_t number = item / p->shares, share = item % p->shares;
    const int64_t first = p->patches * number / p->bands;
    band b;
    b.count = p->patches * (number + 1) / p->bands - first;
    b.pixels = p->scratch + thread * p->item_vectors;
    b.sums = b.pixels + POINTS * POINTS * p->pixel_plane;
    b.weights = b.sums + POINTS * POINTS * p->sum_plane;
    locate_patches(p, &b, first);
    for (int64_t n = 0; n < b.count; n++)
        transform_patch(p, b.corners[n], b.pixels + n * p->row_vectors);
    const int64_t end = p->panels * (share + 1) / p->shares;
    for (int64_t panel = p->panels * share / p->shares; panel < end; panel++) {
        multiply_panel(p, &b, panel);
        finish_panel(p, &b, panel * PANEL);
    }
}

/* Threads divide the patches while that leaves each a few tiles, and then the panels. */
static void share_out(plan *p, int64_t threads) {
    const int64_t fewest = kiln_divide_up(p->patches, p->c->band_patches);
    const int64_t even = kiln_round_up(fewest, threads);
    const int divides = p->patches >= even * 3 * TILE_ROWS || p->panels == 1;
    p->bands = divides ? kiln_min(even, p->patches) : fewest;
    p->shares = divides ? 1 : kiln_min(p->panels, kiln_divide_up(threads, fewest));
    p->band_patches = kiln_divide_up(p->patches, p->bands);
}

/* An odd number of cache lines, so that the points spread over the cache's sets. */
static int64_t odd_plane(int64_t vectors) { return odd_lines(vectors * LANES) / LANES; }

kiln_status kiln_integer_winograd(const kiln_context *context,
                                  const kiln_integer_winograd_arguments *c) {
    if (kiln_amx_usable()) return kiln_integer_convolution(context, c);
    plan p = {c, c->channels / TAPS, .panels = kiln_divide_up(c->filters, PANEL)};
    p.across = kiln_divide_up(c->window.width.outputs, RESULTS);
    p.down = kiln_divide_up(c->window.height.outputs, RESULTS);
    p.patches = c->window.images * p.down * p.across;
    if (p.patches == 0) return KILN_OK;
    share_out(&p, context->threads);
    p.row_vectors = kiln_divide_up(p.channels, WORD_LANES);
    p.pixel_plane = odd_plane(p.band_patches * p.row_vectors);
    p.sum_plane = odd_plane(p.band_patches * TILE_VECTORS);
    p.item_vectors = POINTS * (POINTS * (p.pixel_plane + p.sum_plane) + WEIGHT_PLANE);
    p.scratch = kiln_scratch(context, context->threads * p.item_vectors * sizeof(int_vector));
    if (!p.scratch) return KILN_OUT_OF_MEMORY;
    kiln_parallel_for(context, run_item, &p, p.bands * p.shares);
    return KILN_OK;
}
