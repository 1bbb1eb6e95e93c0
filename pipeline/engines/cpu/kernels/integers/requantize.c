/* The usual endings go from sums to bytes in one pass. The others pass through floats in place. */
#include "requantize.h"
#include "rounding.h"

KILN_INLINE vector load_or(const float *from, int64_t at, int64_t count, float absent) {
    return from ? vector_load_first(from + at, count) : absent;
}

void kiln_requantize_starts(const kiln_requantization *q, const int32_t *column_sums,
                            int64_t column, int64_t columns, int32_t *starts) {
    const int32_t zero_point = q->input_zero_point ? *q->input_zero_point : 0;
    for (int at = 0; at < band_vectors(columns) * LANES; at += LANES) {
        const vector offsets = load_or((const float *)q->offsets, column + at, columns - at, 0);
        *(unaligned_ints *)(starts + at) =
            (int_vector)offsets - zero_point * *(const unaligned_ints *)(column_sums + at);
    }
}

/* Some columns of a band. */
typedef struct {
    const kiln_requantization *q;
    void *sums;
    const row_places *places;
    int64_t column, columns;
} block;

KILN_INLINE vector load_columns(block b, const float *from, int v, float absent) {
    return load_or(from, b.column + v * LANES, b.columns - v * LANES, absent);
}

/* What turns a sum into its value, in the given units. */
typedef struct {
    vector scales[TILE_VECTORS], biases[TILE_VECTORS];
} column_factors;

KILN_INLINE column_factors load_factors(int vectors, block b, const float *units) {
    column_factors f;
    const float input_scale = b.q->input_scale ? *b.q->input_scale : 1;
    EACH(v, vectors) {
        const vector unit = load_columns(b, units, v, 1);
        f.scales[v] = input_scale * load_columns(b, b.q->scales, v, 1) / unit;
        f.biases[v] = load_columns(b, b.q->epilogue.bias, v, 0) / unit;
    }
    return f;
}

/* ---- To bytes ---- */

/* What joins the result so far and the term's codes, in the units of the last rounding. */
typedef struct {
    vector own[TILE_VECTORS], term[TILE_VECTORS], shifts[TILE_VECTORS];
} column_gains;

KILN_INLINE column_gains load_gains(int vectors, int from_floats, block b) {
    const kiln_requantization *q = b.q;
    column_gains g;
    EACH(v, vectors) {
        const vector unit = load_columns(b, q->last.scales, v, 1);
        const int is_in_units = !q->early.scales && !from_floats;
        g.own[v] = is_in_units ? 1 : load_columns(b, q->early.scales, v, 1) / unit;
        g.term[v] = load_columns(b, q->term_scales, v, 0) / unit;
        g.shifts[v] = load_columns(b, q->early_bias, v, 0) / unit - q->term_zero_point * g.term[v];
    }
    return g;
}

KILN_INLINE vector load_term_codes(int whole, block b, const uint8_t *term, int64_t row, int v) {
    const uint8_t *codes = term + b.places->term[row] + v * LANES;
    return whole ? to_floats(load_codes(codes)) : load_first_codes(codes, b.columns - v * LANES);
}

/* Four vectors make one of bytes, so rows go in groups. The last group's missing rows repeat the
 * place of the last row, which is stored after them. */
KILN_INLINE void store_bytes(int vectors, int whole, int from_floats, block b) {
    const kiln_requantization *q = b.q;
    const int group = TOGETHER / vectors, width = vectors * LANES;
    const int early = q->early.scales && !from_floats;
    const uint8_t *term = q->term && !from_floats ? (const uint8_t *)q->term + b.column : 0;
    _Alignas(KILN_ALIGNMENT) uint8_t table_room[256];
    const uint8_t *table = q->table ? prepared_table(q->table, table_room) : 0;
    uint8_t *output = (uint8_t *)q->output + b.column;
    const kiln_rounding last = q->last;
    const float early_least = q->early.least, early_most = q->early.most;
    const column_factors f = load_factors(vectors, b, early ? q->early.scales : last.scales);
    column_gains g = {};
    if (from_floats || early || term) g = load_gains(vectors, from_floats, b);
    const int_vector *sums = b.sums;
    for (int64_t row = 0, rows = b.places->rows; row < rows; row += group, sums += TOGETHER) {
        vector x[TOGETHER];
        if (from_floats) {
            IN_STEP(x, (vector)sums[i] * g.own[i % vectors]);
        } else {
            IN_STEP(x, to_floats(sums[i]));
            IN_STEP(x, x[i] * f.scales[i % vectors] + f.biases[i % vectors]);
        }
        if (early) {
            IN_STEP(x, vector_max(x[i], early_least));
            IN_STEP(x, vector_min(early_most, x[i]));
            IN_STEP(x, __builtin_elementwise_roundeven(x[i]));
        }
        if (early || term) IN_STEP(x, x[i] * g.own[i % vectors] + g.shifts[i % vectors]);
        if (term) {
            vector y[TOGETHER];
            IN_STEP(y, load_term_codes(whole, b, term, row + i / vectors, i % vectors));
            IN_STEP(x, y[i] * g.term[i % vectors] + x[i]);
        }
        byte_lanes codes[TOGETHER / 4];
        round_to_bytes(x, last.least, last.most, last.zero_point, codes);
        if (table) IN_STEP(codes, look_up(table, codes[i]));
        KILN_UNROLL for (int r = group - 1; r >= 0; r--) {
            uint8_t *to = output + b.places->output[row + r];
            const int64_t count = whole ? width : b.columns;
            store_part(to, codes[r * vectors / 4], r % (4 / vectors), width, count);
        }
    }
}

KILN_INLINE void store_any_bytes(int from_floats, block b) {
    if (b.columns == PANEL)
        store_bytes(TILE_VECTORS, 1, from_floats, b);
    else if (b.columns > LANES)
        store_bytes(TILE_VECTORS, 0, from_floats, b);
    else if (b.columns == LANES)
        store_bytes(1, 1, from_floats, b);
    else
        store_bytes(1, 0, from_floats, b);
}

/* ---- To floats ---- */

KILN_INLINE vector load_term(block b, int64_t row, int v) {
    const int64_t at = b.places->term[row] + b.column + v * LANES, count = b.columns - v * LANES;
    if (!b.q->term_scales) return vector_load_first((const float *)b.q->term + at, count);
    const vector codes = load_first_codes((const uint8_t *)b.q->term + at, count);
    return (codes - b.q->term_zero_point) * load_columns(b, b.q->term_scales, v, 0);
}

/* Does all that is light. The result goes to the output if that is all, and else over the sums. */
KILN_INLINE void scale_sums(int vectors, int is_all, block b) {
    const kiln_requantization q = *b.q;
    const column_factors f = load_factors(vectors, b, 0);
    const kiln_bounds bounds = epilogue_bounds(is_all ? &q.epilogue : &(kiln_epilogue){});
    int_vector *sums = b.sums;
    for (int64_t row = 0, rows = b.places->rows; row < rows; row++, sums += vectors) {
        EACH(v, vectors) {
            const int64_t at = b.column + v * LANES, left = b.columns - v * LANES;
            vector x = to_floats(sums[v]) * f.scales[v] + f.biases[v];
            if (q.term && !q.epilogue.residual_is_late) x += load_term(b, row, v);
            x = vector_clamp(x, bounds.low, bounds.high);
            if (is_all)
                vector_store_first((float *)q.output + b.places->output[row] + at, x, left);
            else
                sums[v] = (int_vector)x;
        }
    }
}

static void add_late_term(block b) {
    const int vectors = band_vectors(b.columns);
    vector *x = b.sums;
    for (int64_t row = 0; row < b.places->rows; row++)
        _Pragma("nounroll") for (int v = 0; v < vectors; v++) *x++ += load_term(b, row, v);
}

/* Stores floats, or the integer sums themselves. */
static void store_lanes(block b) {
    const int width = band_vectors(b.columns) * LANES;
    float *output = (float *)b.q->output + b.column;
    for (int64_t row = 0; row < b.places->rows; row++) {
        _Pragma("nounroll") for (int at = 0; at < b.columns; at += LANES) {
            const vector x = vector_load((const float *)b.sums + row * width + at);
            vector_store_first(output + b.places->output[row] + at, x, b.columns - at);
        }
    }
}

static void finish_in_floats(block b) {
    const kiln_requantization *q = b.q;
    const int is_all = epilogue_is_light(&q->epilogue) && !q->last.scales;
    const int64_t width = band_vectors(b.columns) * LANES;
    if (width == LANES)
        scale_sums(1, is_all, b);
    else
        scale_sums(TILE_VECTORS, is_all, b);
    if (is_all) return;
    kiln_epilogue_finish(&q->epilogue, b.sums, width, 0, 0, b.places->rows, width);
    if (q->term && q->epilogue.residual_is_late) add_late_term(b);
    if (q->last.scales)
        store_any_bytes(1, b);
    else
        store_lanes(b);
}

void kiln_requantize(const kiln_requantization *q, band_sums *sums, row_places *places,
                     int64_t column, int64_t columns) {
    const block b = {q, sums->at, places, column, columns};
    const int64_t last = places->rows - 1;
    EACH(r, TOGETHER - 1) places->output[last + 1 + r] = places->output[last];
    EACH(r, TOGETHER - 1) places->term[last + 1 + r] = places->term[last];
    const int is_linear = q->epilogue.activation == KILN_IDENTITY && q->epilogue.scale == 0;
    if (!q->scales)
        store_lanes(b);
    else if (q->last.scales && is_linear && (!q->term || q->term_scales))
        store_any_bytes(0, b);
    else
        finish_in_floats(b);
}
