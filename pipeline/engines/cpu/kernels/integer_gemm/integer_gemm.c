/* Runs tiles of integer_steps.h over the codes of A, and scales or rounds the sums. */
#include "integer_gemm.h"
#include "integer_steps.h"
#include "traits.h"
#include "wide.h"

#define MOST_ROWS 160 /* Of an item. */
#define FETCHES (MAY_DOT ? 4 : 1) /* In every two steps. */

typedef struct {
    const kiln_integer_gemm_arguments *gemm;
    int in_words;
    integer_input a;
    int64_t steps; /* In a row of A. */
    int64_t height, width, across;
    kiln_epilogue light;
} plan;

typedef struct {
    int_vector starts[TILE_VECTORS];
    vector scales[TILE_VECTORS], biases[TILE_VECTORS], column_sums[TILE_VECTORS];
    const int8_t *weights;
    const int32_t *repeats;
    int64_t repeat_count, column, columns;
    const int8_t *ahead; /* The next panel, prefetched `pace` bytes at a time. */
    int64_t pace;
} strip;

KILN_INLINE void run_depth(int kind, int rows, tile_sums sums, const plan *p, strip *s,
                           const step *row) {
    const int64_t stride = p->a.stride, pace = s->pace, size = step_bytes(kind == KILN_WORD_STEPS);
    const int8_t *b = s->weights, *ahead = s->ahead;
    const step *end = row + p->steps;
    _Pragma("nounroll") for (const step *a = row; a < end; a += 2, b += 2 * size) {
        KILN_UNROLL for (int i = 0; i < FETCHES; i++, ahead += pace)
            __builtin_prefetch(ahead, 0, 2);
        run_two_steps(kind, rows, sums, a, stride, b);
    }
    s->ahead = ahead;
    _Pragma("nounroll") for (int64_t i = 0; i < s->repeat_count; i++, b += size)
        run_step(kind, rows, sums, row + s->repeats[i], stride, b);
}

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

KILN_INLINE void run_tile(int in_words, int rows, const plan *p, strip *s, int64_t row) {
    const kiln_integer_gemm_arguments *g = p->gemm;
    tile_sums sums;
    TILE_EACH(rows, r, v) sums[r][v] = s->starts[v];
    const step *a = p->a.codes + row * p->a.stride;
    if (in_words)
        run_depth(KILN_WORD_STEPS, rows, sums, p, s, a);
    else if (HAS_AVX512_VNNI)
        run_depth(DOT_STEPS, rows, sums, p, s, a);
    else if (g->step_kinds[(uint64_t)s->column / PANEL] == KILN_DOUBLE_STEPS)
        run_depth(KILN_DOUBLE_STEPS, rows, sums, p, s, a);
    else
        run_depth(MAY_DOT ? KILN_FULL_STEPS : KILN_BYTE_STEPS, rows, sums, p, s, a);

    tile t;
    const int64_t place = row * g->c_stride + s->column;
    if (!g->column_scales) {
        TILE_EACH(rows, r, v) t.sums[r][v] = (vector)sums[r][v];
        tile_store(&t, rows, (float *)g->c + place, g->c_stride, s->columns);
        return;
    }
    TILE_EACH(rows, r, v) t.sums[r][v] = __builtin_convertvector(sums[r][v], vector);
    if (p->a.rows) {
        const row_range *ranges = p->a.rows + row;
        TILE_EACH(rows, r, v)
            t.sums[r][v] = t.sums[r][v] * ranges[r].scale + ranges[r].low * s->column_sums[v];
    }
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

KILN_INLINE void run_tiles(int in_words, const plan *p, strip *s, int64_t row, int64_t end) {
    const int rows = tile_rows(in_words);
    for (; row + rows <= end; row += rows) run_tile(in_words, rows, p, s, row);
    for (; row + 2 <= end; row += 2) run_tile(in_words, 2, p, s, row);
    if (row < end) run_tile(in_words, 1, p, s, row);
}

static void load_columns(const plan *p, strip *s) {
    const kiln_integer_gemm_arguments *g = p->gemm;
    for (int v = 0; v < TILE_VECTORS; v++) {
        const int64_t at = s->column + v * LANES, left = g->columns - at;
        const int_vector column_sums = *(const unaligned_ints *)(g->column_sums + at);
        s->starts[v] = -(int32_t)p->a.zero_point * column_sums;
        s->column_sums[v] = __builtin_convertvector(column_sums, vector);
        if (g->offsets)
            s->starts[v] += (int_vector)vector_load_first((const float *)g->offsets + at, left);
        if (g->column_scales) s->scales[v] = p->a.scale * vector_load(g->column_scales + at);
        if (g->epilogue.bias) s->biases[v] = vector_load_first(g->epilogue.bias + at, left);
    }
}

static void run_panel(const plan *p, int64_t first, int64_t end, int64_t column) {
    const kiln_integer_gemm_arguments *g = p->gemm;
    const int64_t panel = column / PANEL, start = g->repeat_starts[panel];
    const int64_t size = step_bytes(p->in_words);
    const int64_t tiles = kiln_divide_up(end - first, tile_rows(p->in_words));
    strip s = {.weights = g->weights + (panel * p->steps + start) * size,
               .repeats = g->repeats + start,
               .repeat_count = g->repeat_starts[panel + 1] - start,
               .column = column,
               .columns = g->columns - column,
               .pace = kiln_divide_up(2 * size, FETCHES * tiles)};
    s.ahead = s.weights + (p->steps + s.repeat_count) * size;
    load_columns(p, &s);
    if (!MAY_DOT && p->in_words)
        run_tiles(1, p, &s, first, end);
    else
        run_tiles(0, p, &s, first, end);
}

static void run_block(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const kiln_integer_gemm_arguments *g = p->gemm;
    const int64_t row = item / p->across * p->height, column = item % p->across * p->width;
    const int64_t rows = kiln_min(p->height, g->rows - row);
    const int64_t columns = kiln_min(p->width, g->columns - column);
    for (int64_t done = 0; done < columns; done += PANEL)
        run_panel(p, row, row + rows, column + done);
    if (!epilogue_is_light(&g->epilogue))
        kiln_epilogue_finish(&g->epilogue, (float *)g->c + row * g->c_stride + column, g->c_stride,
                             row, column, rows, columns);
}

kiln_status kiln_integer_gemm(const kiln_context *context, const kiln_integer_gemm_arguments *g) {
    if (g->rows == 0 || g->columns == 0) return KILN_OK;
    plan p = {g, .in_words = !MAY_DOT && g->step_kinds[0] == KILN_WORD_STEPS};
    p.steps = kiln_round_up(g->depth, 8) / (p.in_words ? 2 : 4);
    p.light = epilogue_for_tiles(&g->epilogue);
    kiln_status status = kiln_prepare_integer_input(context, g, p.in_words, p.steps, &p.a);
    if (status != KILN_OK) return status;
    p.height = even_part(g->rows, MOST_ROWS, tile_rows(p.in_words));
    p.width = kiln_divide_up(ITEM_PRODUCTS, p.height * kiln_max(g->depth, 8));
    p.width = kiln_round_up(p.width, WIDE_LANES); /* Whole panels, and what activations like. */
    p.across = kiln_divide_up(g->columns, p.width);
    kiln_parallel_for(context, run_block, &p, kiln_divide_up(g->rows, p.height) * p.across);
    return KILN_OK;
}
