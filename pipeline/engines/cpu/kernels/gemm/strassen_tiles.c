#include "strassen_tiles.h"

/* What a tile does beside its own sums. These are constants, and only a band's first has any. */
enum { SUBTRACTS = 1, FINDS_EXCESS = 2 };

typedef struct {
    tile t;
    vector excess[TILE_VECTORS]; /* What pairing adds to each column. */
    const float *a;
    operand b;
    const char *ahead;
    int64_t turns, pace;
} tile_state;

/* Two rows for each tile, so that the results' stores do not wait for memory. */
KILN_INLINE void prefetch_results(band_state *s) {
    const kiln_gemm_arguments *g = s->plan->gemm;
    const kiln_epilogue *e = &g->epilogue;
    for (int64_t end = kiln_min(s->end, s->row + 2); s->row < end; s->row++) {
        KILN_UNROLL for (int f = 0; f < WIDTH; f += LINE_FLOATS) {
            int64_t at = s->column + f;
            __builtin_prefetch(g->c + s->row * g->c_stride + at, 0, 2);
            if (e->residual)
                __builtin_prefetch(e->residual + s->row * e->residual_stride + at, 0, 2);
        }
    }
}

KILN_INLINE void prefetch_rows(row_stream *stream) {
    row_stream s = *stream;
    for (int64_t n = 0; n < s.lines && s.rows > 0; n++) {
        __builtin_prefetch(s.row + s.at, 0, 2);
        if ((s.at += LINE_FLOATS) >= s.floats) s.at = 0, s.row += s.stride, s.rows--;
    }
    *stream = s;
}

KILN_INLINE void load_weights(int duties, operand b, int k, vector *weights) {
    EACH_VECTOR(v) {
        int at = k * PANEL + v * LANES;
        /* Paired steps read out of order, which the hardware's prefetching does not follow. */
        int next_round = at + 2 * STEP * PANEL;
        if (MAY_PAIR && duties) __builtin_prefetch(b.block + next_round);
        if (MAY_PAIR && duties & SUBTRACTS) __builtin_prefetch(b.subtrahend + next_round);
        weights[v] = vector_load(b.block + at);
        if (duties & SUBTRACTS) {
            weights[v] -= vector_load(b.subtrahend + at);
            vector_store(b.difference + at, weights[v]);
        }
    }
}

KILN_INLINE vector left_operand(int rows, const tile_state *s, int r, int k) {
    return vector_broadcast(s->a + (k / STEP * rows + r) * STEP + k % STEP);
}

KILN_INLINE void plain_step(int rows, int duties, tile_state *s, int k) {
    vector weights[TILE_VECTORS];
    load_weights(duties, s->b, k, weights);
    KILN_UNROLL for (int r = 0; r < rows; r++) {
        vector x = left_operand(rows, s, r, k);
        EACH_VECTOR(v) s->t.sums[r][v] += x * weights[v];
        end_row(s->t.sums[r], TILE_VECTORS);
    }
}

/* Steps `k` and `k + STEP` as a pair. */
KILN_INLINE void paired_steps(int rows, int duties, tile_state *s, int k) {
    const float sign = PAIR_SIGN(k);
    vector first[TILE_VECTORS], second[TILE_VECTORS];
    load_weights(duties, s->b, k, first);
    load_weights(duties, s->b, k + STEP, second);
    if (duties & FINDS_EXCESS) {
        EACH_VECTOR(v) s->excess[v] += sign * first[v] * second[v];
        end_row(s->excess, TILE_VECTORS);
    }
    KILN_UNROLL for (int r = 0; r < rows; r++) {
        vector *sums = s->t.sums[r];
        vector x = left_operand(rows, s, r, k), y = left_operand(rows, s, r, k + STEP);
        EACH_VECTOR(v) {
            if (sign > 0)
                sums[v] += (x + second[v]) * (y + first[v]);
            else
                sums[v] -= (x - second[v]) * (y - first[v]);
        }
        end_row(sums, TILE_VECTORS);
    }
}

KILN_INLINE void prefetch_weights(tile_state *s) {
    int64_t turns = s->turns;
    _Pragma("nounroll") do {
        __builtin_prefetch(s->ahead, 0, 2);
        __builtin_prefetch(s->ahead + s->pace, 0, 2);
        s->ahead += 2 * s->pace;
    } while (--turns);
}

KILN_INLINE void advance(int rows, int duties, tile_state *s, int steps) {
    s->a += rows * steps, s->b.block += steps * PANEL;
    if (duties & SUBTRACTS) s->b.subtrahend += steps * PANEL, s->b.difference += steps * PANEL;
}

KILN_INLINE void paired_round(int rows, int duties, tile_state *s) {
    _Static_assert(2 * STEP == 3 * PAIRS + 1, "Each pair has a single step, and one is left");
    prefetch_weights(s);
    KILN_UNROLL for (int k = 0; k < PAIRS; k++) { /* They take turns, to keep all units busy. */
        paired_steps(rows, duties, s, k);
        plain_step(rows, duties, s, PAIRS + k / 2 + k % 2 * STEP);
    }
    plain_step(rows, duties, s, 2 * STEP - 1);
    advance(rows, duties, s, 2 * STEP);
}

KILN_INLINE void multiply_tile(int rows, int duties, band_state *band, const float *a, operand b,
                               float *sums) {
    if (rows <= TILE_ROWS / 2) __builtin_unreachable();
    tile_state s = {.a = a, .b = b, .ahead = band->ahead, .turns = band->turns, .pace = band->pace};
    const float *end = b.block + band->depth * PANEL;
    const float *pairs_end = b.block + paired_depth(band->plan, band->depth) * PANEL;
    _Pragma("nounroll") while (s.b.block != pairs_end) paired_round(rows, duties, &s);
    _Pragma("nounroll") while (s.b.block != end) {
        prefetch_weights(&s);
        if (BY_LANE && !duties) tile_steps(&s.t, rows, TILE_VECTORS, s.a, STEP, 1, s.b.block, STEP);
        else KILN_UNROLL for (int k = 0; k < STEP; k++) plain_step(rows, duties, &s, k);
        advance(rows, duties, &s, STEP);
    }
    if (band->continues) tile_add(&s.t, rows, sums, LINE_SUMS, PANEL);
    tile_store(&s.t, rows, sums, LINE_SUMS, PANEL);
    if (duties & FINDS_EXCESS) {
        float *excess = sums + band->plan->band_lines * LINE_SUMS;
        EACH_VECTOR(v) {
            if (band->continues) s.excess[v] += vector_load(excess + v * LANES);
            vector_store(excess + v * LANES, s.excess[v]);
        }
    }
    band->ahead = s.ahead;
}

void kiln_strassen_multiply(band_state *s, operand b, float *sums) {
    const strassen_plan *p = s->plan;
    const int first = MAY_PAIR ? FINDS_EXCESS : 0;
    const float *a = s->a;
    for (int64_t number = 0; number < p->tiles; number++) {
        int rows = p->tile_lines + (number < p->taller_tiles);
        prefetch_results(s);
        prefetch_rows(&s->next_band);
        if (b.subtrahend) {
            TILE_FOR_ROWS(rows, multiply_tile, first | SUBTRACTS, s, a, b, sums)
            b = (operand){b.difference};
        } else if (first && number == 0) {
            TILE_FOR_ROWS(rows, multiply_tile, first, s, a, b, sums)
        } else {
            TILE_FOR_ROWS(rows, multiply_tile, 0, s, a, b, sums)
        }
        a += rows * s->depth, sums += rows * LINE_SUMS;
    }
    s->a += product_floats(p, s->depth);
}
