/* Quantizes A as a whole or row by row, or only copies its codes. */
#include "integer_input.h"
#include "tile.h"
#include "wide.h"

#define SPAN 16384    /* Elements of A that one item prepares. */
#define SHORT_ROW 512 /* Up to this depth, rows of codes are prepared as one run. */

typedef uint8_t narrow_vector __attribute__((ext_vector_type(LANES), aligned(1)));

typedef struct {
    const kiln_integer_gemm_arguments *gemm;
    int64_t steps, stride, span_rows;
    step *codes;
    float scale, zero_point;
    float *span_ranges; /* The least and the greatest element of each span. */
    row_range *row_ranges;
} plan;

/* Stores the low byte of each lane as the codes from `at` on. */
KILN_INLINE void store_codes(step *row, int64_t at, vector x) {
    *(narrow_vector *)((uint8_t *)row + at) = __builtin_convertvector((int_vector)x, narrow_vector);
}

/* ---- One scale for all of A ---- */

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
    p->span_ranges[2 * item] = -vector_largest(-vector_min(least[0], least[1]));
    p->span_ranges[2 * item + 1] = vector_largest(vector_max(greatest[0], greatest[1]));
}

static void choose_scale(plan *p, int64_t spans) {
    float least = 0, greatest = 0;
    for (int64_t span = 0; span < spans; span++) {
        least = __builtin_fminf(least, p->span_ranges[2 * span]);
        greatest = __builtin_fmaxf(greatest, p->span_ranges[2 * span + 1]);
    }
    p->scale = greatest == least ? 1.0f : (greatest - least) / 255;
    p->zero_point = (__builtin_fminf(-least / p->scale, 255) + ROUNDING_SHIFT) - ROUNDING_SHIFT;
}

KILN_INLINE vector quantize(vector x, float scale, float zero_point) {
    x = vector_min(vector_max(x / scale, -zero_point), 255 - zero_point);
    return (x + ROUNDING_SHIFT) + zero_point; /* Rounding comes first, for the sake of ties. */
}

KILN_INLINE void prepare_run(const plan *p, int64_t first, int64_t count, step *to) {
    if (p->gemm->input == KILN_QUANTIZE_DYNAMICALLY) {
        const float *a = (const float *)p->gemm->a + first, scale = p->scale, zero = p->zero_point;
        for (int64_t k = 0; k < count; k += LANES) {
            const vector x = vector_load_first(a + k, count - k);
            store_codes(to, k, quantize(x, scale, zero));
        }
        return;
    }
    uint8_t *restrict bytes = (uint8_t *)to;
    const uint8_t *a = (const uint8_t *)p->gemm->a + first, flip = sign_flip(p->gemm);
    for (int64_t k = 0; k < count; k++) bytes[k] = a[k] ^ flip;
}

static void prepare_span(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const int64_t depth = p->gemm->depth, first = item * p->span_rows;
    const int64_t end = kiln_min(p->gemm->rows, first + p->span_rows);
    const int64_t together = p->stride == p->steps && depth % 4 == 0 ? end - first : 1;
    for (int64_t row = first; row < end; row += together)
        prepare_run(p, row * depth, together * depth, p->codes + row * p->stride);
}

/* ---- A scale for each row ---- */

typedef struct {
    const float *a, *factors, *shifts;
} smoothing;

KILN_INLINE vector smoothed(smoothing s, int64_t at, int64_t count) {
    return vector_load_first(s.a + at, count) * vector_load_first(s.factors + at, count) +
           vector_load_first(s.shifts + at, count);
}

/* The range always includes 0. Its scale is NaN if the row holds NaN or infinity. */
KILN_INLINE row_range find_row_range(smoothing s, int64_t depth) {
    vector least[2] = {0, 0}, greatest[2] = {0, 0}, zeros[2] = {0, 0};
    int64_t at = 0;
#define TAKE(u, x) \
    least[u] = vector_min(least[u], x), greatest[u] = vector_max(greatest[u], x), zeros[u] += 0 * x
    for (; at + 2 * LANES <= depth; at += 2 * LANES) {
        KILN_UNROLL for (int u = 0; u < 2; u++) {
            const vector x = smoothed(s, at + u * LANES, LANES);
            TAKE(u, x);
        }
    }
    _Pragma("nounroll") for (; at < depth; at += LANES) {
        const vector x = smoothed(s, at, depth - at);
        TAKE(0, x);
    }
#undef TAKE
    const float low = -vector_largest(-vector_min(least[0], least[1]));
    const float high = vector_largest(vector_max(greatest[0], greatest[1]));
    return (row_range){(high - low) / 255 + vector_sum(zeros[0] + zeros[1]), low};
}

KILN_INLINE void quantize_row(smoothing s, int64_t depth, row_range range, step *to) {
    const float levels = 1 / __builtin_fmaxf(range.scale, __FLT_MIN__);
    for (int64_t at = 0; at < depth; at += LANES) {
        const vector x = at + LANES <= depth ? smoothed(s, at, LANES) : smoothed(s, at, depth - at);
        store_codes(to, at, (x - range.low) * levels + ROUNDING_SHIFT);
    }
}

static void quantize_rows(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const kiln_integer_gemm_arguments *g = p->gemm;
    const int64_t end = kiln_min(g->rows, (item + 1) * p->span_rows);
    for (int64_t row = item * p->span_rows; row < end; row++) {
        const smoothing s = {(const float *)g->a + row * g->depth, g->a_factors, g->a_shifts};
        const row_range range = p->row_ranges[row] = find_row_range(s, g->depth);
        quantize_row(s, g->depth, range, p->codes + row * p->stride);
    }
}

kiln_status kiln_prepare_integer_input(const kiln_context *context,
                                       const kiln_integer_gemm_arguments *g, int64_t spare_bytes,
                                       integer_input *input) {
    const int floats = g->input == KILN_QUANTIZE_DYNAMICALLY || g->input == KILN_QUANTIZE_ROWS;
    const int64_t steps = kiln_divide_up(g->depth, 4);
    plan p = {g, steps, .stride = steps, .codes = (step *)g->a};
    p.scale = g->a_scale ? *g->a_scale : 1;
    p.zero_point = (g->a_zero_point ? *(const uint8_t *)g->a_zero_point : 0) ^ sign_flip(g);
    const int copies = g->input != KILN_UNSIGNED_BYTES || g->depth != 4 * steps;
    if (floats || (copies && g->depth > SHORT_ROW)) p.stride = odd_lines(steps);
    const int64_t row_bytes = copies ? p.stride * sizeof(step) + sizeof(row_range) : 0;
    char *spare = kiln_scratch(context, spare_bytes + g->rows * row_bytes);
    if (!spare) return KILN_OUT_OF_MEMORY;
    if (copies) {
        p.span_rows = kiln_divide_up(SPAN, kiln_max(g->depth, 1));
        const int64_t spans = kiln_divide_up(g->rows, p.span_rows);
        p.codes = (step *)(spare + spare_bytes);
        void *ranges = p.codes + g->rows * p.stride;
        if (g->input == KILN_QUANTIZE_ROWS) p.row_ranges = ranges;
        if (g->input == KILN_QUANTIZE_DYNAMICALLY) {
            p.span_ranges = ranges;
            kiln_parallel_for(context, find_range, &p, spans);
            choose_scale(&p, spans);
        }
        kiln_parallel_for(context, p.row_ranges ? quantize_rows : prepare_span, &p, spans);
    }
    *input = (integer_input){p.codes, p.stride, p.scale, p.zero_point, p.row_ranges, spare};
    return KILN_OK;
}
