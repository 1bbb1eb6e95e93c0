/* Lays A out in steps, runs tiles of integer_steps.h over it, and scales or rounds the sums. */
#include "integer_gemm.h"
#include "integer_steps.h"
#include "traits.h"
#include "wide.h"

#define MOST_ROWS 160 /* Of an item. */
#define SPAN 16384    /* Elements of A that one item prepares. */
#define SHORT_ROW 512 /* Up to this depth, rows of codes are prepared as one run. */
#define FETCHES (MAY_DOT ? 4 : 1) /* In every two steps. */

typedef uint8_t narrow_vector __attribute__((ext_vector_type(LANES), aligned(1)));
typedef uint16_t short_vector __attribute__((ext_vector_type(LANES), aligned(2)));

typedef struct {
    const kiln_integer_gemm_arguments *gemm;
    int in_words;
    step *a;
    int64_t steps, stride; /* The steps in a row of A, and from one row to the next. */
    float *ranges;         /* The least and the greatest element of each span. */
    int64_t span_rows, height, width, across;
    float scale, zero_point;
    kiln_epilogue light;
} plan;

/* ---- Preparing A ---- */

/* Flipping the top bit turns signed bytes into unsigned ones with the same differences. */
static uint8_t sign_flip(const kiln_integer_gemm_arguments *g) {
    return g->input == KILN_SIGNED_BYTES ? 0x80 : 0;
}

static void find_range(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const kiln_integer_gemm_arguments *g = p->gemm;
    const float *a = (const float *)g->a + item * p->span_rows * g->depth;
    int64_t count = kiln_min(p->span_rows, g->rows - item * p->span_rows) * g->depth;
    vector least[2] = {0, 0}, greatest[2] = {0, 0}; /* The range always includes 0. */
    for (int64_t at = 0; at < count; at += 2 * LANES) {
        KILN_UNROLL for (int u = 0; u < 2; u++) {
            vector x = vector_load_first(a + at + u * LANES, count - at - u * LANES);
            least[u] = vector_min(x, least[u]), greatest[u] = vector_max(x, greatest[u]);
        }
    }
    p->ranges[2 * item] = -vector_largest(-vector_min(least[0], least[1]));
    p->ranges[2 * item + 1] = vector_largest(vector_max(greatest[0], greatest[1]));
}

static void choose_scale(plan *p, int64_t spans) {
    float least = 0, greatest = 0;
    for (int64_t span = 0; span < spans; span++) {
        least = __builtin_fminf(least, p->ranges[2 * span]);
        greatest = __builtin_fmaxf(greatest, p->ranges[2 * span + 1]);
    }
    p->scale = greatest == least ? 1.0f : (greatest - least) / 255;
    p->zero_point = (__builtin_fminf(-least / p->scale, 255) + ROUNDING_SHIFT) - ROUNDING_SHIFT;
}

KILN_INLINE int_vector quantize(vector x, float scale, float zero_point) {
    x = vector_min(vector_max(x / scale, -zero_point), 255 - zero_point);
    /* The low byte of the sum is the result. Rounding comes first, for the sake of ties. */
    return (int_vector)((x + ROUNDING_SHIFT) + zero_point);
}

/* What lies past the elements may hold anything, since its weights are zero. */
KILN_INLINE void prepare_run(int in_words, const plan *p, int64_t first, int64_t count, step *to) {
    uint8_t *restrict bytes = (uint8_t *)to;
    uint16_t *restrict words = (uint16_t *)to;
    if (p->gemm->input != KILN_QUANTIZE_DYNAMICALLY) {
        const uint8_t *a = (const uint8_t *)p->gemm->a + first, flip = sign_flip(p->gemm);
        for (int64_t k = 0; k < count; k++) {
            if (in_words)
                words[k] = a[k] ^ flip;
            else
                bytes[k] = a[k] ^ flip;
        }
        return;
    }
    const float *a = (const float *)p->gemm->a + first, scale = p->scale, zero = p->zero_point;
    for (int64_t k = 0; k < count; k += LANES) {
        int_vector x = quantize(vector_load_first(a + k, count - k), scale, zero);
        if (in_words)
            *(short_vector *)(words + k) = __builtin_convertvector(x, short_vector);
        else
            *(narrow_vector *)(bytes + k) = __builtin_convertvector(x, narrow_vector);
    }
}

static void prepare_span(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const int64_t depth = p->gemm->depth, first = item * p->span_rows;
    const int64_t end = kiln_min(p->gemm->rows, first + p->span_rows);
    const int64_t together = p->stride == p->steps && depth % 8 == 0 ? end - first : 1;
    for (int64_t row = first; row < end; row += together) {
        if (p->in_words)
            prepare_run(1, p, row * depth, together * depth, p->a + row * p->stride);
        else
            prepare_run(0, p, row * depth, together * depth, p->a + row * p->stride);
    }
}

/* Finds A's scale and zero point, and lays it out in steps unless it already lies so. */
static kiln_status prepare(const kiln_context *context, plan *p) {
    const kiln_integer_gemm_arguments *g = p->gemm;
    const int dynamic = g->input == KILN_QUANTIZE_DYNAMICALLY, whole_steps = g->depth % 8 == 0;
    p->scale = g->a_scale ? *g->a_scale : 1;
    p->zero_point = (g->a_zero_point ? *(const uint8_t *)g->a_zero_point : 0) ^ sign_flip(g);
    p->a = (step *)g->a, p->stride = p->steps;
    if (g->input == KILN_UNSIGNED_BYTES && whole_steps && !p->in_words) return KILN_OK;

    if (dynamic || g->depth > SHORT_ROW) p->stride = odd_lines(p->steps);
    p->span_rows = kiln_divide_up(SPAN, kiln_max(g->depth, 1));
    const int64_t spans = kiln_divide_up(g->rows, p->span_rows);
    p->a = kiln_scratch(context, (g->rows * p->stride + 2 * spans) * 4);
    if (!p->a) return KILN_OUT_OF_MEMORY;
    if (dynamic) {
        p->ranges = (float *)(p->a + g->rows * p->stride);
        kiln_parallel_for(context, find_range, p, spans);
        choose_scale(p, spans);
    }
    kiln_parallel_for(context, prepare_span, p, spans);
    return KILN_OK;
}

/* ---- Products ---- */

typedef struct {
    int_vector starts[TILE_VECTORS];
    vector scales[TILE_VECTORS], biases[TILE_VECTORS];
    const int8_t *weights;
    const int32_t *repeats;
    int64_t repeat_count, column, columns;
    const int8_t *ahead; /* The next panel, prefetched `pace` bytes at a time. */
    int64_t pace;
} strip;

KILN_INLINE void run_depth(int kind, int rows, tile_sums sums, const plan *p, strip *s,
                           const step *row) {
    const int64_t stride = p->stride, pace = s->pace, size = step_bytes(kind == KILN_WORD_STEPS);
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
    const step *a = p->a + row * p->stride;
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
    TILE_EACH(rows, r, v) t.sums[r][v] = __builtin_convertvector(sums[r][v], vector) * s->scales[v];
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
        s->starts[v] = -(int32_t)p->zero_point * *(const unaligned_ints *)(g->column_sums + at);
        if (g->offsets)
            s->starts[v] += (int_vector)vector_load_first((const float *)g->offsets + at, left);
        if (g->column_scales) s->scales[v] = p->scale * vector_load(g->column_scales + at);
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
    kiln_status status = prepare(context, &p);
    if (status != KILN_OK) return status;
    p.height = even_part(g->rows, MOST_ROWS, tile_rows(p.in_words));
    p.width = kiln_divide_up(ITEM_PRODUCTS, p.height * kiln_max(g->depth, 8));
    p.width = kiln_round_up(p.width, WIDE_LANES); /* Whole panels, and what activations like. */
    p.across = kiln_divide_up(g->columns, p.width);
    kiln_parallel_for(context, run_block, &p, kiln_divide_up(g->rows, p.height) * p.across);
    return KILN_OK;
}
