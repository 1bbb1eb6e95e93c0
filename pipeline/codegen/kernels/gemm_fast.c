/* Two ways to save multiplications, used alone or together, on the ordinary weight layout.
 *
 * Strassen's method, in Winograd's form, makes a 2 x 2 block product from seven products. The
 * blocks are neighbouring rows, neighbouring panels and the halves of a chunk of the depth.
 *
 * Pairing is Winograd's inner product, a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1, whose
 * last two terms belong to a whole row and a whole column. It trades one multiplication for two
 * additions. Applied to half of the columns, it keeps both kinds of pipe busy on a CPU that has
 * separate adders.
 *
 * The error of both is bounded by the norms of the row and the column, not by the terms of each
 * sum. So the packer scales each column to a norm near 1, and gives `depth_energies` only to
 * dense matrices; each row is scaled likewise here. A row that is not finite, or whose norm comes
 * from entries that meet small weights, takes no part and is computed in plain arithmetic.
 */
#include "gemm_fast.h"
#include "bands.h"

#define MOST_LINES 160         /* In a band. */
#define LEAST_LINES 72         /* In a band, if it is cut only to give each thread one. */
#define WIDTH (2 * PANEL)

static int may_pair(const kiln_context *context) {
    return LANES == 8 && context->services->cpu_traits & KILN_SEPARATE_ADDERS;
}

/* Below these sizes the extra passes over A, B and C cost more than the eighth that is saved. */
static int strassen_pays(const kiln_gemm_arguments *g) {
    return g->item_rows >= 16 && g->rows >= 96 && g->depth >= 256 && g->columns >= 256;
}

int kiln_gemm_fast_pays(const kiln_context *context, const kiln_gemm_arguments *g) {
    if (!g->depth_energies || g->depth_energies[0] < 0) return 0;
    /* On Zen 3 pairing ties with plain tiles at 32 x 768 x 768, and at 960 x 192 x 192. */
    int pairing_pays = g->rows >= 40 && g->depth * g->columns > 192 * 192;
    return strassen_pays(g) || (may_pair(context) && pairing_pays);
}

/* ---- Products ---- */

/* sum + x y. The paired tile fills every register, and left to itself the compiler spills some. */
KILN_INLINE vector accumulate(vector sum, vector x, vector y) {
#if defined(__FMA__) && defined(__AVX2__) && LANES == 8
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(x), "x"(y));
    return sum;
#else
    return sum + x * y;
#endif
}

/* A block of weights, or the difference of two. A band's first tile works that out as it goes,
 * and leaves it in `difference` for the others. */
typedef struct {
    const float *block, *subtrahend;
    float *difference;
} operand;

KILN_INLINE vector load_operand(int subtracts, operand b, int64_t at) {
    if (!subtracts) return vector_load(b.block + at);
    vector x = vector_load(b.block + at) - vector_load(b.subtrahend + at);
    vector_store(b.difference + at, x);
    return x;
}

KILN_INLINE void two_steps(int paired, int subtracts, tile *t, const float *a, operand b,
                           int64_t at) {
    vector b0[TILE_VECTORS], b1[TILE_VECTORS];
    KILN_UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        b0[v] = load_operand(subtracts, b, at + v * LANES);
        b1[v] = load_operand(subtracts, b, at + PANEL + v * LANES);
    }
    const int split = paired ? TILE_VECTORS / 2 : 0;
    KILN_UNROLL for (int r = 0; r < HEIGHT; r++) {
        vector a0 = a[r * STEP], a1 = a[r * STEP + 1];
        KILN_UNROLL for (int v = split; v < TILE_VECTORS; v++)
            t->sums[r][v] = accumulate(t->sums[r][v], a0, b0[v]);
        KILN_UNROLL for (int v = split; v < TILE_VECTORS; v++)
            t->sums[r][v] = accumulate(t->sums[r][v], a1, b1[v]);
        KILN_UNROLL for (int v = 0; v < split; v++)
            t->sums[r][v] = accumulate(t->sums[r][v], a0 + b1[v], a1 + b0[v]);
    }
}

typedef struct {
    int64_t tiles, depth;
    int continues;
    const char *ahead; /* Advances by `pace` bytes in each round of the tile's loop. */
    int64_t pace;
    const kiln_gemm_arguments *gemm;
    int64_t row, end, column; /* What is still to be prefetched of the result and the residual. */
} product_state;

/* A few rows for each tile, so that `store_band` does not wait for memory. */
KILN_INLINE void prefetch_results(product_state *s) {
    const kiln_gemm_arguments *g = s->gemm;
    const kiln_epilogue *e = &g->epilogue;
    for (int64_t end = kiln_min(s->end, s->row + 3); s->row < end; s->row++) {
        KILN_UNROLL for (int line = 0; line < WIDTH; line += LINE_FLOATS) {
            int64_t at = s->column + line;
            __builtin_prefetch(g->c + s->row * g->c_stride + at, 0, 2);
            if (e->residual) __builtin_prefetch(e->residual + s->row * e->residual_stride + at, 0, 2);
        }
    }
}

KILN_INLINE void multiply_tile(int paired, int subtracts, product_state *s, const float *a,
                               operand b, float *sums) {
    prefetch_results(s);
    const char *ahead = s->ahead;
    const int64_t pace = s->pace;
    const float *end = b.block + s->depth * PANEL;
    tile t;
    TILE_EACH(HEIGHT, r, v) t.sums[r][v] = paired && v < TILE_VECTORS / 2 ? a[r] : 0;
    a += HEADER;
    _Pragma("nounroll") do {
        __builtin_prefetch(ahead, 0, 2);
        KILN_UNROLL for (int k = 0; k < STEP; k += 2)
            two_steps(paired, subtracts, &t, a + k, b, k * PANEL);
        a += HEIGHT * STEP, b.block += STEP * PANEL, ahead += pace;
        if (subtracts) b.subtrahend += STEP * PANEL, b.difference += STEP * PANEL;
    } while (b.block != end);
    if (s->continues) tile_add(&t, HEIGHT, sums, PANEL, PANEL);
    tile_store(&t, HEIGHT, sums, PANEL, PANEL);
    s->ahead = ahead;
}

KILN_INLINE void multiply_band(int paired, product_state *s, const float *a, operand b,
                               float *sums) {
    int64_t number = 0, floats = HEADER + s->depth * HEIGHT;
    if (b.subtrahend) {
        multiply_tile(paired, 1, s, a, b, sums);
        b.block = b.difference, number = 1;
    }
    for (; number < s->tiles; number++)
        multiply_tile(paired, 0, s, a + number * floats, b, sums + number * HEIGHT * PANEL);
}

static void multiply(int paired, product_state *s, const float *a, operand b, float *sums) {
    if (LANES == 8 && paired)
        multiply_band(1, s, a, b, sums);
    else
        multiply_band(0, s, a, b, sums);
}

/* Points the prefetching at the weights from row `start` on, to be fetched by so many products. */
static void look_ahead(const plan *p, product_state *s, int64_t start, int products) {
    int64_t step_bytes = PANEL * storage_bytes(p->gemm->storage);
    int64_t bytes = (p->block_depth << p->strassen) * step_bytes;
    s->ahead = (const char *)p->gemm->weights + start * step_bytes;
    s->pace = kiln_divide_up(bytes, products * s->tiles * (s->depth / STEP));
}

/* Adds the chunk that starts at depth `k` of two panels to each product's sums. */
static void multiply_chunk(const plan *p, product_state *s, const float *a, int64_t panel,
                           int64_t k, float *sums, float *buffers) {
    const kiln_gemm_arguments *g = p->gemm;
    int64_t depth = s->depth, steps = depth << p->strassen, start = panel * g->depth + k;
    int64_t next = start + steps + (k + steps == g->depth ? g->depth : 0);
    int64_t a_step = p->tiles * (HEADER + depth * HEIGHT), step = p->tiles * HEIGHT * PANEL;
    if (!p->strassen) {
        for (int i = 0; i < 2; i++) {
            const float *b = kiln_gemm_weights(g, start + i * g->depth, steps, buffers);
            look_ahead(p, s, next + i * g->depth, 1);
            multiply(p->paired, s, a, (operand){b}, sums + i * step);
        }
        return;
    }
    float *t = buffers, *widened = buffers + depth * PANEL;
    const float *b11 = kiln_gemm_weights(g, start, steps, widened), *b21 = b11 + depth * PANEL;
    const float *b12 = kiln_gemm_weights(g, start + g->depth, steps, widened + steps * PANEL);
    const float *b22 = b12 + depth * PANEL;
    /* In this order nearly every difference finds one operand in the first-level cache. */
    const float *operands[7][2] = {{b11}, {b12, b11}, {b22, t}, {t, b21}, {b21}, {b22, b12}, {b22}};
    for (int i = 0; i < 7; i++) {
        operand b = {operands[i][0], operands[i][1], t};
        if (i == 0) look_ahead(p, s, next, 3);
        if (i == 3) look_ahead(p, s, next + g->depth, 4);
        multiply(p->paired, s, a + i * a_step, b, sums + i * step);
    }
}

/* ---- Results ---- */

/* Gives one line's results as [half][WIDTH / LANES] from the products' sums, `step` apart. */
KILN_INLINE void combine(int strassen, const float *sums, int64_t step,
                         vector results[2][2 * TILE_VECTORS]) {
    KILN_UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
#define PRODUCT(i) vector_load(sums + i * step + v * LANES)
        if (strassen) {
            vector shared = PRODUCT(0) + PRODUCT(2), lower = shared + PRODUCT(5);
            results[0][v] = PRODUCT(0) + PRODUCT(4);
            results[0][TILE_VECTORS + v] = shared + PRODUCT(1) + PRODUCT(6);
            results[1][v] = lower - PRODUCT(3);
            results[1][TILE_VECTORS + v] = lower + PRODUCT(1);
        } else {
            results[0][v] = PRODUCT(0);
            results[0][TILE_VECTORS + v] = PRODUCT(1);
        }
#undef PRODUCT
    }
}

/* Stores a band's results with their bias and early residual. */
KILN_INLINE void store_band(int strassen, const plan *p, const line *lines, const float *sums,
                            int64_t column, int64_t columns) {
    const kiln_gemm_arguments *g = p->gemm;
    const kiln_epilogue e = g->epilogue;
    const int64_t count = p->tiles * HEIGHT, c_stride = g->c_stride;
    float *c = g->c + column;
    vector column_terms[2][2 * TILE_VECTORS], scales[2 * TILE_VECTORS], bias[2 * TILE_VECTORS];
    combine(strassen, sums, count * PANEL, column_terms);
    KILN_UNROLL for (int v = 0; v < 2 * TILE_VECTORS; v++) {
        scales[v] = vector_load(g->column_scales + column + v * LANES);
        bias[v] = e.bias ? vector_load_first(e.bias + column + v * LANES, columns - v * LANES) : 0;
    }
    for (int64_t i = 1; i < count; i++) {
        vector results[2][2 * TILE_VECTORS];
        combine(strassen, sums + i * PANEL, count * PANEL, results);
        KILN_UNROLL for (int half = 0; half <= strassen; half++) {
            int64_t row = lines[i].rows[half];
            float scale = lines[i].scales[half];
            if (row < 0) break;
            KILN_UNROLL for (int v = 0; v < 2 * TILE_VECTORS; v++) {
                int64_t at = v * LANES;
                vector x = (results[half][v] - column_terms[half][v]) * scale * scales[v] + bias[v];
                if (e.residual && !e.residual_is_late)
                    x += vector_load_first(e.residual + row * e.residual_stride + column + at,
                                           columns - at);
                vector_store_first(c + row * c_stride + at, x, columns - at);
            }
        }
    }
}

static void finish_band(const plan *p, const line *lines, const float *sums, int64_t end,
                        int64_t column) {
    const kiln_gemm_arguments *g = p->gemm;
    int64_t columns = kiln_min(WIDTH, g->columns - column);
    if (columns < WIDTH)
        p->strassen ? store_band(1, p, lines, sums, column, columns)
                    : store_band(0, p, lines, sums, column, columns);
    else
        p->strassen ? store_band(1, p, lines, sums, column, WIDTH)
                    : store_band(0, p, lines, sums, column, WIDTH);

    int64_t first = lines[1].rows[0], run = 0; /* `run` rows took no part. */
    kiln_epilogue_finish(&g->epilogue, g->c + first * g->c_stride + column, g->c_stride, first,
                         column, end - first, columns);
    for (int64_t i = 1; i < p->tiles * HEIGHT; i++) {
        for (int half = 0; half < 2 && lines[i].rows[half] >= 0; half++) {
            if (lines[i].scales[half] < 0) {
                run++;
            } else if (run) {
                kiln_gemm_block(g, lines[i].rows[half] - run, run, column, columns);
                run = 0;
            }
        }
    }
    if (run) kiln_gemm_block(g, end - run, run, column, columns);
}

static void run_band(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const kiln_gemm_arguments *g = p->gemm;
    int64_t across = kiln_divide_up(g->columns, WIDTH), band = item / across;
    int64_t panel = item % across * 2;
    float *sums = p->workspaces + thread * p->thread_floats;
    float *buffers = sums + 7 * p->tiles * HEIGHT * PANEL;
    const float *a = p->packed + band * p->band_floats;
    const line *lines = p->line_table + band * p->tiles * HEIGHT;
    const line *last = lines + p->tiles * HEIGHT - 1;
    while (last->rows[0] < 0) last--;
    product_state s = {.tiles = p->tiles, .gemm = g, .column = panel * PANEL};
    s.end = kiln_max(last->rows[0], last->rows[1]) + 1;
    for (int64_t k = 0; k < g->depth; k += s.depth << p->strassen) {
        s.depth = kiln_min(p->block_depth, (g->depth - k) >> p->strassen);
        s.continues = k > 0;
        s.row = k + (s.depth << p->strassen) == g->depth ? lines[1].rows[0] : s.end;
        multiply_chunk(p, &s, a, panel, k, sums, buffers);
        a += (p->strassen ? 7 : 1) * p->tiles * (HEADER + s.depth * HEIGHT);
    }
    finish_band(p, lines, sums, s.end, s.column);
}

kiln_status kiln_gemm_fast(const kiln_context *context, const kiln_gemm_arguments *g) {
    plan p = {g, .paired = may_pair(context), .strassen = strassen_pays(g)};
    p.item_rows = p.strassen ? g->item_rows : g->rows;
    p.item_lines = (p.item_rows + p.strassen) >> p.strassen;
    p.lines = g->rows / p.item_rows * p.item_lines;
    /* With lines enough, each thread has bands of its own, which then stay in its cache. */
    int64_t together = kiln_max(1, kiln_min(context->threads, p.lines / LEAST_LINES));
    p.rounds = kiln_divide_up(p.lines, (MOST_LINES - 1) * together);
    p.tiles = kiln_divide_up(kiln_divide_up(p.lines, p.rounds * together) + 1, HEIGHT);
    int64_t depth = g->depth >> p.strassen;
    p.block_depth = even_part(depth, BLOCK_DEPTH, STEP);
    int64_t tile_floats = kiln_divide_up(depth, p.block_depth) * HEADER + depth * HEIGHT;
    p.band_floats = kiln_round_up((p.strassen ? 7 : 1) * p.tiles * tile_floats, LINE_FLOATS);
    p.thread_floats = (7 * p.tiles * HEIGHT + 5 * p.block_depth) * PANEL;

    int64_t bands = kiln_divide_up(p.lines, p.tiles * HEIGHT - 1);
    int64_t across = kiln_divide_up(g->columns, WIDTH);
    int64_t floats = together * p.band_floats + context->threads * p.thread_floats;
    int64_t table_bytes = together * p.tiles * HEIGHT * (int64_t)sizeof(line);
    p.packed = kiln_scratch(context, floats * 4 + table_bytes);
    if (!p.packed) return KILN_OUT_OF_MEMORY;
    p.workspaces = p.packed + together * p.band_floats;
    p.line_table = (line *)(p.packed + floats);
    for (; p.round < p.rounds; p.round++) {
        int64_t count = kiln_divide_up(bands - p.round, p.rounds);
        kiln_parallel_for(context, kiln_pack_band_tile, &p, count * p.tiles);
        kiln_parallel_for(context, run_band, &p, count * across);
    }
    return KILN_OK;
}
