/* A band on Arm's dot products (SDOT) or matrix products (USMMLA). Only integer_band.c includes
 * this.
 *
 * A step is eight bytes here. The rows are copied once, for all panels, as
 * [pair of rows][step][2][8], so that one load fetches a step of two rows. A step's weights are
 * [PANEL][8] for matrix products, and [2][PANEL][4] for dot products.
 */
#pragma once

#include "integer_band.h"

#define IN_PAIRS MAY_HAVE_ASIMDDP

#if IN_PAIRS

#include "squares.h"

enum { LONG_STEP_BYTES = 8 * PANEL };

static int64_t long_steps(const integer_band *band) {
    return kiln_divide_up(band->runs * band->run_steps, 2);
}

/* From one pair of rows to the next, in registers. */
static int64_t pair_stride(const integer_band *band) {
    return odd_lines(long_steps(band) * LANES) / LANES;
}

static int64_t integer_arm_bytes(const integer_band *band) {
    return kiln_divide_up(band->rows, 2) * pair_stride(band) * sizeof(int_vector);
}

/* Copies the four bytes at the start of each row to word `place` of the pair's depth. */
KILN_INLINE void copy_word(int_vector *pair, uint64_t place, const uint8_t *const rows[2]) {
    typedef uint32_t word __attribute__((aligned(1)));
    uint32_t *to = (uint32_t *)(pair + place / 2) + place % 2;
    EACH(r, 2) to[2 * r] = *(const word *)rows[r] ^ DOT_FLIP * 0x01010101u;
}

/* Likewise for sixteen bytes, and an even place. */
KILN_INLINE void copy_four_words(int_vector *pair, uint64_t place, const uint8_t *const rows[2]) {
    int_vector x[2];
    EACH(r, 2) x[r] = (int_vector)(*(const unaligned_bytes *)rows[r] ^ (uint8_t)DOT_FLIP);
    pair[place / 2] = low_halves(x[0], x[1]), pair[place / 2 + 1] = high_halves(x[0], x[1]);
}

/* An odd row is paired with itself. A word that pads the depth is left as it is, since its weights
 * are zero. */
static void integer_arm_open(const integer_band *band) {
    const integer_band b = *band;
    int_vector *pair = (int_vector *)b.scratch;
    for (int64_t row = 0; row < b.rows; row += 2, pair += pair_stride(&b)) {
        const int64_t upper = b.places[row], lower = b.places[kiln_min(row + 1, b.rows - 1)];
        for (int64_t run = 0, place = 0; run < b.runs; run++) {
            const uint8_t *rows[2] = {b.a + b.offsets[run] + upper, b.a + b.offsets[run] + lower};
            const int64_t end = place + b.run_steps;
#define ADVANCE(words) (place += words, rows[0] += 4 * words, rows[1] += 4 * words)
            if (place % 2) copy_word(pair, place, rows), ADVANCE(1);
            KILN_SCALAR for (; place + 4 <= end; ADVANCE(4)) copy_four_words(pair, place, rows);
            KILN_SCALAR for (; place < end; ADVANCE(1)) copy_word(pair, place, rows);
#undef ADVANCE
        }
    }
}

/* One panel's way over a band. */
typedef struct {
    const int_vector *pairs;
    int64_t rows, stride, steps, repeat_count;
    const int8_t *weights;
    const int32_t *repeats;
    pair_sums starts;
    int_vector *sums;
    const int8_t *ahead; /* The next panel, of which `pace` bytes are prefetched in each step. */
    int64_t pace;
} pair_pass;

/* The step that lies `at` bytes into each pair. */
KILN_INLINE void take_long_step(int rows, int vectors, pair_sums *sums,
                                const char *const *pairs, int64_t at, const int8_t *weights) {
    int_vector left[TILE_PAIRS];
    EACH(p, (rows + 1) / 2) left[p] = load_in_order(pairs[p] + at, 0);
#if MAY_HAVE_I8MM
    ADD_SQUARES("usmmla %0.4s, %1.16b, %2.16b", (rows + 1) / 2, vectors, sums, left, weights)
#else
    EACH(half, 2) {
        int_vector right[TILE_VECTORS];
        EACH(v, vectors) right[v] = ((const unaligned_ints *)weights)[half * TILE_VECTORS + v];
        EACH(v, vectors) EACH(r, rows) {
            __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[%3]"
                             : "+w"(sums[r / 2][r % 2 * TILE_VECTORS + v])
                             : "w"(right[v]), "w"(left[r / 2]), "i"(r % 2 * 2 + half));
        }
    }
#endif
}

KILN_INLINE void run_pairs(int rows, int vectors, pair_pass *p, int64_t first) {
    const char *pairs[TILE_PAIRS];
    pair_sums sums[TILE_PAIRS];
    EACH(i, (rows + 1) / 2) {
        pairs[i] = (const char *)(p->pairs + (first / 2 + i) * p->stride);
        EACH(n, PAIR_REGISTERS) sums[i][n] = p->starts[n];
    }
    const int8_t *b = p->weights, *ahead = p->ahead;
    const int64_t end = (p->steps & -2) * sizeof(int_vector), pace = p->pace;
    _Pragma("nounroll") for (int64_t at = 0; at < end; ahead += 2 * pace) {
        EACH(i, 2) {
            __builtin_prefetch(ahead + i * pace, 0, 2);
            take_long_step(rows, vectors, sums, pairs, at, b);
            at += sizeof(int_vector), b += LONG_STEP_BYTES;
            ONE_INDEX(at);
        }
    }
    p->ahead = ahead;
    /* An odd step, if there is one, and then the repeats. */
    _Pragma("nounroll") for (int64_t i = -(p->steps & 1); i < p->repeat_count; i++) {
        const int64_t step = i < 0 ? p->steps - 1 : p->repeats[i];
        take_long_step(rows, vectors, sums, pairs, step * sizeof(int_vector), b);
        b += LONG_STEP_BYTES;
    }
    int_vector *to = p->sums + first * vectors;
    EACH(r, rows) EACH(v, vectors) {
        to[r * vectors + v] = MAY_HAVE_I8MM ? row_of_squares(sums[r / 2], r % 2, v)
                                            : sums[r / 2][r % 2 * TILE_VECTORS + v];
    }
}

KILN_INLINE void run_all_pairs(int vectors, pair_pass *p) {
    int64_t row = 0;
    for (; row + TILE_ROWS <= p->rows; row += TILE_ROWS) run_pairs(TILE_ROWS, vectors, p, row);
    if (row + 4 <= p->rows) run_pairs(4, vectors, p, row), row += 4;
    if (row + 2 <= p->rows) run_pairs(2, vectors, p, row), row += 2;
    if (row < p->rows) run_pairs(1, vectors, p, row);
}

static void integer_arm_multiply(const integer_band *band, int64_t panel, int vectors,
                                 const int32_t *starts, band_sums *sums) {
    const kiln_integer_matrix *b = band->b;
    const int64_t first = b->repeat_starts[panel];
    pair_pass p = {(const int_vector *)band->scratch, band->rows, pair_stride(band),
                   long_steps(band), b->repeat_starts[panel + 1] - first};
    p.weights = b->weights + (panel * p.steps + first) * LONG_STEP_BYTES;
    p.repeats = b->repeats + first, p.sums = (int_vector *)sums->at;
    p.ahead = p.weights + (p.steps + p.repeat_count) * LONG_STEP_BYTES;
    p.pace = (uint32_t)(LONG_STEP_BYTES * TILE_ROWS) / (uint32_t)band->rows + 1;
    const unaligned_ints *column_sums = (const unaligned_ints *)(b->column_sums + panel * PANEL);
    for (int v = 0; v < vectors; v++) {
        const int_vector x = ((const unaligned_ints *)starts)[v] + DOT_FLIP * column_sums[v];
        if (MAY_HAVE_I8MM)
            p.starts[2 * v] = low_halves(x, x), p.starts[2 * v + 1] = high_halves(x, x);
        else
            p.starts[v] = p.starts[TILE_VECTORS + v] = x;
    }
    if (vectors == 1)
        run_all_pairs(1, &p);
    else
        run_all_pairs(TILE_VECTORS, &p);
}

#else

#define integer_arm_bytes(band) 0
#define integer_arm_open(band) (void)0
#define integer_arm_multiply(...) (void)0

#endif
