/* GEMM in plain arithmetic, and the choice between that and strassen.c. */
#include "gemm.h"
#include "lifting.h"
#include "split_gemm.h"
#include "strassen.h"
#include "strip.h"

#define FEW_ROWS 2 /* So few rows are bound by memory, and stream the weights. */
/* One Zen 3 core reads 13 GB/s from one stream and 19 from four; prefetching by hand slows both. */
#define STREAMS 4
_Static_assert(STREAMS <= TILE_ROWS, "Each stream sums in one row of a tile");
#define STREAM_PRODUCTS 262144 /* In an item, so that its streams are long. */
/* The most terms that are summed in one run. With 256, Piper's speech strayed over 2e-4 from
 * ONNX Runtime's on Zen 3, and took only 0.3% less time. */
#define RUN_DEPTH 128

typedef int8_t byte_vector __attribute__((ext_vector_type(LANES), aligned(1)));
typedef uint16_t word_vector __attribute__((ext_vector_type(LANES), aligned(2)));
typedef _Float16 half_vector __attribute__((ext_vector_type(LANES), aligned(2)));

KILN_INLINE vector widen_half(const char *from) {
#if defined(__F16C__) || defined(__aarch64__)
    return __builtin_convertvector(*(const half_vector *)from, vector);
#else
    int_vector bits = __builtin_convertvector(*(const word_vector *)from, int_vector);
    int_vector magnitude = (bits & 0x7FFF) << 13;
    int_vector wide = (int_vector)((vector)magnitude * 0x1p112f);
    return (vector)(wide | (magnitude >= 0x7C00 << 13 & 0x7F800000) | (bits & 0x8000) << 16);
#endif
}

/* The vector of weights that starts at element `index`. */
KILN_INLINE vector widen(kiln_storage storage, const char *weights, int64_t index) {
    const char *from = weights + index * storage_bytes(storage);
    switch (storage) {
    case KILN_FP32: return vector_load((const float *)from);
    case KILN_FP16: return widen_half(from);
    case KILN_BF16:
        return (vector)(__builtin_convertvector(*(const word_vector *)from, int_vector) << 16);
    case KILN_INT8: return __builtin_convertvector(*(const byte_vector *)from, vector);
    case KILN_LIFTED: return vector_lift(vector_load((const float *)from), LIFT);
    }
    __builtin_unreachable();
}

/* Calls `function(storage, ...)` with `storage` as a constant. */
#define FOR_STORAGE(storage, function, ...)                      \
    switch (storage) {                                           \
    case KILN_FP32: function(KILN_FP32, __VA_ARGS__); break;     \
    case KILN_FP16: function(KILN_FP16, __VA_ARGS__); break;     \
    case KILN_BF16: function(KILN_BF16, __VA_ARGS__); break;     \
    case KILN_INT8: function(KILN_INT8, __VA_ARGS__); break;     \
    case KILN_LIFTED: function(KILN_LIFTED, __VA_ARGS__); break; \
    }

KILN_INLINE vector column_factors(const float *scales, int64_t column) {
    return scales ? vector_load(scales + column) : 1.0f;
}

KILN_INLINE void widen_rows(kiln_storage storage, const kiln_gemm_arguments *g, int64_t start,
                            int64_t steps, float *to) {
    const char *weights = g->weights;
    for (int64_t step = start; step < start + steps;) {
        int64_t panel = step / g->depth, end = kiln_min(start + steps, (panel + 1) * g->depth);
        vector factors[TILE_VECTORS];
        EACH_VECTOR(v)
            factors[v] = column_factors(g->widening_scales, panel * PANEL + v * LANES);
        for (; step < end; step++, to += PANEL) {
            EACH_VECTOR(v)
                vector_store(to + v * LANES,
                         factors[v] * widen(storage, weights, step * PANEL + v * LANES));
        }
    }
}

const float *kiln_gemm_weights(const kiln_gemm_arguments *g, int64_t start, int64_t steps,
                               float *buffer) {
    if (g->storage == KILN_FP32) return (const float *)g->weights + start * PANEL;
    FOR_STORAGE(g->storage, widen_rows, g, start, steps, buffer)
    return buffer;
}

static void finish_row(const kiln_gemm_arguments *g, const vector *sums, int64_t row,
                       int64_t column) {
    tile t;
    EACH_VECTOR(v) {
        t.sums[0][v] = sums[v] * column_factors(g->widening_scales, column + v * LANES) *
                       column_factors(g->column_scales, column + v * LANES);
    }
    int64_t columns = g->columns - column;
    if (g->epilogue.bias) tile_add(&t, 1, g->epilogue.bias + column, 0, columns);
    tile_finish(&t, 1, &g->epilogue, g->c + row * g->c_stride + column, 0, row, column, columns);
}

/* One row times STREAMS panels, which may repeat. */
KILN_INLINE void stream_panels(kiln_storage storage, const kiln_gemm_arguments *g, int64_t row,
                               const int64_t *panels) {
    const float *a = g->a + row * g->a_stride;
    const int64_t panel_bytes = g->depth * PANEL * storage_bytes(storage);
    const char *weights[STREAMS];
    KILN_UNROLL for (int s = 0; s < STREAMS; s++)
        weights[s] = (const char *)g->weights + panels[s] * panel_bytes;
    tile t;
    tile_clear(&t, STREAMS);
    for (int64_t k = 0; k < g->depth; k++) {
        TILE_EACH(STREAMS, s, v)
        t.sums[s][v] += a[k] * widen(storage, weights[s], k * PANEL + v * LANES);
    }
    vector sums[STREAMS][TILE_VECTORS];
    TILE_EACH(STREAMS, s, v) sums[s][v] = t.sums[s][v];
    for (int s = 0; s < STREAMS && (s == 0 || panels[s] != panels[s - 1]); s++)
        finish_row(g, sums[s], row, panels[s] * PANEL);
}

static void stream_block(const kiln_gemm_arguments *g, int64_t row, int64_t rows, int64_t column,
                         int64_t columns) {
    int64_t count = kiln_divide_up(columns, PANEL), length = kiln_divide_up(count, STREAMS);
    for (int64_t i = 0; i < length; i++) {
        int64_t panels[STREAMS] = {column / PANEL + i};
        for (int s = 1; s < STREAMS; s++)
            panels[s] = panels[s - 1] + (i + s * length < count ? length : 0);
        for (int64_t r = row; r < row + rows; r++)
            FOR_STORAGE(g->storage, stream_panels, g, r, panels)
    }
}

void kiln_gemm_block(const kiln_gemm_arguments *g, int64_t row, int64_t rows, int64_t column,
                     int64_t columns) {
    _Alignas(KILN_ALIGNMENT) float buffer[BLOCK_DEPTH * PANEL];
    int64_t block_depth = even_part(g->depth, RUN_DEPTH, 4);
    /* Shallow panels share a block. */
    int64_t width = g->depth <= RUN_DEPTH ? BLOCK_DEPTH / block_depth * PANEL : PANEL;
    int64_t step_bytes = PANEL * storage_bytes(g->storage);
    kiln_epilogue early = epilogue_for_tiles(&g->epilogue);
    kiln_strip s = {.row = row, .rows = rows, .a_stride = g->a_stride, .c_stride = g->c_stride,
                    .column_scales = g->column_scales, .epilogue = &early};
    for (s.column = column; s.column < column + columns; s.column += width) {
        s.columns = kiln_min(width, column + columns - s.column);
        s.c = g->c + row * g->c_stride + s.column;
        int64_t k = 0;
        do {
            s.depth = kiln_min(block_depth, g->depth - k);
            int64_t start = s.column / PANEL * g->depth + k;
            int64_t steps = kiln_divide_up(s.columns, PANEL) * s.depth;
            s.a = g->a + row * g->a_stride + k;
            s.block = kiln_gemm_weights(g, start, steps, buffer);
            s.ahead = (const char *)g->weights + (start + steps) * step_bytes;
            s.ahead_bytes = steps * step_bytes;
            s.continues = k > 0;
            k += s.depth;
            s.finishes = k == g->depth;
            kiln_strip_multiply(&s);
        } while (k < g->depth);
    }
    if (!epilogue_is_light(&g->epilogue))
        kiln_epilogue_finish(&g->epilogue, g->c + row * g->c_stride + column, g->c_stride, row,
                             column, rows, columns);
}

typedef struct {
    const kiln_gemm_arguments *gemm;
    int64_t height, width, across; /* The size of an item, and how many lie side by side. */
} blocks;

static void run_block(const void *arguments, int64_t item, int32_t thread) {
    const blocks *b = arguments;
    const kiln_gemm_arguments *g = b->gemm;
    int64_t row = item / b->across * b->height, column = item % b->across * b->width;
    int64_t rows = kiln_min(b->height, g->rows - row);
    int64_t columns = kiln_min(b->width, g->columns - column);
    (g->rows <= FEW_ROWS ? stream_block : kiln_gemm_block)(g, row, rows, column, columns);
}

static kiln_status multiply(const kiln_context *context, const void *arguments) {
    const kiln_gemm_arguments *g = arguments;
    int64_t depth = kiln_max(g->depth, 4);
    /* A tall block reads the weights less often, which matters once they leave the cache. */
    int64_t most_rows = depth * g->columns <= kiln_cache_floats / 4
                            ? 48
                            : kiln_max(144, kiln_min(kiln_cache_floats / 2 / depth, 288));
    blocks b = {g, .height = even_part(g->rows, g->blocking.rows ?: most_rows, TILE_ROWS)};
    int64_t panel_products = kiln_min(b.height, kiln_max(g->rows, 4)) * depth * PANEL;
    b.width = kiln_max(kiln_divide_up(ITEM_PRODUCTS, panel_products), BLOCK_DEPTH / depth) * PANEL;
    if (!epilogue_is_light(&g->epilogue)) b.width = kiln_round_up(b.width, 2 * PANEL);
    if (g->rows <= FEW_ROWS) {
        int64_t most = kiln_min(STREAM_PRODUCTS / depth, g->columns / (2 * context->threads));
        b.width = even_part(g->columns, kiln_max(most, b.width), STREAMS * PANEL);
    }
    b.across = kiln_divide_up(g->columns, b.width);
    kiln_parallel_for(context, run_block, &b, kiln_divide_up(g->rows, b.height) * b.across);
    return KILN_OK;
}

kiln_status kiln_gemm_plainly(const kiln_context *context, const kiln_gemm_arguments *g) {
    kiln_gemm_arguments lifted = *g;
    kiln_view a = {&lifted.a, g->depth, 1, {{g->rows, g->a_stride}}};
    /* Widening would flush a subnormal bfloat16. */
    a.lift = g->storage == KILN_BF16 ? 0 : kiln_needed_lift(&a);
    int weight_lift = g->storage == KILN_FP32 ? known_lift(g->tiny_weights) : 0;
    if (!a.lift && !weight_lift) return multiply(context, g);
    if (weight_lift) lifted.storage = KILN_LIFTED;
    lifted.epilogue = (kiln_epilogue){0};
    kiln_view c = {(const float **)&lifted.c, g->columns, 1, {{g->rows, g->c_stride}}};
    c.lift = a.lift + weight_lift;
    return kiln_run_lifted(context, &(kiln_lifted_call){multiply, g, &lifted, {a}, c, g->epilogue});
}

kiln_status kiln_gemm(const kiln_context *context, const kiln_gemm_arguments *g) {
    kiln_split_product split = split_gemm(g);
    if (split_beats(&split, 1)) return kiln_split_multiply(context, &split);
    if (kiln_strassen_pays(g)) return kiln_strassen(context, g);
    return g->rows && g->columns ? kiln_gemm_plainly(context, g) : KILN_OK;
}
