#include "integer_convolution.h"
#include "integers.h"

#define KEPT_WEIGHTS (384 << 10) /* They stay in the second-level cache from band to band. */
#define STREAMED_BYTES (1 << 20) /* Zen 5: prefetching saved up to 25% above; below it lost 3%. */
#define MOST_FETCHED (64 << 10)

/* An item is one band, times some of the panels of all groups. */
typedef struct {
    const kiln_integer_convolution_arguments *c;
    integer_band band;
    int64_t band_bytes;
    int64_t pixels, bands, group_panels, shares;
    int by_shares; /* Whether neighbouring items, which a thread takes in turn, share weights. */
    int streams;   /* Whether the images are too large for the second-level cache. */
} plan;

/* Memory that the next band will touch, which is fetched a piece before each panel. */
typedef struct {
    const char *next;
    int64_t piece;
} stretch;

/* The next band's rows most likely go on from the last of these, and reach as far. */
static stretch following(const void *start, const int64_t *places, int64_t rows, int64_t size,
                         int64_t pieces) {
    const int64_t reach = kiln_min((places[rows - 1] - places[0]) * size, MOST_FETCHED);
    return (stretch){(const char *)start + places[rows - 1] * size, reach / pieces + LINE_BYTES};
}

KILN_INLINE void fetch_piece(stretch *s) {
    const char *end = s->next + s->piece;
    KILN_SCALAR for (; s->next < end; s->next += LINE_BYTES) __builtin_prefetch(s->next, 0, 2);
}

static void run_item(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const kiln_integer_convolution_arguments *c = p->c;
    const int64_t first = (p->by_shares ? item % p->bands : item / p->shares) * p->band.rows;
    const int64_t share = p->by_shares ? item / p->bands : item % p->shares;
    const int64_t rows = kiln_min(p->band.rows, p->pixels - first);
    const window_position at = kiln_window_position(&c->window, first);
    int64_t inputs[BAND_ROWS + SPARE_PLACES];
    row_places places;
    places.rows = rows;
    list_pixels(&c->window, input_pitches(&c->window), at, rows, inputs);
    list_pixels(&c->window, c->output_pitches, at, rows, places.output);
    if (c->ending.term) list_pixels(&c->window, c->term_pitches, at, rows, places.term);

    integer_band band = p->band;
    band.rows = rows, band.places = inputs, band.scratch += thread * p->band_bytes;
    band_sums sums;
    _Alignas(KILN_ALIGNMENT) int32_t starts[PANEL];
    const int64_t panels = c->groups * p->group_panels, end = panels * (share + 1) / p->shares;
    stretch ahead[3] = {};
    if (p->streams) {
        const kiln_requantization *q = &c->ending;
        ahead[0] = following(c->input + band.offsets[band.runs - 1], inputs, rows, 1, panels);
        ahead[1] = following(q->output, places.output, rows, q->last.scales ? 1 : 4, panels);
        if (q->term)
            ahead[2] = following(q->term, places.term, rows, q->term_scales ? 1 : 4, panels);
    }
    for (int64_t panel = panels * share / p->shares; panel < end;) {
        const int64_t group = panel / p->group_panels;
        band.a = c->input + group * c->channels;
        kiln_band_open(&band);
        for (; panel < kiln_min(end, (group + 1) * p->group_panels); panel++) {
            const int64_t filter = (panel - group * p->group_panels) * PANEL;
            const int64_t column = group * c->filters + filter;
            const int64_t columns = kiln_min(PANEL, c->filters - filter);
            const int32_t *column_sums = c->b.column_sums + panel * PANEL;
            kiln_requantize_starts(&c->ending, column_sums, column, columns, starts);
            EACH(i, 3) fetch_piece(&ahead[i]);
            kiln_band_multiply(&band, panel, band_vectors(columns), starts, &sums);
            kiln_requantize(&c->ending, &sums, &places, column, columns);
        }
        kiln_band_close(&band);
    }
}

/* Threads divide whichever is larger, the image or the weights. */
static void share_out(plan *p, int64_t threads) {
    const kiln_integer_convolution_arguments *c = p->c;
    const int64_t panels = c->groups * p->group_panels;
    const int64_t weights = panels * PANEL * p->band.runs * c->channels;
    const int64_t images = p->pixels * c->groups * (c->channels + c->filters);
    const int64_t worth = kiln_divide_up(weights * p->band.rows, 4 * ITEM_PRODUCTS);
    int64_t shares = kiln_band_shares(&p->band, p->bands, threads);
    if (p->bands > 2) shares = kiln_max(shares, kiln_divide_up(weights, KEPT_WEIGHTS));
    p->by_shares = weights > images || weights > KEPT_WEIGHTS;
    if (p->by_shares) shares = kiln_round_up(shares, threads);
    p->shares = kiln_min(shares, kiln_min(panels, worth));
    p->streams = p->shares == 1 && p->pixels * c->groups * c->filters > STREAMED_BYTES;
}

kiln_status kiln_integer_convolution(const kiln_context *context,
                                     const kiln_integer_convolution_arguments *c) {
    plan p = {c, .pixels = window_pixels(&c->window)};
    if (p.pixels == 0) return KILN_OK;
    p.band = (integer_band){&c->b, window_taps(&c->window), kiln_divide_up(c->channels, 4)};
    p.band.rows = kiln_min(c->band_rows, even_part(p.pixels, c->band_rows, TILE_ROWS));
    p.band.zero_point = c->ending.input_zero_point ? *c->ending.input_zero_point : 0;
    p.bands = kiln_divide_up(p.pixels, p.band.rows);
    p.group_panels = kiln_divide_up(c->filters, PANEL);
    p.band_bytes = kiln_band_bytes(&p.band);
    const int64_t own_bytes = context->threads * p.band_bytes;
    p.band.scratch = kiln_scratch(context, own_bytes + p.band.runs * sizeof(int64_t));
    if (!p.band.scratch) return KILN_OUT_OF_MEMORY;
    int64_t *offsets = (int64_t *)(p.band.scratch + own_bytes);
    list_taps(&c->window, offsets);
    p.band.offsets = offsets;
    share_out(&p, context->threads);
    kiln_parallel_for(context, run_item, &p, p.bands * p.shares);
    return KILN_OK;
}
