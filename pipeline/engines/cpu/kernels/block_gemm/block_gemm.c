#include "block_gemm.h"

#include "integers.h"
#include "tile.h"

#define RUN 16    /* Steps that surely share a scale. */
#define CHUNK 256 /* Steps that are widened at once: few enough for the first-level cache. */

/* One panel's weights, from some step on. */
typedef struct {
    const uint32_t *codes;
    vector scale[TILE_VECTORS], zero[TILE_VECTORS];
} run;

KILN_INLINE run find_run(int bits, const kiln_block_gemm_arguments *a, int64_t panel,
                         int64_t step) {
    int shift = __builtin_ctzll(a->block);
    int64_t blocks = (a->depth + a->block - 1) >> shift;
    int64_t at = (panel * blocks + (step >> shift)) * PANEL;
    run r = {a->codes + ((panel * blocks << shift) + step) / (32 / bits) * PANEL};
    EACH_VECTOR(v) {
        r.scale[v] = vector_load(a->scales + at + v * LANES);
        r.zero[v] = a->zero_points ? vector_load(a->zero_points + at + v * LANES)
                                   : vector_splat(1 << (bits - 1));
    }
    return r;
}

KILN_INLINE vector centred(int bits, const run *r, int step, int v) {
    const uint32_t *words = r->codes + step * bits / 32 * PANEL + v * LANES;
    int_vector codes = *(const unaligned_ints *)words >> step * bits % 32;
    return __builtin_convertvector(codes & ((1 << bits) - 1), vector) - r->zero[v];
}

/* A single row uses each weight once, so none is stored, and the scales apply to partial sums. */
KILN_INLINE void multiply_row(int bits, const kiln_block_gemm_arguments *a, int64_t panel) {
    tile t;
    tile_begin(&t, 1, &a->epilogue, panel * PANEL, a->columns - panel * PANEL);
    for (int64_t step = 0; step < a->depth; step += RUN) {
        run r = find_run(bits, a, panel, step);
        __builtin_prefetch(r.codes + 512);
        __builtin_prefetch(r.codes + 512 + LINE_FLOATS);
        vector sums[TILE_VECTORS] = {0};
        KILN_UNROLL for (int k = 0; k < RUN; k++)
            EACH_VECTOR(v) sums[v] += a->a[step + k] * centred(bits, &r, k, v);
        EACH_VECTOR(v) t.sums[0][v] += sums[v] * r.scale[v];
    }
    tile_finish(&t, 1, &a->epilogue, a->c + panel * PANEL, 0, 0, panel * PANEL,
                a->columns - panel * PANEL);
}

KILN_INLINE void widen(int bits, const kiln_block_gemm_arguments *a, int64_t panel, int64_t first,
                       int64_t steps, float *to) {
    for (int64_t step = first; step < first + steps; step += RUN, to += RUN * PANEL) {
        run r = find_run(bits, a, panel, step);
        TILE_EACH(RUN, k, v)
        vector_store(to + k * PANEL + v * LANES, centred(bits, &r, k, v) * r.scale[v]);
    }
}

KILN_INLINE void multiply_tile(int rows, const kiln_block_gemm_arguments *a, int64_t row,
                               int64_t column, int64_t first, int64_t steps, const float *weights) {
    float *c = a->c + row * a->c_stride + column;
    int64_t columns = a->columns - column;
    tile t;
    tile_clear(&t, rows);
    if (first == 0) tile_begin(&t, rows, &a->epilogue, column, columns);
    else tile_add(&t, rows, c, a->c_stride, columns);
    const float *left = a->a + row * a->a_stride + first;
    tile_multiply(&t, rows, TILE_VECTORS, left, a->a_stride, weights, steps, 0);
    if (first + steps < a->depth) tile_store(&t, rows, c, a->c_stride, columns);
    else tile_finish(&t, rows, &a->epilogue, c, a->c_stride, row, column, columns);
}

#define FOR_BITS(a, function, ...)                      \
    ((a)->bits == 4   ? function(4, a, __VA_ARGS__)     \
     : (a)->bits == 8 ? function(8, a, __VA_ARGS__)     \
                      : function(2, a, __VA_ARGS__))

static void multiply_panel(const void *arguments, int64_t panel, int32_t thread) {
    const kiln_block_gemm_arguments *a = arguments;
    if (a->rows == 1 && a->depth % RUN == 0) return FOR_BITS(a, multiply_row, panel);
    _Alignas(KILN_ALIGNMENT) float weights[CHUNK * PANEL];
    for (int64_t first = 0; first < a->depth; first += CHUNK) {
        int64_t steps = kiln_min(CHUNK, a->depth - first);
        FOR_BITS(a, widen, panel, first, steps, weights);
        for (int64_t row = 0, rows; row < a->rows; row += rows) {
            rows = tile_height(a->rows - row);
            TILE_FOR_ROWS(rows, multiply_tile, a, row, panel * PANEL, first, steps, weights)
        }
    }
}

kiln_status kiln_block_gemm(const kiln_context *context, const kiln_block_gemm_arguments *a) {
    if (a->rows) kiln_parallel_for(context, multiply_panel, a, kiln_divide_up(a->columns, PANEL));
    return KILN_OK;
}
