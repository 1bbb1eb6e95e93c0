/* Products of floats on the tile unit, which multiplies only bfloat16.
 *
 * A float is exactly the sum of three bfloat16 parts. Of the nine products of two floats' parts,
 * the six largest are as accurate as fp32. Two parts and three products give `bf16x3`.
 *
 * A step is 32 terms. A split operand is `[step][part][2 tiles]`, for 32 rows or for one panel.
 * The unit takes terms in pairs, and here term k goes with term k + 16, which needs no shuffle.
 * `parts` must be a constant wherever these functions are inlined.
 */
#pragma once

#include "amx.h"
#include "tile.h"

enum { SPLIT_STEP = 32, SPLIT_ROWS = 32, PART_BYTES = 2 * AMX_TILE_BYTES };

/* Times, where the vector kernels take 1 for a step of 32 rows and a panel. They are fitted to
 * bare products on Emerald Rapids: six took 0.52 at 128 x 768 x 3072, 0.76 at 3136 x 64 x 256, and
 * 1.06 with 32 rows, too few to hide the panels' splitting; three took 0.32. */
KILN_INLINE float step_cost(int parts) { return parts == 2 ? 0.32f : 0.5f; }
#define LEAST_PANEL_COST 1.06f /* For a step of three parts. */
#define STORE_COST 0.6f        /* To store a block and finish it. */
#define WORTHWHILE 0.85f       /* The unit's rate swings, so a near thing goes to the vectors. */

/* To gather a step of one operand and split it into the second-level cache. It and STORE_COST fit
 * seven layers' times on Zen 5, with the tile instructions left out. */
KILN_INLINE float splitting_cost(int parts) { return 0.3f * parts; }

#if MAY_HAVE_AMX_TILE

_Static_assert(LANES == AMX_ROWS && PANEL == 2 * LANES, "A panel is two tiles wide");

/* Calls `function(parts, ...)` with `parts` as a constant. */
#define FOR_PARTS(parts, function, ...) \
    ((parts) == 2 ? function(2, __VA_ARGS__) : function(3, __VA_ARGS__))

typedef uint32_t bit_vector __attribute__((ext_vector_type(LANES)));

/* ---- The range of the operands ---- */

/* Each lane's least and greatest magnitude, as a float's bits shifted left by one. The least is
 * kept less one, so that zeros wrap around and do not count. */
typedef struct {
    bit_vector least, greatest;
} magnitudes;

#define NO_MAGNITUDES ((magnitudes){~0u, 0})
#define MAGNITUDE(x) (__builtin_bit_cast(uint32_t, (float)(x)) << 1)

/* The unit drops whatever is below 2^-126. No product of the parts of floats this large is. */
#define LEAST_ORDINARY 0x1p-40f

KILN_INLINE void note_magnitude(magnitudes *seen, vector x) {
    bit_vector bits = (bit_vector)x << 1;
    seen->least = __builtin_elementwise_min(seen->least, bits - 1);
    seen->greatest = __builtin_elementwise_max(seen->greatest, bits);
}

KILN_INLINE int_vector holds_tiny(magnitudes m) { return m.least < MAGNITUDE(LEAST_ORDINARY); }

KILN_INLINE magnitudes across_lanes(magnitudes m) {
    return (magnitudes){__builtin_reduce_min(m.least), __builtin_reduce_max(m.greatest)};
}

/* ---- Splitting ---- */

/* Takes the next part off a float, and returns it in the upper halves of the lanes.
 *
 * Three parts are cut, so they have the float's sign and a sum of positive terms stays positive.
 * Two are rounded. Either way, infinity and NaN leave a part that is NaN. */
KILN_INLINE bit_vector take_part(int parts, int part, vector *rest) {
    bit_vector bits = (bit_vector)*rest;
    if (parts == 2) bits = part == 0 || *rest == *rest ? bits + 0x8000 : bits;
    bits &= 0xFFFF0000;
    *rest -= (vector)bits;
    return bits;
}

/* Writes one row of a tile of each part. `seen` may be null. */
KILN_INLINE void split_pair(int parts, vector first, vector second, char *to, magnitudes *seen) {
    if (seen) note_magnitude(seen, first), note_magnitude(seen, second);
    KILN_UNROLL for (int part = 0; part < parts; part++) {
        bit_vector low = take_part(parts, part, &first), high = take_part(parts, part, &second);
        *(bit_vector *)(to + part * PART_BYTES) = low >> 16 | high;
    }
}

/* Splits row number `row` of a left operand, and pads it with zeros to whole steps. */
KILN_INLINE void split_row(int parts, const float *from, int64_t depth, char *operand, int64_t row,
                           magnitudes *seen) {
    int64_t step_bytes = parts * PART_BYTES;
    char *to = operand + row / SPLIT_ROWS * kiln_divide_up(depth, SPLIT_STEP) * step_bytes +
               row % SPLIT_ROWS * AMX_ROW_BYTES;
    _Pragma("nounroll") for (; depth >= SPLIT_STEP; depth -= SPLIT_STEP) {
        split_pair(parts, vector_load(from), vector_load(from + LANES), to, seen);
        from += SPLIT_STEP, to += step_bytes;
    }
    if (depth)
        split_pair(parts, vector_load_masked(from, depth),
                   vector_load_masked(from + LANES, depth - LANES), to, seen);
}

/* Splits a panel of floats, `[depth][PANEL]`, a few pairs of its rows at a time. */
typedef struct {
    const float *from;
    int64_t depth;
    char *to;
    uint64_t done;       /* Pairs. */
    int64_t turns, owed; /* It does the pairs of a step in every `turns` turns. */
} panel_splitter;

/* Unless `whole`, the pair's rows may lie past the depth, and are then zeros. */
KILN_INLINE void split_next_pair(int parts, int whole, panel_splitter *s, magnitudes *seen) {
    int64_t step = s->done / AMX_ROWS, line = s->done % AMX_ROWS, k = step * SPLIT_STEP + line;
    const float *from = s->from + k * PANEL;
    char *to = s->to + step * parts * PART_BYTES + line * AMX_ROW_BYTES;
    EACH_VECTOR(v) {
        const float *first = from + v * LANES, *second = first + AMX_ROWS * PANEL;
        __builtin_prefetch(first + SPLIT_STEP * PANEL, 0, 2);
        __builtin_prefetch(second + SPLIT_STEP * PANEL, 0, 2);
        split_pair(parts, whole || k < s->depth ? vector_load(first) : 0,
                   whole || k + AMX_ROWS < s->depth ? vector_load(second) : 0,
                   to + v * AMX_TILE_BYTES, seen);
    }
    s->done++;
}

KILN_INLINE void split_in_turn(int parts, panel_splitter *s, magnitudes *seen) {
    uint64_t pairs = (uint64_t)s->depth / SPLIT_STEP * AMX_ROWS;
    _Pragma("nounroll") for (s->owed += AMX_ROWS; s->owed >= s->turns && s->done < pairs;) {
        split_next_pair(parts, 1, s, seen);
        s->owed -= s->turns;
    }
}

KILN_INLINE void split_the_rest(int parts, panel_splitter *s, magnitudes *seen) {
    uint64_t pairs = kiln_divide_up(s->depth, SPLIT_STEP) * AMX_ROWS;
    _Pragma("nounroll") while (s->done < pairs) split_next_pair(parts, 0, s, seen);
}

/* ---- Multiplying ---- */

KILN_INLINE int part_products(int parts) { return parts * (parts + 1) / 2; }

/* These two follow `amx_step_block`, and keep the other operand's tiles. */
KILN_INLINE void multiply_new_rows(const char *rows) {
    amx_stream(4, rows, AMX_ROW_BYTES);
    amx_dot_bf16(0, 4, 6);
    amx_dot_bf16(1, 4, 7);
    amx_stream(5, rows + AMX_TILE_BYTES, AMX_ROW_BYTES);
    amx_dot_bf16(2, 5, 6);
    amx_dot_bf16(3, 5, 7);
}

KILN_INLINE void multiply_new_columns(const char *columns) {
    amx_load(6, columns, AMX_ROW_BYTES);
    amx_dot_bf16(0, 4, 6);
    amx_dot_bf16(2, 5, 6);
    amx_load(7, columns + AMX_TILE_BYTES, AMX_ROW_BYTES);
    amx_dot_bf16(1, 4, 7);
    amx_dot_bf16(3, 5, 7);
}

/* Stores the 32 x PANEL sums of two split operands. While the tiles work, the vector unit splits
 * the `next` panel, unless that is null: it gets a turn after each product of parts. */
KILN_INLINE void multiply_split(int parts, const char *rows, const char *columns, int64_t steps,
                                float *sums, panel_splitter *next, magnitudes *seen) {
    /* The parts of the rows and of the columns, in an order that changes one at a time. */
    const int orders[2][6][2] = {{{1, 0}, {0, 0}, {0, 1}},
                                 {{2, 0}, {1, 0}, {1, 1}, {0, 1}, {0, 2}, {0, 0}}};
    const int(*order)[2] = orders[parts - 2];
    amx_zero_block();
    _Pragma("nounroll") for (; steps > 0; steps--) {
        KILN_UNROLL for (int i = 0; i < part_products(parts); i++) {
            const char *a = rows + order[i][0] * PART_BYTES;
            const char *b = columns + order[i][1] * PART_BYTES;
            if (i == 0) amx_step_block(amx_dot_bf16, amx_stream, a, AMX_ROW_BYTES, b);
            else if (order[i][0] != order[i - 1][0]) multiply_new_rows(a);
            else multiply_new_columns(b);
            if (next) split_in_turn(parts, next, seen);
        }
        rows += parts * PART_BYTES, columns += parts * PART_BYTES;
    }
    amx_move_block(amx_store, sums, PANEL);
}

#endif
