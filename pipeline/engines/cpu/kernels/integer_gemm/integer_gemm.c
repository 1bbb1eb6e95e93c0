/* Multiplies bands of the codes of A, and scales or rounds the sums. */
#include "integer_gemm.h"
#include "integer_input.h"
#include "integers.h"
#include "wide.h"

#define FINISHED_ROWS 4 /* At a time. */
#define ACTIVATED_COLUMNS (8 * PANEL) /* At a time, while they are in the cache. */

typedef struct {
    const kiln_integer_gemm_arguments *gemm;
    integer_input a;
    integer_band band;
    int64_t band_bytes;
    int64_t width, across; /* An item is a band, times so many columns. */
    kiln_epilogue light;
} plan;

typedef struct {
    int_vector starts[TILE_VECTORS];
    vector scales[TILE_VECTORS], biases[TILE_VECTORS];
    int64_t column, columns;
} strip;

__attribute__((noinline)) static void copy_rows(uint8_t *to, int64_t stride, const uint8_t *part,
                                                int rows, int64_t columns) {
    for (int r = 0; r < rows; r++, to += stride, part += PANEL) {
        int64_t at = 0;
        KILN_UNROLL for (int size = PANEL / 2; size > 0; size /= 2)
            if (columns & size) __builtin_memcpy(to + at, part + at, size), at += size;
    }
}

KILN_INLINE void store_codes(const tile *t, int rows, const kiln_codes *codes, uint8_t *to,
                             int64_t stride, int64_t columns) {
    typedef int32_t panel_ints __attribute__((ext_vector_type(PANEL)));
    typedef uint8_t panel_bytes __attribute__((ext_vector_type(PANEL), aligned(1)));
    const vector least = (float)codes->least, most = (float)codes->most;
    const uint8_t zero_point = codes->zero_point;
    panel_bytes part[TILE_ROWS];
    uint8_t *whole = columns < PANEL ? (uint8_t *)part : to;
    KILN_UNROLL for (int r = 0; r < rows; r++) {
        vector rounded[TILE_VECTORS];
        EACH_VECTOR(v)
            rounded[v] = vector_min(vector_max(t->sums[r][v], least), most) + ROUNDING_SHIFT;
        *(panel_bytes *)(whole + r * (columns < PANEL ? PANEL : stride)) =
            __builtin_convertvector(__builtin_bit_cast(panel_ints, rounded), panel_bytes) +
            zero_point;
    }
    if (columns < PANEL) copy_rows(to, stride, (uint8_t *)part, rows, columns);
}

KILN_INLINE void finish_tile(int rows, const plan *p, const strip *s, int64_t row,
                             const int_vector sums[][TILE_VECTORS]) {
    const kiln_integer_gemm_arguments *g = p->gemm;
    tile t;
    const int64_t place = row * g->c_stride + s->column;
    if (!g->column_scales) {
        TILE_EACH(rows, r, v) t.sums[r][v] = (vector)sums[r][v];
        tile_store(&t, rows, (float *)g->c + place, g->c_stride, s->columns);
        return;
    }
    TILE_EACH(rows, r, v) t.sums[r][v] = __builtin_convertvector(sums[r][v], vector);
    if (p->a.row_scales) TILE_EACH(rows, r, v) t.sums[r][v] *= p->a.row_scales[row + r];
    TILE_EACH(rows, r, v) t.sums[r][v] *= s->scales[v];
    TILE_EACH(rows, r, v) t.sums[r][v] += s->biases[v]; /* Rounded apart, as the operators do. */
    if (g->codes.wanted) {
        store_codes(&t, rows, &g->codes, (uint8_t *)g->c + place, g->c_stride, s->columns);
        return;
    }
    const float *residual = p->light.residual;
    if (residual) residual += row * p->light.residual_stride + s->column;
    tile_finish_lightly(&t, rows, &p->light, (float *)g->c + place, g->c_stride, residual,
                        s->columns);
}

static void load_columns(const plan *p, strip *s) {
    const kiln_integer_gemm_arguments *g = p->gemm;
    for (int v = 0; v < TILE_VECTORS; v++) {
        const int64_t at = s->column + v * LANES, left = g->columns - at;
        const int_vector column_sums = *(const unaligned_ints *)(g->b.column_sums + at);
        s->starts[v] = -(int32_t)p->a.zero_point * column_sums;
        if (g->column_scales) s->scales[v] = p->a.scale * vector_load(g->column_scales + at);
        if (g->epilogue.bias) s->biases[v] = vector_load_first(g->epilogue.bias + at, left);
    }
}

static void run_panel(const plan *p, const integer_band *band, int64_t first, int64_t column) {
    strip s = {.column = column, .columns = p->gemm->columns - column};
    load_columns(p, &s);
    band_sums sums;
    kiln_band_multiply(band, column / PANEL, TILE_VECTORS, (const int32_t *)s.starts, &sums);
    const int_vector(*rows)[TILE_VECTORS] = (void *)sums.at;
    int64_t r = 0;
    for (; r + FINISHED_ROWS <= band->rows; r += FINISHED_ROWS)
        finish_tile(FINISHED_ROWS, p, &s, first + r, rows + r);
    for (; r < band->rows; r++) finish_tile(1, p, &s, first + r, rows + r);
}

static void run_block(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const kiln_integer_gemm_arguments *g = p->gemm;
    const int64_t row = item / p->across * p->band.rows, column = item % p->across * p->width;
    const int64_t rows = kiln_min(p->band.rows, g->rows - row);
    const int64_t end = kiln_min(g->columns, column + p->width);
    int64_t places[BAND_ROWS];
    for (int64_t r = 0; r < rows; r++) places[r] = (row + r) * p->a.stride * sizeof(step);
    integer_band band = p->band;
    band.rows = rows, band.places = places, band.scratch += thread * p->band_bytes;
    kiln_band_open(&band);
    for (int64_t first = column; first < end; first += ACTIVATED_COLUMNS) {
        const int64_t count = kiln_min(ACTIVATED_COLUMNS, end - first);
        for (int64_t done = 0; done < count; done += PANEL) run_panel(p, &band, row, first + done);
        if (!epilogue_is_light(&g->epilogue))
            kiln_epilogue_finish(&g->epilogue, (float *)g->c + row * g->c_stride + first,
                                 g->c_stride, row, first, rows, count);
    }
    kiln_band_close(&band);
}

kiln_status kiln_integer_gemm(const kiln_context *context, const kiln_integer_gemm_arguments *g) {
    if (g->rows == 0 || g->columns == 0) return KILN_OK;
    plan p = {g, .light = epilogue_for_tiles(&g->epilogue)};
    p.band = (integer_band){&g->b, 1, kiln_divide_up(g->depth, 4), &(int64_t){0}};
    p.band.rows = kiln_min(BAND_ROWS, even_part(g->rows, BAND_ROWS, TILE_ROWS));
    p.band_bytes = kiln_band_bytes(&p.band);
    const int64_t bands = kiln_divide_up(g->rows, p.band.rows);
    const int64_t spare_bytes = context->threads * p.band_bytes;
    kiln_status status = kiln_prepare_integer_input(context, g, spare_bytes, &p.a);
    if (status != KILN_OK) return status;
    p.band.a = (const uint8_t *)p.a.codes, p.band.scratch = p.a.spare;
    p.band.zero_point = p.a.zero_point;
    const int64_t shares = kiln_band_shares(&p.band, bands, context->threads);
    p.width = kiln_max(kiln_divide_up(ITEM_PRODUCTS, p.band.rows * kiln_max(g->depth, 8)),
                       kiln_divide_up(g->columns, shares));
    p.width = kiln_round_up(p.width, WIDE_LANES); /* Whole panels, and what activations like. */
    p.across = kiln_divide_up(g->columns, p.width);
    kiln_parallel_for(context, run_block, &p, bands * p.across);
    return KILN_OK;
}
