/* The micro-kernel: a tile of up to TILE_ROWS x PANEL sums that lives in registers.
 *
 * Its right operand is a panel, `[depth][PANEL]` floats. Everything here is inlined, and `rows`
 * must be a constant by then: TILE_FOR_ROWS turns a variable into one.
 */
#pragma once

#include "epilogue.h"

#define PANEL (LANES * TILE_VECTORS)
#define LINE_FLOATS 16 /* In a cache line. */
#define LINE_BYTES 64
/* Over a microsecond of work, which pays for handing it to a thread. */
#define ITEM_PRODUCTS 65536

typedef struct {
    vector sums[TILE_ROWS][TILE_VECTORS];
} tile;

#define EACH_VECTOR(v) KILN_UNROLL for (int v = 0; v < TILE_VECTORS; v++)
#define TILE_EACH(rows, r, v) KILN_UNROLL for (int r = 0; r < (rows); r++) EACH_VECTOR(v)

/* Calls `function(rows, ...)` with `rows`, from 1 to TILE_ROWS, as a constant. */
#define TILE_FOR_ROWS(rows, function, ...)                                        \
    switch (rows) {                                                               \
        TILE_CASE(1, function, __VA_ARGS__) TILE_CASE(2, function, __VA_ARGS__)   \
        TILE_CASE(3, function, __VA_ARGS__) TILE_CASE(4, function, __VA_ARGS__)   \
        TILE_CASE(5, function, __VA_ARGS__) TILE_CASE(6, function, __VA_ARGS__)   \
        TILE_CASE(7, function, __VA_ARGS__) TILE_CASE(8, function, __VA_ARGS__)   \
    }
#define TILE_CASE(rows, function, ...)                                     \
    case rows:                                                             \
        if (rows <= TILE_ROWS)                                             \
            function((rows <= TILE_ROWS ? rows : TILE_ROWS), __VA_ARGS__); \
        break;
_Static_assert(TILE_ROWS <= 8, "TILE_FOR_ROWS needs more cases");

/* How many of the rows that are left the next tile takes. A tile of one or two rows waits on
 * the latency of its sums, so the last two tiles share their rows evenly. */
KILN_INLINE int tile_height(int64_t left) {
    if (left >= 2 * TILE_ROWS) return TILE_ROWS;
    return (int)(left > TILE_ROWS ? (left + 1) / 2 : left);
}

/* The size of the equal parts, each a multiple of `unit`, that cut `total` into few enough. */
KILN_INLINE int64_t even_part(int64_t total, int64_t most, int64_t unit) {
    int64_t parts = kiln_max(1, kiln_divide_up(total, most));
    return kiln_max(unit, kiln_round_up(kiln_divide_up(total, parts), unit));
}

/* An odd number of cache lines, so that rows at this stride spread over the cache's sets. */
KILN_INLINE int64_t odd_lines(int64_t floats) {
    return (kiln_divide_up(floats, LINE_FLOATS) | 1) * LINE_FLOATS;
}

KILN_INLINE void tile_clear(tile *t, int rows) {
    TILE_EACH(rows, r, v) t->sums[r][v] = vector_splat(0);
}

/* Adds a block of memory; a stride of 0 repeats one row. `columns` may exceed PANEL.
 * Without mask registers, narrower blocks pass through a buffer: unrolled, their masks would be
 * most of the code. */
KILN_INLINE void tile_add(tile *t, int rows, const float *from, int64_t stride, int64_t columns) {
    if (MASK_REGISTERS && __builtin_expect(columns < PANEL, 0)) {
        TILE_EACH(rows, r, v)
        t->sums[r][v] += vector_load_masked(from + r * stride + v * LANES, columns - v * LANES);
        return;
    }
    tile part;
    if (__builtin_expect(columns < PANEL, 0)) {
        _Pragma("nounroll") for (int r = 0; r < (stride ? rows : 1); r++) {
            EACH_VECTOR(v)
            part.sums[r][v] = vector_load_first(from + r * stride + v * LANES, columns - v * LANES);
        }
        from = (const float *)&part, stride = stride ? PANEL : 0;
    }
    TILE_EACH(rows, r, v) t->sums[r][v] += vector_load(from + r * stride + v * LANES);
}

KILN_INLINE void tile_store(const tile *t, int rows, float *to, int64_t stride, int64_t columns) {
    if (__builtin_expect(columns >= PANEL, 1)) {
        KILN_UNROLL for (int r = 0; r < rows; r++, to += stride)
            EACH_VECTOR(v) vector_store(to + v * LANES, t->sums[r][v]);
        return;
    }
    if (MASK_REGISTERS) {
        TILE_EACH(rows, r, v)
        vector_store_masked(to + r * stride + v * LANES, t->sums[r][v], columns - v * LANES);
        return;
    }
    tile part;
    TILE_EACH(rows, r, v) part.sums[r][v] = t->sums[r][v];
    _Pragma("nounroll") for (int r = 0; r < rows; r++) {
        EACH_VECTOR(v)
            vector_store_first(to + r * stride + v * LANES, part.sums[r][v], columns - v * LANES);
    }
}

/* Starts the tile at (row, column) of a result from the bias, or from zero. */
KILN_INLINE void tile_begin(tile *t, int rows, const kiln_epilogue *epilogue, int64_t column,
                            int64_t columns) {
    KILN_UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        vector bias = vector_splat(0);
        if (epilogue->bias)
            bias = vector_load_first(epilogue->bias + column + v * LANES, columns - v * LANES);
        KILN_UNROLL for (int r = 0; r < rows; r++) t->sums[r][v] = bias;
    }
}

/* Keeps a row's products in place: clang would load so far ahead that it spills the sums. */
KILN_INLINE void end_row(vector *sums, int vectors) {
#if defined(__aarch64__) && LANES == 4
    EACH_VECTOR(v) if (v < vectors) __asm__ volatile("" : "+w"(sums[v]));
#elif defined(__AVX512F__) || (defined(__AVX__) && LANES == 8)
    EACH_VECTOR(v) if (v < vectors) __asm__ volatile("" : "+v"(sums[v]));
#endif
}

/* sums[r][c] += left[r][k] * panel_row[c], in the first `vectors`, which is a constant too. */
KILN_INLINE void tile_step(tile *t, int rows, int vectors, const float *const *left, int64_t k,
                           const float *panel_row) {
    vector right[TILE_VECTORS];
    EACH_VECTOR(v) right[v] = vector_load(panel_row + v * LANES);
    KILN_UNROLL for (int r = 0; r < rows; r++) {
        vector x = vector_broadcast(left[r] + k);
        EACH_VECTOR(v) if (v < vectors) t->sums[r][v] += x * right[v];
        end_row(t->sums[r], vectors);
    }
}

/* Arm multiplies by any lane of a register, so one load fetches four of the left operand. */
#if defined(__aarch64__) && LANES == 4
#define BY_LANE 1
#define ADD_BY_LANE(sum, right, four, lane) \
    __asm__ volatile("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(sum) : "w"(right), "w"(four), "i"(lane))
#else
#define BY_LANE 0
#endif

/* Up to eight steps, on a left operand without gaps. Their number and its strides are constant. */
KILN_INLINE void tile_steps(tile *t, int rows, int vectors, const float *left, int row_stride,
                            int step_stride, const float *panel, int steps) {
#if BY_LANE
    if (steps % 4 == 0) {
        vector fours[2 * TILE_ROWS];
        KILN_UNROLL for (int k = 0; k < steps; k++) EACH_VECTOR(v) if (v < vectors) {
            const vector right = vector_load(panel + k * PANEL + v * LANES);
            KILN_UNROLL for (int r = 0; r < rows; r++) {
                const int at = r * row_stride + k * step_stride;
                if (v == 0 && at % 4 == 0) fours[at / 4] = vector_load(left + at);
                ADD_BY_LANE(t->sums[r][v], right, fours[at / 4], at % 4);
            }
        }
        return;
    }
#endif
    const float *starts[TILE_ROWS];
    KILN_UNROLL for (int r = 0; r < rows; r++) starts[r] = left + r * row_stride;
    KILN_UNROLL for (int k = 0; k < steps; k++)
        tile_step(t, rows, vectors, starts, k * step_stride, panel + k * PANEL);
}

/* Asks for memory to be brought into the second-level cache: `turns` times in every four steps,
 * `pace` bytes apart. Successive tiles so fetch the next panel between them. The address need not
 * be valid. */
typedef struct {
    const char *next;
    int64_t pace;
    int turns; /* A constant, at most MOST_TURNS. */
} tile_prefetcher;

#define STEP_LINES (PANEL <= LINE_FLOATS ? 1 : PANEL / LINE_FLOATS) /* In a step of a panel. */
#define MOST_TURNS (4 * STEP_LINES) /* Enough for one tile to fetch a panel. */

/* The steps in a round of a tile's loop. Lower tiles are too rare to be worth the room. */
#define ROUND_STEPS(rows) ((rows) == TILE_ROWS ? 8 : 4)

#if BY_LANE
/* Prefetches are spread over the steps, since a burst of them starves Neoverse N1's multipliers. */
KILN_INLINE void tile_round(tile *t, int rows, int vectors, const float *const *left, int64_t k,
                            const float *panel, tile_prefetcher *ahead) {
    vector fours[TILE_ROWS];
    KILN_UNROLL for (int u = 0; u < ROUND_STEPS(rows); u++) {
        KILN_UNROLL for (int r = 0; r < rows; r++)
            if (u % 4 == 0) fours[r] = vector_load(left[r] + k + u);
        EACH_VECTOR(v) if (v < vectors) {
            const vector right = vector_load(panel + u * PANEL + v * LANES);
            KILN_UNROLL for (int r = 0; r < rows; r++)
                ADD_BY_LANE(t->sums[r][v], right, fours[r], u % 4);
            if (v == vectors / 2 && ahead && u % 4 < ahead->turns)
                __builtin_prefetch(ahead->next, 0, 2), ahead->next += ahead->pace;
        }
    }
}
#else
KILN_INLINE void tile_round(tile *t, int rows, int vectors, const float *const *left, int64_t k,
                            const float *panel, tile_prefetcher *ahead) {
    if (ahead) {
        int turns = ahead->turns * ROUND_STEPS(rows) / 4;
        KILN_UNROLL for (int i = 0; i < 2 * MOST_TURNS; i++)
            if (i < turns) __builtin_prefetch(ahead->next + i * ahead->pace, 0, 2);
        ahead->next += turns * ahead->pace;
    }
    KILN_UNROLL for (int u = 0; u < ROUND_STEPS(rows); u++)
        tile_step(t, rows, vectors, left, k + u, panel + u * PANEL);
}
#endif

/* sums[r][c] += left[r][k] * panel[k][c] for each k below `depth`. `ahead` may be null. */
KILN_INLINE void tile_multiply_rows(tile *t, int rows, int vectors, const float *const *left,
                                    const float *panel, int64_t depth, tile_prefetcher *ahead) {
    const int steps = ROUND_STEPS(rows);
    int64_t k = 0;
    _Pragma("nounroll") for (; k < (depth & -steps); k += steps, panel += steps * PANEL)
        tile_round(t, rows, vectors, left, k, panel, ahead);
    _Pragma("nounroll") for (; k < depth; k++, panel += PANEL)
        tile_step(t, rows, vectors, left, k, panel);
}

/* Finds the rows, and moves them on. An x86 address reaches three rows from one register, but only
 * if clang cannot see where that register came from. */
KILN_INLINE void take_rows(int rows, const float **thirds, int64_t stride, int steps,
                           const float **left) {
    KILN_UNROLL for (int r = 0; r < rows; r++) {
        if (r % 3 == 0) __asm__("" : "+r"(thirds[r / 3]));
        left[r] = thirds[r / 3] + r % 3 * stride;
    }
    KILN_UNROLL for (int r = 0; r < rows; r += 3) thirds[r / 3] += steps;
}

/* Like `tile_multiply_rows`, for rows that lie `stride` apart. */
KILN_INLINE void tile_multiply(tile *t, int rows, int vectors, const float *first, int64_t stride,
                               const float *panel, int64_t depth, tile_prefetcher *ahead) {
    const int steps = ROUND_STEPS(rows);
    const float *thirds[(TILE_ROWS + 2) / 3], *left[TILE_ROWS], *end = panel + depth * PANEL;
    KILN_UNROLL for (int r = 0; r < rows; r += 3) thirds[r / 3] = first + r * stride;
    const float *rounds_end = panel + (depth & -steps) * PANEL;
    _Pragma("nounroll") for (; panel != rounds_end; panel += steps * PANEL) {
        take_rows(rows, thirds, stride, steps, left);
        tile_round(t, rows, vectors, left, 0, panel, ahead);
    }
    _Pragma("nounroll") for (; panel != end; panel += PANEL) {
        take_rows(rows, thirds, stride, 1, left);
        tile_step(t, rows, vectors, left, 0, panel);
    }
}

/* Adds the residual unless it is null, applies a light activation, and stores the tile. */
KILN_INLINE void tile_finish_lightly(tile *t, int rows, const kiln_epilogue *light, float *to,
                                     int64_t stride, const float *residual, int64_t columns) {
    if (residual) tile_add(t, rows, residual, light->residual_stride, columns);
    if (light->activation == KILN_RELU) {
        TILE_EACH(rows, r, v) t->sums[r][v] = vector_max(vector_splat(0), t->sums[r][v]);
    } else if (light->activation == KILN_CLIP) {
        TILE_EACH(rows, r, v)
        t->sums[r][v] = vector_clamp(t->sums[r][v], light->alpha, light->beta);
    }
    tile_store(t, rows, to, stride, columns);
}

/* Applies all of the epilogue but the bias, and stores the tile. `to` points at the element
 * (`row`, `column`) of the result. */
KILN_INLINE void tile_finish(tile *t, int rows, const kiln_epilogue *epilogue, float *to,
                             int64_t stride, int64_t row, int64_t column, int64_t columns) {
    kiln_epilogue early = epilogue_for_tiles(epilogue);
    const float *residual = early.residual;
    if (residual) residual += row * early.residual_stride + column;
    tile_finish_lightly(t, rows, &early, to, stride, residual, columns);
    if (!epilogue_is_light(epilogue))
        kiln_epilogue_finish(epilogue, to, stride, row, column, rows, kiln_min(columns, PANEL));
}
