/* A band's method for x86 without VNNI: many steps are summed in 16 bits before they are widened.
 * A step then takes two instructions, where bytes that are widened at once take three, and words
 * four. The sums are exact, since bounds on the rows and the weights say how far they may run.
 *
 * A stage is four steps, which add eight products to each 16-bit lane. By Cauchy and Schwarz their
 * sum is at most the norm of eight inputs, less their zero point, times that of eight weights. A
 * tile takes stages while those bounds add up to less than 2^15. Its lanes may wrap on the way.
 *
 * The instruction also saturates on any two products that pass 2^15. So the rows are copied with a
 * zero point of at most LOW_CENTRE, and each stage's weights say how large a byte they can bear.
 * A stage that fails either test is multiplied in words. stage_bounds.py bounds the weights.
 */
#pragma once

#include "integer_steps.h"

#define STAGE_STEPS 4
#define STAGE_BYTES 16
#define LOW_CENTRE 72 /* Two weights of 100 bear 163, so this leaves room on either side. */
#define FEWEST_SHORT_ROWS 4

#if defined(X86_BUILTIN) && !MAY_DOT
#define SHORT_SUMS 1
#define IN_PLACE(x) ({ __asm__ volatile("" : "+x"(x)); }) /* Keeps the order that is written. */

typedef uint8_t stage_bytes __attribute__((ext_vector_type(STAGE_BYTES), aligned(1)));
typedef word_vector panel_words[TILE_VECTORS];
typedef word_vector unaligned_words __attribute__((aligned(1)));
typedef unaligned_words step_weights[TILE_VECTORS];

/* Of one stage of a tile's rows. */
typedef struct {
    uint16_t norm, top; /* `top` is the largest byte, or more if one did not survive the copy. */
} row_bounds;

/* What a band keeps in its scratch. */
typedef struct {
    int64_t stages, stride; /* `stride` is a row's bytes. A tile's bounds take a quarter as many. */
    uint8_t *rows;
    row_bounds *bounds;
    panel_words *centre_sums; /* The centre, times a panel's weights before each stage. */
    uint8_t zero_point, centre;
} short_band;

static int in_stages(const integer_band *band) {
    return band->b->step_kinds[0] == KILN_FULL_STEPS || band->b->step_kinds[0] == KILN_SAFE_STEPS;
}

static int integer_short_takes(const integer_band *band) {
    const int needs_it = band->b->step_kinds[0] == KILN_FULL_STEPS;
    return needs_it || (in_stages(band) && band->rows >= FEWEST_SHORT_ROWS);
}

KILN_INLINE short_band short_sizes(const integer_band *band) {
    const int64_t steps = band->runs * band->run_steps;
    const int64_t stride = odd_lines(steps + LANES) * sizeof(step);
    return (short_band){kiln_divide_up(steps, STAGE_STEPS), stride};
}

KILN_INLINE short_band short_layout(const integer_band *band, char *scratch) {
    short_band s = short_sizes(band);
    s.centre_sums = (panel_words *)scratch;
    s.rows = (uint8_t *)(s.centre_sums + s.stages + 1);
    s.bounds = (row_bounds *)(s.rows + band->rows * s.stride);
    const int bears_any = band->b->step_kinds[0] == KILN_SAFE_STEPS;
    s.zero_point = band->zero_point;
    s.centre = bears_any ? s.zero_point : kiln_min(s.zero_point, LOW_CENTRE);
    return s;
}

KILN_INLINE row_bounds *tile_bounds(const short_band *s, int64_t tile) {
    return s->bounds + tile * (s->stride / STAGE_BYTES);
}

static int64_t integer_short_bytes(const integer_band *band) {
    if (!integer_short_takes(band)) return 0;
    const short_band s = short_sizes(band);
    const int64_t bounds = kiln_divide_up(band->rows, TILE_ROWS) * s.stride / 4;
    const int64_t centre_sums = (s.stages + 1) * sizeof(panel_words);
    return kiln_round_up(centre_sums + band->rows * s.stride + bounds, KILN_ALIGNMENT);
}

/* ---- Opening a band ---- */

static void copy_recentred(const integer_band *band, const short_band *s) {
    typedef uint8_t step_bytes __attribute__((ext_vector_type(4), aligned(1)));
    const int64_t length = band->run_steps * sizeof(step), runs = band->runs, *at = band->offsets;
    const uint8_t shift = s->zero_point - s->centre, centre = s->centre;
    for (int64_t r = 0; r < band->rows; r++) {
        const uint8_t *row = band->a + band->places[r];
        uint8_t *to = s->rows + r * s->stride;
        for (int64_t run = 0; run < runs; run++, to += length) {
            const uint8_t *from = row + at[run];
            int64_t k = 0;
            KILN_SCALAR for (; k + BYTE_LANES <= length; k += BYTE_LANES)
                *(unaligned_bytes *)(to + k) = *(const unaligned_bytes *)(from + k) - shift;
            if (k + STAGE_BYTES <= length) {
                *(stage_bytes *)(to + k) = *(const stage_bytes *)(from + k) - shift;
                k += STAGE_BYTES;
            }
            KILN_SCALAR for (; k < length; k += sizeof(step))
                *(step_bytes *)(to + k) = *(const step_bytes *)(from + k) - shift;
        }
        *(unaligned_bytes *)to = centre;
    }
}

/* Exchanges each step with the one `distance` away in its stage. */
KILN_INLINE int_vector partner_steps(int_vector x, int distance) {
    int_vector partners;
    EACH(lane, LANES) partners[lane] = x[lane ^ distance];
    return partners;
}

/* At least an eighth of the sum of the squares that each lane meets in its stage. */
KILN_INLINE unsigned_word_vector stage_squares(byte_lanes sizes) {
    byte_lanes quarters = sizes; /* Rounded up. */
    EACH(i, 2) quarters = X86_BUILTIN(pavgb)(quarters, (byte_lanes)0);
    int_vector x = (int_vector)multiply_bytes((int_vector)sizes, (int_vector)quarters);
    x += partner_steps(x, 1); /* Each word is below 2^15, so none carries. */
    return X86_BUILTIN(pavgw)((unsigned_word_vector)x, (unsigned_word_vector)partner_steps(x, 2));
}

KILN_INLINE int_vector larger_bytes(int_vector a, int_vector b) {
    return (int_vector)__builtin_elementwise_max((byte_lanes)a, (byte_lanes)b);
}

/* Inputs whose zero point is 0 need no `top`: no two products can pass their stage's bound. */
KILN_INLINE void bound_tile(int centred, const short_band *s, int64_t tile, int64_t rows) {
    const byte_lanes centre = s->centre;
    const int32_t highest = 255 - (s->zero_point - s->centre); /* What is above it has wrapped. */
    const uint8_t *first = s->rows + tile * TILE_ROWS * s->stride;
    step *to = (step *)tile_bounds(s, tile);
    for (int64_t stage = 0; stage < s->stages; stage += LANES / STAGE_STEPS, first += BYTE_LANES) {
        unsigned_word_vector squares = 0;
        int_vector top = 0;
        EACH(r, TILE_ROWS) {
            byte_lanes x = *(const byte_lanes *)(first + kiln_min(r, rows - 1) * s->stride);
            if (centred) {
                top = larger_bytes(top, (int_vector)x);
                x = __builtin_elementwise_sub_sat(x, centre) |
                    __builtin_elementwise_sub_sat(centre, x);
            }
            squares = __builtin_elementwise_max(squares, stage_squares(x));
        }
        const int_vector both = (int_vector)squares;
        const int_vector most = __builtin_elementwise_max(both & 0xffff, both >> 16 & 0xffff);
        const vector norms = __builtin_elementwise_sqrt(__builtin_convertvector(8 * most, vector));
        int_vector bounds = __builtin_convertvector(norms, int_vector) + 1;
        if (centred) {
            EACH(i, 2) top = larger_bytes(top, partner_steps(top, 1 << i));
            EACH(i, 2) top = larger_bytes(top, top >> (8 << i));
            top &= 255;
            bounds |= (top | (top > highest)) << 16;
        }
        EACH(i, LANES / STAGE_STEPS) to[stage + i] = bounds[i * STAGE_STEPS];
    }
}

static void integer_short_open(const integer_band *band, char *scratch) {
    const short_band s = short_layout(band, scratch);
    copy_recentred(band, &s);
    for (int64_t tile = 0, rows = band->rows; rows > 0; tile++, rows -= TILE_ROWS) {
        if (s.zero_point)
            bound_tile(1, &s, tile, rows);
        else
            bound_tile(0, &s, tile, rows);
    }
}

/* ---- One panel ---- */

typedef struct {
    short_band band;
    const step_weights *weights;
    const kiln_stage_bounds *bounds;
    int_vector *sums;
    const int_vector *starts; /* For a whole tile. Without them it goes on from its sums. */
    const int8_t *ahead; /* The next panel, of which `pace` bytes are prefetched in each stage. */
    int64_t pace;
} short_pass;

/* Tiles sum the inputs less their zero point. This adds the zero point's own share to `starts`. */
static void sum_weights(const short_pass *p, int_vector starts[TILE_VECTORS]) {
    const step_weights *weights = p->weights;
    panel_words *to = p->band.centre_sums, before = {};
    const word_vector centre = p->band.centre;
    int_vector totals[TILE_VECTORS] = {};
    EACH_VECTOR(v) to[0][v] = 0;
    for (int64_t stage = p->band.stages; stage > 0; stage--, weights += STAGE_STEPS) {
        to++;
        EACH_VECTOR(v) {
            word_vector sum = 0;
            EACH(i, STAGE_STEPS) sum += multiply_bytes(0x01010101, (int_vector)weights[i][v]);
            totals[v] += multiply_words(sum, 1);
            to[0][v] = centre * (before[v] += sum);
        }
    }
    EACH_VECTOR(v) starts[v] += (int32_t)p->band.zero_point * totals[v];
}

__attribute__((noinline)) static void add_stage_in_words(const short_pass *p, int64_t stage,
                                                         int64_t first, int rows, int vectors,
                                                         const int_vector *from) {
    typedef int16_t stage_words __attribute__((ext_vector_type(STAGE_BYTES / 2)));
    const short_band *s = &p->band;
    stage_words a[TILE_ROWS][2];
    for (int r = 0; r < rows; r++) {
        const stage_bytes *row = (const stage_bytes *)(s->rows + (first + r) * s->stride);
        const stage_words x = (stage_words)(row[stage] + (uint8_t)(s->zero_point - s->centre));
        EACH(odd, 2) a[r][odd] = (x >> (int16_t)(8 * odd) & 255) - (int16_t)s->zero_point;
    }
    for (int v = 0; v < vectors; v++) {
        word_vector b[2][STAGE_STEPS];
        EACH(i, STAGE_STEPS) {
            const word_vector both = p->weights[stage * STAGE_STEPS + i][v];
            b[0][i] = both << 8 >> 8, b[1][i] = both >> 8;
        }
        int_vector *to = p->sums + first * vectors;
        KILN_SCALAR for (int r = 0; r < rows; r++) {
            int_vector sums = from[r * vectors + v];
            EACH(odd, 2) EACH(i, STAGE_STEPS) {
                const int_vector left = broadcast_step((uint8_t *)&a[r][odd] + i * sizeof(step));
                sums += multiply_words((word_vector)left, b[odd][i]);
            }
            to[r * vectors + v] = sums;
        }
    }
}

/* Takes a stage's bound from what 16 bits still hold. The result is negative if it may not run. */
KILN_INLINE int room_after(int room, row_bounds a, const kiln_stage_bounds *b, int centred) {
    if (!centred) return room - a.norm * b->one_sided_norm;
    return a.top > b->top ? -1 : room - a.norm * b->norm;
}

KILN_INLINE void run_stage(int rows, int vectors, panel_words *sums, const uint8_t *upper,
                           const uint8_t *lower, int64_t stride, const step_weights *weights) {
    EACH(i, STAGE_STEPS) {
        panel_words b, products;
        EACH(v, vectors) b[v] = weights[i][v];
        EACH(r, rows) {
            const uint8_t *row = (r < 3 ? upper : lower) + r % 3 * stride;
            const int_vector left = broadcast_step(row + i * sizeof(step));
            EACH(v, vectors) products[v] = multiply_bytes(left, (int_vector)b[v]);
            EACH(v, vectors) IN_PLACE(products[v]);
            EACH(v, vectors) sums[r][v] += products[v], IN_PLACE(sums[r][v]);
        }
    }
}

KILN_INLINE void run_short_tile(int rows, int centred, int vectors, short_pass *p, int64_t tile) {
    const short_band *s = &p->band;
    const int64_t first = tile * TILE_ROWS, stride = s->stride, stages = s->stages, pace = p->pace;
    const row_bounds *a = tile_bounds(s, tile);
    const kiln_stage_bounds *b = p->bounds;
    const step_weights *weights = p->weights;
    const uint8_t *upper = s->rows + first * stride, *lower = upper + 3 * stride;
    const int8_t *ahead = p->ahead;
    int_vector *to = p->sums + first * vectors;
    const int_vector *from = p->starts ? p->starts : to;
    for (int64_t stage = 0; stage < stages; from = to) {
        int room = room_after(__INT16_MAX__, a[stage], b + stage, centred);
        if (__builtin_expect(room < 0, 0)) {
            add_stage_in_words(p, stage++, first, rows, vectors, from);
            upper += STAGE_BYTES, lower += STAGE_BYTES, weights += STAGE_STEPS;
            continue;
        }
        panel_words sums[TILE_ROWS];
        EACH(r, rows) EACH(v, vectors) sums[r][v] = centred ? s->centre_sums[stage][v] : 0;
        _Pragma("nounroll") do {
            __asm__("" : "+r"(upper), "+r"(lower)); /* An address reaches three rows from each. */
            __builtin_prefetch(ahead, 0, 2), ahead += pace;
            run_stage(rows, vectors, sums, upper, lower, stride, weights);
            upper += STAGE_BYTES, lower += STAGE_BYTES, weights += STAGE_STEPS;
        } while (++stage < stages && (room = room_after(room, a[stage], b + stage, centred)) >= 0);
        if (centred) EACH(r, rows) EACH(v, vectors) sums[r][v] -= s->centre_sums[stage][v];
        EACH(r, rows) EACH(v, vectors)
            to[r * vectors + v] = from[r * vectors + v] + multiply_words(sums[r][v], 1);
    }
    p->ahead = ahead;
}

/* `starts` are added to the sums if those hold the repeats, and else replace them. */
KILN_INLINE void run_short_tiles(int vectors, short_pass *p, int64_t rows, int has_repeats,
                                 const int_vector *starts) {
    int_vector tile_starts[TILE_ROWS * TILE_VECTORS];
    if (has_repeats) {
        KILN_SCALAR for (int64_t r = 0; r < rows; r++)
            EACH(v, vectors) p->sums[r * vectors + v] += starts[v];
    } else {
        EACH(r, TILE_ROWS) EACH(v, vectors) tile_starts[r * vectors + v] = starts[v];
        p->starts = tile_starts;
    }
    for (int64_t tile = 0; rows > 0; tile++, rows -= TILE_ROWS) {
        if (p->band.zero_point)
            TILE_FOR_ROWS(kiln_min(rows, TILE_ROWS), run_short_tile, 1, vectors, p, tile)
        else
            TILE_FOR_ROWS(kiln_min(rows, TILE_ROWS), run_short_tile, 0, vectors, p, tile)
    }
}

/* Without `starts`, it goes on from the sums. */
static void integer_short_multiply(const integer_band *band, char *scratch, int64_t panel,
                                   const int8_t *weights, const int8_t *next_panel, int vectors,
                                   const int32_t *starts, int32_t *sums) {
    short_pass p = {short_layout(band, scratch), (const step_weights *)weights};
    p.bounds = band->b->stage_bounds + panel * p.band.stages;
    p.sums = (int_vector *)sums, p.ahead = next_panel;
    p.pace = (uint32_t)(STAGE_BYTES * PANEL * TILE_ROWS) / (uint32_t)band->rows + 1;
    int_vector first[TILE_VECTORS] = {};
    if (starts) for (int v = 0; v < vectors; v++) first[v] = ((const unaligned_ints *)starts)[v];
    if (band->zero_point) sum_weights(&p, first);
    if (vectors == 1)
        run_short_tiles(1, &p, band->rows, !starts, first);
    else
        run_short_tiles(TILE_VECTORS, &p, band->rows, !starts, first);
}

#else

#define SHORT_SUMS 0
#define in_stages(band) 0
#define integer_short_takes(band) 0
#define integer_short_bytes(band) 0
#define integer_short_open(band, scratch) (void)0
#define integer_short_multiply(...) (void)0

#endif
