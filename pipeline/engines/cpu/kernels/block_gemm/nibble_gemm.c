#include "nibble_gemm.h"
#include "integers.h"
#include "tile.h"

enum {
    RUN = 32,               /* Half of so many products of a nibble and a byte fit 16 bits. */
    WORDS = RUN / 8,        /* Of a column's codes in a run. */
    HEIGHT = TILE_ROWS - 2, /* The products need registers of their own. */
    MOST_ROWS = 16 * HEIGHT /* Of an item, so that they stay in the second-level cache. */
};

typedef float run_floats __attribute__((ext_vector_type(RUN), aligned(4)));
typedef int32_t run_ints __attribute__((ext_vector_type(RUN)));
typedef int8_t run_bytes __attribute__((ext_vector_type(RUN), aligned(4)));

/* A run of a row of A. Each eight elements lie as a word's nibbles come: even, and then odd. */
typedef struct {
    int32_t quartets[WORDS][2];
    float scale, sum;
} rounded_run;

typedef struct {
    const kiln_nibble_gemm_arguments *gemm;
    rounded_run *a;
    int64_t runs, panels;
} plan;

/* A block that is not finite gets the scale NaN. */
static float block_scale(const float *x, int64_t count) {
    vector largest = 0, poison = 0;
    for (int64_t k = 0; k < count; k += LANES) {
        largest = vector_max(vector_abs(vector_load(x + k)), largest);
        poison += vector_load(x + k) * 0;
    }
    return vector_largest(largest) / 127 + vector_sum(poison);
}

static void round_row(const void *arguments, int64_t row, int32_t thread) {
    const plan *p = arguments;
    const kiln_nibble_gemm_arguments *g = p->gemm;
    const float *x = g->a + row * g->a_stride;
    rounded_run *run = p->a + row * p->runs;
    float scale = 0;
    for (int64_t k = 0; k < g->depth; k += RUN, run++) {
        if ((k & (g->block - 1)) == 0) scale = block_scale(x + k, kiln_min(g->block, g->depth - k));
        float inverse = scale >= __FLT_MIN__ ? 1 / scale : 0;
        run_ints shifted = (run_ints)(*(const run_floats *)(x + k) * inverse + ROUNDING_SHIFT);
        run_ints codes = shifted - __builtin_bit_cast(int32_t, ROUNDING_SHIFT);
        run_bytes bytes = __builtin_convertvector(codes, run_bytes);
#define DEALT(n) n, n + 2, n + 4, n + 6, n + 1, n + 3, n + 5, n + 7
        *(run_bytes *)run->quartets =
            __builtin_shufflevector(bytes, bytes, DEALT(0), DEALT(8), DEALT(16), DEALT(24));
        run->scale = scale, run->sum = scale * __builtin_reduce_add(codes);
    }
}

/* `zero_points` and `scales` are those of the run's block. */
KILN_INLINE void add_run(tile *t, int rows, const rounded_run *a, int64_t stride,
                         const unaligned_ints *codes, const float *zero_points,
                         const float *scales) {
    word_vector sums[TILE_ROWS][TILE_VECTORS];
    TILE_EACH(rows, r, v) sums[r][v] = 0;
    KILN_UNROLL for (int quartet = 0; quartet < 2 * WORDS; quartet++) {
        const int word = quartet / 2, odd = quartet % 2;
        TILE_EACH(rows, r, v) {
            int_vector nibbles = codes[word * TILE_VECTORS + v] >> 4 * odd & 0x0f0f0f0f;
            sums[r][v] += multiply_bytes(nibbles, a[r * stride].quartets[word][odd]);
            PIN(sums[r][v]);
        }
    }
    TILE_EACH(rows, r, v) {
        vector product = __builtin_convertvector(multiply_words(sums[r][v], 1), vector);
        product *= a[r * stride].scale;
        product -= vector_load(zero_points + v * LANES) * a[r * stride].sum;
        t->sums[r][v] += product * vector_load(scales + v * LANES);
    }
}

KILN_INLINE void run_tile(int rows, const plan *p, int64_t row, int64_t panel) {
    const kiln_nibble_gemm_arguments *g = p->gemm;
    const int shift = __builtin_ctzll(g->block / RUN);
    const int64_t blocks = kiln_divide_up(g->depth, g->block), column = panel * PANEL;
    const uint32_t *codes = g->codes + (panel * blocks << shift) * WORDS * PANEL;
    float middles[PANEL];
    for (int n = 0; n < PANEL; n++) middles[n] = 8;
    tile t;
    tile_begin(&t, rows, &g->epilogue, column, g->columns - column);
    for (int64_t run = 0; run < p->runs; run++, codes += WORDS * PANEL) {
        const int64_t block = (panel * blocks + (run >> shift)) * PANEL;
        if (rows < HEIGHT) /* So few rows wait for memory. */
            KILN_UNROLL for (int n = 0; n < WORDS * PANEL; n += LINE_FLOATS)
                __builtin_prefetch(codes + 512 + n);
        add_run(&t, rows, p->a + row * p->runs + run, p->runs, (const unaligned_ints *)codes,
                g->zero_points ? g->zero_points + block : middles, g->scales + block);
    }
    float *c = g->c + row * g->c_stride + column;
    tile_finish(&t, rows, &g->epilogue, c, g->c_stride, row, column, g->columns - column);
}

static void run_item(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const int64_t panel = item % p->panels;
    int64_t row = item / p->panels * MOST_ROWS, end = kiln_min(p->gemm->rows, row + MOST_ROWS);
    for (; row + HEIGHT <= end; row += HEIGHT) run_tile(HEIGHT, p, row, panel);
    for (; row < end; row++) run_tile(1, p, row, panel);
}

kiln_status kiln_nibble_gemm(const kiln_context *context, const kiln_nibble_gemm_arguments *g) {
    if (g->rows == 0) return KILN_OK;
    plan p = {g, .runs = g->depth / RUN, .panels = kiln_divide_up(g->columns, PANEL)};
    p.a = kiln_scratch(context, g->rows * p.runs * sizeof *p.a);
    if (!p.a) return KILN_OUT_OF_MEMORY;
    kiln_parallel_for(context, round_row, &p, g->rows);
    kiln_parallel_for(context, run_item, &p, kiln_divide_up(g->rows, MOST_ROWS) * p.panels);
    return KILN_OK;
}
