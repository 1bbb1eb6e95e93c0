/* x86 multiplies bytes fastest with an instruction that adds each two products in 16 bits, and
 * saturates. The packer splits any weights that could make it do so, so the sums are exact. Where
 * the weights are small enough, two steps are added in 16 bits before they are widened. */
#include "integer_gemm.h"
#include "strip.h"

#define HEIGHT (TILE_ROWS - 2) /* The products need registers of their own. */
#define MOST_ROWS 160          /* Of an item. */
#define SPAN 16384             /* Elements of A that one item prepares. */

typedef int16_t word_vector __attribute__((ext_vector_type(2 * LANES)));
typedef uint16_t unsigned_word_vector __attribute__((ext_vector_type(2 * LANES)));
typedef char byte_vector __attribute__((vector_size(4 * LANES)));
typedef int_vector step_vector __attribute__((aligned(4)));
typedef uint8_t narrow_vector __attribute__((ext_vector_type(LANES), aligned(1)));

typedef struct {
    const kiln_integer_gemm_arguments *gemm;
    int64_t steps, stride; /* The steps in a row of A, and from one row of `bytes` to the next. */
    int32_t *bytes;        /* A, unsigned. */
    float *ranges;         /* The least and the greatest element of each span. */
    int64_t span_rows, height, width, across;
    float scale, zero_point;
} plan;

#if defined(__AVX512BW__) && LANES == 16
#define X86_BUILTIN(name) __builtin_ia32_##name##512
#elif defined(__AVX2__) && LANES == 8
#define X86_BUILTIN(name) __builtin_ia32_##name##256
#elif defined(__SSSE3__) && LANES == 4
#define X86_BUILTIN(name) __builtin_ia32_##name##128
#endif

/* In each word, the sum of two unsigned bytes of `a` times two signed ones of `b`. */
KILN_INLINE word_vector multiply_bytes(int_vector a, int_vector b) {
#ifdef X86_BUILTIN
    return (word_vector)X86_BUILTIN(pmaddubsw)((byte_vector)a, (byte_vector)b);
#else
    unsigned_word_vector x = (unsigned_word_vector)a;
    word_vector y = (word_vector)b;
    return (word_vector)(x & 255) * (y << 8 >> 8) + (word_vector)(x >> 8) * (y >> 8);
#endif
}

/* Adds both words of each lane to its sum. */
KILN_INLINE int_vector add_words(int_vector sums, word_vector words) {
#ifdef X86_BUILTIN
    return sums + (int_vector)X86_BUILTIN(pmaddwd)(words, (word_vector)1);
#else
    return sums + __builtin_convertvector(words.even, int_vector) +
           __builtin_convertvector(words.odd, int_vector);
#endif
}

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

/* Bytes past the depth may hold anything, since their weights are zero. */
static void prepare_span(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const kiln_integer_gemm_arguments *g = p->gemm;
    const int64_t depth = g->depth, end = kiln_min(g->rows, (item + 1) * p->span_rows);
    const float scale = p->scale, zero_point = p->zero_point;
    for (int64_t row = item * p->span_rows; row < end; row++) {
        uint8_t *restrict to = (uint8_t *)(p->bytes + row * p->stride);
        if (g->input == KILN_QUANTIZE_DYNAMICALLY) {
            const float *a = (const float *)g->a + row * depth;
            for (int64_t k = 0; k < depth; k += LANES) {
                int_vector x = quantize(vector_load_first(a + k, depth - k), scale, zero_point);
                *(narrow_vector *)(to + k) = __builtin_convertvector(x, narrow_vector);
            }
        } else {
            const uint8_t *a = (const uint8_t *)g->a + row * depth, flip = sign_flip(g);
            for (int64_t k = 0; k < depth; k++) to[k] = a[k] ^ flip;
        }
    }
}

/* ---- Products ---- */

typedef struct {
    const step_vector *weights;
    const int32_t *repeats;
    int64_t repeat_count, column, columns;
    const char *ahead; /* The next panel, prefetched `pace` bytes in each step. */
    int64_t pace;
} strip;

/* Adds `count` steps, one or two, to a row's sums. */
KILN_INLINE void run_row(int count, int_vector *sums, const int32_t *a,
                         int_vector b[][TILE_VECTORS]) {
    int_vector left[2] = {a[0], a[count - 1]};
#if defined(__AVX2__) && LANES == 8 && TILE_VECTORS == 2
    /* Two steps fill every register. Of seven orders this was the fastest on Zen 3, by up to 6%. */
    static const word_vector ones = 1;
    int_vector x, y;
    if (count == 2) {
        __asm__ volatile("vpmaddubsw %6, %2, %4; vpmaddubsw %8, %3, %5; vpaddw %5, %4, %4;"
                         "vpmaddubsw %7, %2, %2; vpmaddubsw %9, %3, %3; vpmaddwd %10, %4, %4;"
                         "vpaddw %3, %2, %2; vpaddd %4, %0, %0;"
                         "vpmaddwd %10, %2, %2; vpaddd %2, %1, %1"
                         : "+x"(sums[0]), "+x"(sums[1]), "+x"(left[0]), "+x"(left[1]), "=&x"(x),
                           "=&x"(y)
                         : "x"(b[0][0]), "x"(b[0][1]), "x"(b[1][0]), "x"(b[1][1]), "m"(ones));
        return;
    }
#endif
    KILN_UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        word_vector words = multiply_bytes(left[0], b[0][v]);
        if (count == 2) words += multiply_bytes(left[1], b[1][v]);
        sums[v] = add_words(sums[v], words);
    }
}

KILN_INLINE void run_steps(int count, int rows, int_vector sums[][TILE_VECTORS], const int32_t *a,
                           int64_t stride, const step_vector *weights) {
    int_vector b[2][TILE_VECTORS];
    TILE_EACH(count, u, v) b[u][v] = weights[u * TILE_VECTORS + v];
    KILN_UNROLL for (int r = 0; r < rows; r++) run_row(count, sums[r], a + r * stride, b);
}

KILN_INLINE void run_depth(int count, int rows, int_vector sums[][TILE_VECTORS], const plan *p,
                           strip *s, const int32_t *a) {
    const int64_t stride = p->stride, pace = s->pace * count;
    const int32_t *end = a + p->steps;
    const step_vector *b = s->weights;
    const char *ahead = s->ahead;
    _Pragma("nounroll") for (; a < end; a += count, b += count * TILE_VECTORS, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        run_steps(count, rows, sums, a, stride, b);
    }
    s->ahead = ahead;
}

KILN_INLINE void run_tile(int rows, const plan *p, strip *s, int64_t row) {
    const kiln_integer_gemm_arguments *g = p->gemm;
    int_vector sums[TILE_ROWS][TILE_VECTORS];
    const step_vector *column_sums = (const void *)(g->column_sums + s->column);
    TILE_EACH(rows, r, v) sums[r][v] = -(int32_t)p->zero_point * column_sums[v];
    const int32_t *a = p->bytes + row * p->stride;
    if (g->is_small[s->column / PANEL])
        run_depth(2, rows, sums, p, s, a);
    else
        run_depth(1, rows, sums, p, s, a);
    const step_vector *b = s->weights + p->steps * TILE_VECTORS;
    _Pragma("nounroll") for (int64_t i = 0; i < s->repeat_count; i++, b += TILE_VECTORS)
        run_steps(1, rows, sums, a + s->repeats[i], p->stride, b);

    tile t;
    float *c = (float *)g->c + row * g->c_stride + s->column;
    if (!g->column_scales) {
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
    const kiln_integer_gemm_arguments *g = p->gemm;
    int64_t panel = column / PANEL, start = g->repeat_starts[panel];
    const step_vector *weights = (const void *)g->weights;
    strip s = {.weights = weights + (panel * p->steps + start) * TILE_VECTORS,
               .repeats = g->repeats + start,
               .repeat_count = g->repeat_starts[panel + 1] - start,
               .column = column,
               .columns = g->columns - column,
               .pace = kiln_divide_up(4 * PANEL, kiln_divide_up(end - first, HEIGHT))};
    s.ahead = (const char *)(s.weights + (p->steps + s.repeat_count) * TILE_VECTORS);
    for (int64_t row = first, rows; row < end; row += rows) {
        rows = kiln_min(HEIGHT, end - row);
        TILE_FOR_ROWS(rows, run_tile, p, &s, row)
    }
}

static void run_block(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    int64_t row = item / p->across * p->height, column = item % p->across * p->width;
    for (int64_t end = kiln_min(p->gemm->columns, column + p->width); column < end; column += PANEL)
        run_panel(p, row, kiln_min(p->gemm->rows, row + p->height), column);
}

kiln_status kiln_integer_gemm(const kiln_context *context, const kiln_integer_gemm_arguments *g) {
    if (g->rows == 0 || g->columns == 0) return KILN_OK;
    plan p = {g, .steps = kiln_round_up(g->depth, 8) / 4, .scale = g->a_scale ? *g->a_scale : 1};
    /* An odd number of cache lines spreads the rows over all of the cache's sets. */
    p.stride = (kiln_divide_up(p.steps, LINE_FLOATS) | 1) * LINE_FLOATS;
    p.span_rows = kiln_divide_up(SPAN, kiln_max(g->depth, 1));
    int64_t spans = kiln_divide_up(g->rows, p.span_rows);
    p.bytes = kiln_scratch(context, (g->rows * p.stride + 2 * spans) * 4);
    if (!p.bytes) return KILN_OUT_OF_MEMORY;
    p.ranges = (float *)(p.bytes + g->rows * p.stride);
    if (g->input == KILN_QUANTIZE_DYNAMICALLY) {
        kiln_parallel_for(context, find_range, &p, spans);
        choose_scale(&p, spans);
    } else {
        p.zero_point = (g->a_zero_point ? *(const uint8_t *)g->a_zero_point : 0) ^ sign_flip(g);
    }
    kiln_parallel_for(context, prepare_span, &p, spans);

    p.height = even_part(g->rows, MOST_ROWS, HEIGHT);
    p.width = kiln_divide_up(ITEM_PRODUCTS, p.height * kiln_max(g->depth, 8) * PANEL) * PANEL;
    p.across = kiln_divide_up(g->columns, p.width);
    kiln_parallel_for(context, run_block, &p, kiln_divide_up(g->rows, p.height) * p.across);
    return KILN_OK;
}
