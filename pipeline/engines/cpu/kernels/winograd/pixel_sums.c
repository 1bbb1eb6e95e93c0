#include "pixel_sums.h"

#define MOST_WINDOWS (8 * TILE_ROWS) /* They share each panel while it is in the cache. */
#define MOST_PIXELS 1024

struct pixel_batch {
    const kiln_convolution_arguments *a;
    const float *padding;
    int64_t taps, columns; /* The filters, rounded up to whole panels. */
    float *sums;           /* [window][column] */
    int64_t pixels, windows;
    struct {
        int64_t pixel, window;
    } wanted[MOST_PIXELS];
    const float *table[]; /* [tile][tap][TILE_ROWS] */
};

KILN_INLINE int64_t table_entries(const kiln_convolution_arguments *a) {
    return MOST_WINDOWS * window_taps(&a->window);
}

int64_t kiln_pixel_batch_bytes(const kiln_convolution_arguments *a) {
    return sizeof(pixel_batch) + table_entries(a) * sizeof(float *) +
           MOST_WINDOWS * kiln_round_up(a->filters, PANEL) * sizeof(float);
}

pixel_batch *kiln_pixel_batch(const kiln_convolution_arguments *a, const window_scratch *scratch,
                              int32_t thread) {
    pixel_batch *b = scratch_part(scratch, thread);
    b->a = a, b->padding = scratch->padding;
    b->taps = window_taps(&a->window), b->columns = kiln_round_up(a->filters, PANEL);
    b->sums = (float *)(b->table + table_entries(a));
    b->pixels = b->windows = 0;
    return b;
}

/* A window's first entry. Its other taps follow at intervals of TILE_ROWS. */
KILN_INLINE const float **find_entry(pixel_batch *b, int64_t window) {
    return b->table + window / TILE_ROWS * b->taps * TILE_ROWS + window % TILE_ROWS;
}

static int are_equal(const pixel_batch *b, const float *const *one, const float *const *other) {
    const int64_t channels = b->a->channels;
    for (int64_t at = 0; at < b->taps * TILE_ROWS; at += TILE_ROWS) {
        int_vector differs = 0;
        for (int64_t c = 0; c < channels; c += LANES) {
            differs |= (int_vector)vector_load_first(one[at] + c, channels - c) !=
                       (int_vector)vector_load_first(other[at] + c, channels - c);
        }
        if (vector_any(differs)) return 0;
    }
    return 1;
}

void kiln_pixel_add(pixel_batch *b, int64_t pixel, window_position at) {
    const float **entry = find_entry(b, b->windows);
    kiln_window_locate_one(&b->a->window, b->a->input, b->padding, &at, entry);
    if (!b->windows || !are_equal(b, entry, find_entry(b, b->windows - 1))) b->windows++;
    b->wanted[b->pixels].pixel = pixel;
    b->wanted[b->pixels].window = b->windows - 1;
    if (++b->pixels == MOST_PIXELS || b->windows == MOST_WINDOWS) kiln_pixel_flush(b);
}

static void sum_tile(const pixel_batch *b, const float *const *table, const float *weights,
                     float *sums) {
    const int64_t channels = b->a->channels;
    tile t;
    tile_clear(&t, TILE_ROWS);
    for (int64_t tap = 0; tap < b->taps; tap++, table += TILE_ROWS, weights += channels * PANEL)
        tile_multiply_rows(&t, TILE_ROWS, TILE_VECTORS, table, weights, channels, 0);
    tile_store(&t, TILE_ROWS, sums, b->columns, PANEL);
}

void kiln_pixel_flush(pixel_batch *b) {
    const kiln_convolution_arguments *a = b->a;
    for (int64_t spare = b->windows; spare % TILE_ROWS; spare++) {
        const float **entry = find_entry(b, spare);
        KILN_SCALAR for (int64_t tap = 0; tap < b->taps; tap++) entry[tap * TILE_ROWS] = b->padding;
    }
    for (int64_t filter = 0; filter < a->filters; filter += PANEL) {
        const float *panel = a->weights + filter * b->taps * a->channels;
        for (int64_t window = 0; window < b->windows; window += TILE_ROWS)
            sum_tile(b, find_entry(b, window), panel, b->sums + window * b->columns + filter);
    }
    for (int64_t i = 0; i < b->pixels; i++) {
        const float *sums = b->sums + b->wanted[i].window * b->columns;
        float *output = a->output + b->wanted[i].pixel * a->output_stride;
        for (int64_t f = 0; f < a->filters; f += LANES)
            vector_store_first(output + f, vector_load(sums + f), a->filters - f);
        kiln_epilogue_apply(&a->epilogue, output, a->output_stride, b->wanted[i].pixel, 0, 1,
                            a->filters);
    }
    b->pixels = b->windows = 0;
}
