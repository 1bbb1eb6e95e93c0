/* Quantizes A as a whole or row by row, or only copies its codes. */
#include "integer_input.h"
#include "rounded_rows.h"
#include "tile.h"

#define SPAN 8192     /* Elements of A that one item prepares. */
#define SHORT_ROW 512 /* Up to this depth, rows of codes are prepared as one run. */

typedef uint8_t narrow_vector __attribute__((ext_vector_type(LANES), aligned(1)));

typedef struct {
    const kiln_integer_gemm_arguments *gemm;
    int64_t steps, stride, span_rows;
    step *codes;
    float scale, zero_point;
    float *span_ranges; /* The least and the greatest element of each span. */
    float *row_scales;
    float *mixed_rows; /* One for each thread. */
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

static void quantize_rows(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const kiln_integer_gemm_arguments *g = p->gemm;
    const int64_t end = kiln_min(g->rows, (item + 1) * p->span_rows);
    for (int64_t row = item * p->span_rows; row < end; row++)
        p->row_scales[row] = kiln_round_row(
            (const float *)g->a + row * g->depth, g->a_factors, g->a_shifts, g->depth,
            p->mixed_rows + thread * odd_lines(g->depth), (uint8_t *)(p->codes + row * p->stride));
}

/* `room` has two floats for each row, to hold what is known of the rows or of the spans. */
static void fill_codes(const kiln_context *context, plan *p, float *room) {
    const kiln_integer_gemm_arguments *g = p->gemm;
    p->span_rows = kiln_divide_up(SPAN, kiln_max(g->depth, 1));
    const int64_t spans = kiln_divide_up(g->rows, p->span_rows);
    if (g->input == KILN_QUANTIZE_ROWS) {
        p->row_scales = room, p->zero_point = ROW_ZERO_POINT;
        kiln_parallel_for(context, quantize_rows, p, spans);
        return;
    }
    if (g->input == KILN_QUANTIZE_DYNAMICALLY) {
        p->span_ranges = room;
        kiln_parallel_for(context, find_range, p, spans);
        choose_scale(p, spans);
    }
    kiln_parallel_for(context, prepare_span, p, spans);
}

kiln_status kiln_prepare_integer_input(const kiln_context *context,
                                       const kiln_integer_gemm_arguments *g, int64_t spare_bytes,
                                       integer_input *input) {
    const int by_rows = g->input == KILN_QUANTIZE_ROWS;
    const int floats = by_rows || g->input == KILN_QUANTIZE_DYNAMICALLY;
    const int64_t steps = kiln_divide_up(g->depth, 4);
    plan p = {g, steps, .stride = steps, .codes = (step *)g->a};
    p.scale = g->a_scale ? *g->a_scale : 1;
    p.zero_point = (g->a_zero_point ? *(const uint8_t *)g->a_zero_point : 0) ^ sign_flip(g);
    const int copies = g->input != KILN_UNSIGNED_BYTES || g->depth != 4 * steps;
    if (floats || (copies && g->depth > SHORT_ROW)) p.stride = odd_lines(steps);
    const int64_t mixed_floats = by_rows ? context->threads * odd_lines(g->depth) : 0;
    const int64_t own_bytes = (mixed_floats + (copies ? g->rows * (p.stride + 2) : 0)) * 4;
    char *spare = kiln_scratch(context, spare_bytes + own_bytes);
    if (!spare) return KILN_OUT_OF_MEMORY;
    if (copies) {
        p.mixed_rows = (float *)(spare + spare_bytes);
        p.codes = (step *)(p.mixed_rows + mixed_floats);
        fill_codes(context, &p, (float *)(p.codes + g->rows * p.stride));
    }
    *input = (integer_input){p.codes, p.stride, p.scale, p.zero_point, p.row_scales, spare};
    return KILN_OK;
}
