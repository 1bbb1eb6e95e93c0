#include "strassen_bands.h"

#include "strassen_guard.h"

/* Paired sums carry their excess, and are rounded at its size. Rows have norms near 1. */
#define MOST_EXCESS 0.5f

static const float zeros[2 * MOST_BLOCK_DEPTH];

/* ---- Packing ---- */

typedef float octet __attribute__((ext_vector_type(STEP), aligned(4)));

KILN_INLINE octet octet_load(const float *from) { return *(const octet *)from; }

KILN_INLINE float octet_sum(octet x) {
    return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}

static line describe_line(const strassen_plan *p, int64_t number) {
    const kiln_gemm_arguments *g = p->gemm;
    line l = {line_row(p, number)};
    l.rows = line_row(p, number + 1) - l.row;
    for (int64_t r = 0; r < l.rows; r++)
        l.scales[r] = p->excluded[l.row + r] ? PLAIN_ROW : kiln_strassen_scale(g, l.row + r);
    return l;
}

/* Adds to a line's excess that of one chunk, which has been packed. */
KILN_INLINE void add_excess(const strassen_plan *p, line *l, int64_t depth, int64_t height,
                            const float *packed) {
    const int64_t stride = product_floats(p, depth), paired = paired_depth(p, depth);
    if (!paired) return;
    octet signs, sums[PRODUCTS] = {0};
    KILN_UNROLL for (int k = 0; k < STEP; k++) signs[k] = PAIR_SIGN(k);
    for (const float *x = packed; x < packed + paired * height; x += 2 * STEP * height) {
        KILN_UNROLL for (int i = 0; i < PRODUCTS; i++)
            sums[i] += octet_load(x + i * stride) * octet_load(x + i * stride + height * STEP);
    }
    octet peaks = l->peak;
    KILN_UNROLL for (int i = 0; i < PRODUCTS; i++) {
        l->excess[i] += octet_sum(signs * sums[i]);
        octet reach = __builtin_elementwise_abs(signs * sums[i]) + __builtin_fabsf(l->excess[i]);
        peaks = __builtin_elementwise_max(peaks, reach);
    }
    l->peak = __builtin_reduce_max(peaks);
}

/* Packs the chunk of a line that starts at depth `start`, as a row of a tile of `height` lines. */
KILN_INLINE void pack_chunk(const strassen_plan *p, const line *l, int64_t start, int64_t depth,
                            int64_t height, float *to) {
    const kiln_gemm_arguments *g = p->gemm;
    const float *rows[2];
    float factors[2];
    for (int r = 0; r < 2; r++) {
        int takes_part = l->scales[r] > 0;
        rows[r] = takes_part ? g->a + (l->row + r) * g->a_stride + start : zeros;
        factors[r] = takes_part ? 1 / l->scales[r] : 0;
    }
    const int64_t stride = product_floats(p, depth);
    for (int64_t k = 0; k < depth; k += STEP, to += height * STEP) {
        octet a11 = octet_load(rows[0] + k) * factors[0];
        octet a12 = octet_load(rows[0] + depth + k) * factors[0];
        octet a21 = octet_load(rows[1] + k) * factors[1];
        octet a22 = octet_load(rows[1] + depth + k) * factors[1];
        octet lower = a21 + a22, mixed = lower - a11;
        octet operands[PRODUCTS] = {a11, lower, mixed, a22, a12, a11 - a21, a12 - mixed};
        KILN_UNROLL for (int i = 0; i < PRODUCTS; i++) *(octet *)(to + i * stride) = operands[i];
    }
}

void kiln_strassen_pack(const strassen_plan *p, int64_t band, line *lines, float *packed) {
    for (int64_t tile = 0, start = 0, height; tile < p->tiles; tile++, start += height) {
        height = p->tile_lines + (tile < p->taller_tiles);
        for (int64_t i = 0; i < height; i++) {
            line *l = &lines[start + i];
            *l = describe_line(p, band * p->band_lines + start + i);
            float *chunk = packed;
            for (int64_t k = 0, depth; k < p->gemm->depth; k += 2 * depth) {
                depth = kiln_min(p->block_depth, (p->gemm->depth - k) / 2);
                pack_chunk(p, l, k, depth, height, chunk + start * depth + i * STEP);
                add_excess(p, l, depth, height, chunk + start * depth + i * STEP);
                chunk += PRODUCTS * product_floats(p, depth);
            }
        }
    }
}

/* ---- Results ---- */

#define VECTORS (WIDTH / LANES)

/* One line's two rows of results, from the products' sums. */
KILN_INLINE void combine(const line *l, const float *sums, const float *column_excess,
                         vector results[2][VECTORS]) {
    KILN_UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        vector m[PRODUCTS];
        KILN_UNROLL for (int i = 0; i < PRODUCTS; i++) {
            m[i] = vector_load(sums + i * PANEL + v * LANES);
            if (MAY_PAIR) m[i] -= l->excess[i] + vector_load(column_excess + i * PANEL + v * LANES);
        }
        vector shared = m[0] + m[2], lower = shared + m[5];
        results[0][v] = m[0] + m[4];
        results[0][TILE_VECTORS + v] = shared + m[1] + m[6];
        results[1][v] = lower - m[3];
        results[1][TILE_VECTORS + v] = lower + m[1];
    }
}

/* Stores a band's results with as much of the epilogue as `epilogue_for_tiles` gives. */
KILN_INLINE void store_lines(const strassen_plan *p, const line *l, const float *sums,
                             int64_t column, int64_t columns) {
    const kiln_gemm_arguments g = *p->gemm;
    const kiln_epilogue e = epilogue_for_tiles(&g.epilogue);
    const kiln_bounds bounds = epilogue_bounds(&e);
    vector scales[VECTORS], bias[VECTORS], results[2][VECTORS];
    KILN_UNROLL for (int v = 0; v < VECTORS; v++) {
        scales[v] = vector_load(g.column_scales + column + v * LANES);
        bias[v] = e.bias ? vector_load_first(e.bias + column + v * LANES, columns - v * LANES) : 0;
    }
    const float *column_excess = sums + p->band_lines * LINE_SUMS;
    for (const line *end = l + p->band_lines; l < end; l++, sums += LINE_SUMS) {
        combine(l, sums, column_excess, results);
        KILN_UNROLL for (int r = 0; r < 2; r++) {
            if (r == l->rows) break;
            float scale = l->scales[r], *c = g.c + (l->row + r) * g.c_stride + column;
            const float *residual =
                e.residual ? e.residual + (l->row + r) * e.residual_stride + column : zeros;
            KILN_UNROLL for (int v = 0; v < VECTORS; v++) {
                int64_t at = v * LANES;
                vector x = results[r][v] * scale * scales[v];
                x += bias[v]; /* Not fused: an adder is not slowed by a subnormal bias. */
                x += vector_load_first(residual + at, columns - at);
                vector_store_first(c + at, vector_clamp(x, bounds.low, bounds.high), columns - at);
            }
        }
    }
}

/* Alone, a row would wait on the latency of its sums, so scattered rows are copied together. */
static void multiply_gathered(const kiln_gemm_arguments *g, const int64_t *rows, int64_t count,
                              int64_t column, int64_t columns, float *spare) {
    _Alignas(KILN_ALIGNMENT) float results[TILE_ROWS][WIDTH];
    for (int64_t r = 0; r < count; r++) {
        const float *row = g->a + rows[r] * g->a_stride;
        for (int64_t k = 0; k < g->depth; k += LANES)
            vector_store(spare + r * odd_lines(g->depth) + k, vector_load(row + k));
    }
    kiln_gemm_arguments gathered = *g;
    gathered.a = spare, gathered.a_stride = odd_lines(g->depth);
    gathered.c = results[0] - column, gathered.c_stride = WIDTH;
    gathered.epilogue = (kiln_epilogue){0};
    kiln_gemm_block(&gathered, 0, count, column, columns);
    for (int64_t r = 0; r < count; r++) {
        float *c = g->c + rows[r] * g->c_stride + column;
        for (int64_t at = 0; at < columns; at += LANES)
            vector_store_first(c + at, vector_load(results[r] + at), columns - at);
        kiln_epilogue_apply(&g->epilogue, c, g->c_stride, rows[r], column, 1, columns);
    }
}

/* Computes in plain arithmetic the rows that took no part or that their excess swamped. */
static void finish_plain_rows(const strassen_plan *p, const line *lines, int64_t column,
                              int64_t columns, float *spare) {
    int64_t rows[2 * MOST_LINES], count = 0;
    for (const line *l = lines; l < lines + p->band_lines; l++) {
        int swamped = MAY_PAIR && l->peak > MOST_EXCESS;
        for (int64_t r = 0; r < l->rows; r++)
            if (l->scales[r] < 0 || swamped) rows[count++] = l->row + r;
    }
    for (int64_t done = 0, height; done < count; done += height) {
        height = tile_height(count - done);
        multiply_gathered(p->gemm, rows + done, height, column, columns, spare);
    }
}

void kiln_strassen_finish(const strassen_plan *p, const line *lines, const float *sums,
                          int64_t column, float *spare) {
    const kiln_gemm_arguments *g = p->gemm;
    int64_t columns = kiln_min(WIDTH, g->columns - column), first = lines->row;
    if (columns == WIDTH) /* A constant here spares the masks. */
        store_lines(p, lines, sums, column, WIDTH);
    else
        store_lines(p, lines, sums, column, columns);
    if (!epilogue_is_light(&g->epilogue))
        kiln_epilogue_finish(&g->epilogue, g->c + first * g->c_stride + column, g->c_stride, first,
                             column, band_end(p, lines) - first, columns);
    finish_plain_rows(p, lines, column, columns, spare);
}
