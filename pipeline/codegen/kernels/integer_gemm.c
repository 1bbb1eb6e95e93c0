/* Both operands are widened to 16 bits and lose their zero points before they are multiplied.
 * The instruction that multiplies bytes would be faster, but its sums saturate. */
#include "integer_gemm.h"
#include "strip.h"

#define HEIGHT (TILE_ROWS - 1) /* The products need registers of their own. */
#define MOST_ROWS 160          /* Of an item. */
#define SPAN 16384             /* Elements of A that one item prepares. */

typedef int16_t pair_vector __attribute__((ext_vector_type(2 * LANES), aligned(4)));
typedef int8_t byte_pair_vector __attribute__((ext_vector_type(2 * LANES), aligned(1)));
typedef int16_t short_vector __attribute__((ext_vector_type(LANES), aligned(2)));

typedef struct {
    const kiln_integer_gemm_arguments *gemm;
    int64_t pairs, stride; /* Pairs of steps in a row of A, and from one row of `wide` to the next. */
    int32_t *wide;         /* A in 16 bits. */
    float *ranges;         /* The least and the greatest element of each span. */
    int64_t span_rows, height, width, across;
    float scale, zero_point;
} plan;

/* In each lane, the sum of the products of its two halves. */
KILN_INLINE int_vector multiply_pairs(int_vector x, int_vector y) {
#if defined(__AVX512BW__) && LANES == 16
    return (int_vector)__builtin_ia32_pmaddwd512((pair_vector)x, (pair_vector)y);
#elif defined(__AVX2__) && LANES == 8
    return (int_vector)__builtin_ia32_pmaddwd256((pair_vector)x, (pair_vector)y);
#elif defined(__SSE2__) && LANES == 4
    return (int_vector)__builtin_ia32_pmaddwd128((pair_vector)x, (pair_vector)y);
#else
    typedef int32_t long_vector __attribute__((ext_vector_type(2 * LANES)));
    long_vector products = __builtin_convertvector((pair_vector)x, long_vector) *
                           __builtin_convertvector((pair_vector)y, long_vector);
    return products.even + products.odd;
#endif
}

/* ---- Preparing A ---- */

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

static void widen_row(const plan *p, int64_t row, int16_t *restrict to) {
    const kiln_integer_gemm_arguments *g = p->gemm;
    const int64_t depth = g->depth;
    if (g->input == KILN_QUANTIZE_DYNAMICALLY) {
        const float *a = (const float *)g->a + row * depth, scale = p->scale;
        const vector low = -p->zero_point, high = 255 - p->zero_point;
        for (int64_t k = 0; k < depth; k += LANES) {
            vector x = vector_min(vector_max(vector_load_first(a + k, depth - k) / scale, low), high);
            /* The low half of the sum is the rounded value. */
            int_vector rounded = (int_vector)(x + ROUNDING_SHIFT);
            *(short_vector *)(to + k) = __builtin_convertvector(rounded, short_vector);
        }
    } else {
        /* Flipping the top bit turns signed bytes into unsigned ones with the same differences. */
        const uint8_t flip = g->input == KILN_SIGNED_BYTES ? 0x80 : 0;
        const uint8_t *a = (const uint8_t *)g->a + row * depth, *zero_point = g->a_zero_point;
        const int16_t zero = (zero_point ? *zero_point : 0) ^ flip;
        for (int64_t k = 0; k < depth; k++) to[k] = (a[k] ^ flip) - zero;
    }
    KILN_UNROLL for (int k = 0; k < 3; k++) to[depth + k] = 0; /* The depth is padded to 4. */
}

static void widen_span(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    int64_t end = kiln_min(p->gemm->rows, (item + 1) * p->span_rows);
    for (int64_t row = item * p->span_rows; row < end; row++)
        widen_row(p, row, (int16_t *)(p->wide + row * p->stride));
}

/* ---- Products ---- */

static void widen_block(const plan *p, int64_t panel, int64_t pair, int64_t pairs, int_vector *to) {
    const kiln_integer_gemm_arguments *g = p->gemm;
    const byte_pair_vector *from = (const void *)(g->weights + (panel * p->pairs + pair) * 2 * PANEL);
    pair_vector zeros[TILE_VECTORS];
    TILE_EACH(1, r, v) zeros[v] = ((const pair_vector *)g->zero_points)[panel * TILE_VECTORS + v];
    for (int64_t left = pairs; left > 0; left--)
        TILE_EACH(1, r, v)
        *to++ = (int_vector)(__builtin_convertvector(*from++, pair_vector) - zeros[v]);
}

/* One block of weights, and where its results go. */
typedef struct {
    const int_vector *block;
    int64_t pair, pairs, column, columns;
    const int8_t *ahead;
    int64_t pace;
} strip;

KILN_INLINE void run_tile(int rows, const plan *p, strip *s, int64_t row) {
    const kiln_integer_gemm_arguments *g = p->gemm;
    int_vector sums[TILE_ROWS][TILE_VECTORS];
    float *c = (float *)g->c + row * g->c_stride + s->column;
    TILE_EACH(rows, r, v) {
        float *earlier = c + r * g->c_stride + v * LANES;
        sums[r][v] = s->pair ? (int_vector)vector_load_first(earlier, s->columns - v * LANES) : 0;
    }
    const int32_t *a = p->wide + row * p->stride + s->pair;
    const int_vector *b = s->block;
    const int8_t *ahead = s->ahead;
    _Pragma("nounroll") for (int64_t k = 0; k < s->pairs; k += 2, ahead += s->pace) {
        __builtin_prefetch(ahead, 0, 2);
        KILN_UNROLL for (int u = 0; u < 2; u++, b += TILE_VECTORS) {
            TILE_EACH(rows, r, v) {
                sums[r][v] += multiply_pairs(a[r * p->stride + k + u], b[v]);
#if defined(__AVX2__) && LANES == 8
                /* Otherwise the compiler reorders the sums until it runs out of registers. */
                __asm__ volatile("" : "+x"(sums[r][v]));
#endif
            }
        }
    }
    s->ahead = ahead;
    tile t;
    if (s->pair + s->pairs < p->pairs || !g->column_scales) {
        TILE_EACH(rows, r, v) t.sums[r][v] = (vector)sums[r][v];
        tile_store(&t, rows, c, g->c_stride, s->columns);
        return;
    }
    TILE_EACH(rows, r, v) {
        vector scales = p->scale * vector_load(g->column_scales + s->column + v * LANES);
        t.sums[r][v] = __builtin_convertvector(sums[r][v], vector) * scales;
    }
    if (g->epilogue.bias) tile_add(&t, rows, g->epilogue.bias + s->column, 0, s->columns);
    tile_finish(&t, rows, &g->epilogue, c, g->c_stride, row, s->column, s->columns);
}

static void run_panel(const plan *p, int64_t first, int64_t end, int64_t column) {
    int_vector block[BLOCK_DEPTH * TILE_VECTORS];
    int64_t panel = column / PANEL, block_pairs = even_part(p->pairs, BLOCK_DEPTH, 2);
    strip s = {block, .column = column, .columns = p->gemm->columns - column};
    s.pace = kiln_divide_up(4 * PANEL, kiln_divide_up(end - first, HEIGHT));
    do {
        s.pairs = kiln_min(block_pairs, p->pairs - s.pair);
        s.ahead = p->gemm->weights + (panel * p->pairs + s.pair + s.pairs) * 2 * PANEL;
        widen_block(p, panel, s.pair, s.pairs, block);
        for (int64_t row = first, rows; row < end; row += rows) {
            rows = kiln_min(HEIGHT, end - row);
            TILE_FOR_ROWS(rows, run_tile, p, &s, row)
        }
        s.pair += s.pairs;
    } while (s.pair < p->pairs);
}

static void run_block(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    int64_t row = item / p->across * p->height, column = item % p->across * p->width;
    for (int64_t end = kiln_min(p->gemm->columns, column + p->width); column < end; column += PANEL)
        run_panel(p, row, kiln_min(p->gemm->rows, row + p->height), column);
}

kiln_status kiln_integer_gemm(const kiln_context *context, const kiln_integer_gemm_arguments *g) {
    if (g->rows == 0 || g->columns == 0) return KILN_OK;
    plan p = {g, .pairs = kiln_round_up(g->depth, 4) / 2, .scale = g->a_scale ? *g->a_scale : 1};
    p.stride = kiln_round_up(p.pairs + 2, LINE_FLOATS);
    p.span_rows = kiln_divide_up(SPAN, kiln_max(g->depth, 1));
    int64_t spans = kiln_divide_up(g->rows, p.span_rows);
    p.wide = kiln_scratch(context, (g->rows * p.stride + 2 * spans) * 4);
    if (!p.wide) return KILN_OUT_OF_MEMORY;
    p.ranges = (float *)(p.wide + g->rows * p.stride);
    if (g->input == KILN_QUANTIZE_DYNAMICALLY) {
        kiln_parallel_for(context, find_range, &p, spans);
        choose_scale(&p, spans);
    }
    kiln_parallel_for(context, widen_span, &p, spans);

    p.height = even_part(g->rows, MOST_ROWS, HEIGHT);
    p.width = kiln_divide_up(ITEM_PRODUCTS, p.height * kiln_max(g->depth, 8) * PANEL) * PANEL;
    p.across = kiln_divide_up(g->columns, p.width);
    kiln_parallel_for(context, run_block, &p, kiln_divide_up(g->rows, p.height) * p.across);
    return KILN_OK;
}
