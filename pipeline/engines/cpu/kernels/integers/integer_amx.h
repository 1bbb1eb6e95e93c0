/* A band on Intel's tile unit. Only integer_band.c includes this.
 *
 * The rows are copied once, for all panels, as [block of 32 rows][64 bytes of depth][32][64]. The
 * weights are read as the vector tiles have them: a step is one row of two tiles.
 */
#pragma once

#include "amx.h"
#include "integer_band.h"
#include "integers.h"

#define AMX_STEPS 16 /* In a tile. The weights end with as many spare ones, for the last tile. */

#if MAY_HAVE_AMX_TILE

_Static_assert(PANEL == 2 * AMX_ROWS && BAND_ROWS % PANEL == 0, "A band is whole blocks of sums");

enum { BLOCK_ROWS = 2 * AMX_ROWS, BLOCK_BYTES = 2 * AMX_TILE_BYTES };

/* With less than one whole tile, opening the unit and storing the sums cost more than vectors. */
enum { FEWEST_ROWS = AMX_ROWS, FEWEST_STEPS = AMX_STEPS };

static int64_t tiles_deep(const integer_band *band) {
    return kiln_divide_up(band->runs * band->run_steps, AMX_STEPS);
}

static int64_t integer_amx_bytes(const integer_band *band) {
    return kiln_divide_up(band->rows, BLOCK_ROWS) * tiles_deep(band) * BLOCK_BYTES;
}

/* Copies `count` bytes from `offset` in each row to `place` in its depth, within one tile. The
 * first piece of a tile clears the rest of it, since the weights there may be another panel's. */
static void copy_piece(const integer_band *band, char *copy, int64_t offset, int64_t place,
                       int64_t count) {
    const int64_t block = tiles_deep(band) * BLOCK_BYTES, within = place % AMX_ROW_BYTES;
    copy += place / AMX_ROW_BYTES * BLOCK_BYTES + within;
    const uint8_t *a = band->a + offset;
    const int64_t *places = band->places, stored = within ? count : AMX_ROW_BYTES;
    for (int64_t first = 0, rows = band->rows; first < rows; first += BLOCK_ROWS, copy += block) {
        uint8_t *to = (uint8_t *)copy;
        for (int64_t r = first; r < kiln_min(rows, first + BLOCK_ROWS); r++, to += AMX_ROW_BYTES)
            bytes_store_first(to, bytes_load_first(a + places[r], count), stored);
    }
}

static int integer_amx_takes(const integer_band *band) {
    const int is_large = band->rows >= FEWEST_ROWS && band->runs * band->run_steps >= FEWEST_STEPS;
    return is_large && kiln_amx_usable();
}

/* Returns whether the band is to run on tiles. */
static int integer_amx_open(const integer_band *band, char *copy) {
    if (!integer_amx_takes(band)) return 0;
    const int64_t length = 4 * band->run_steps;
    for (int64_t run = 0, place = 0; run < band->runs; run++) {
        for (int64_t done = 0, count; done < length; done += count, place += count) {
            count = kiln_min(length - done, AMX_ROW_BYTES - place % AMX_ROW_BYTES);
            copy_piece(band, copy, band->offsets[run] + done, place, count);
        }
    }
    amx_begin();
    return 1;
}

static void integer_amx_close(void) { amx_end(); }

/* The block of amx.h, which may lack its right columns or its lower rows. While the tiles work,
 * the vector unit fetches `lines` cache lines of the next panel in each step. */
KILN_INLINE void multiply_block(int right, int lower, const char *a, const int8_t *b, int64_t deep,
                                const int8_t *ahead, int64_t lines, const int32_t *starts,
                                int32_t *sums) {
    const int64_t width = right ? PANEL : AMX_ROWS;
    const int32_t *upper_starts = starts ? starts : sums;
    const int32_t *lower_starts = starts ? starts : sums + AMX_ROWS * width;
    const int64_t stride = starts ? 0 : 4 * width;
    amx_load(0, upper_starts, stride);
    if (right) amx_load(1, upper_starts + AMX_ROWS, stride);
    if (lower) amx_load(2, lower_starts, stride);
    if (lower && right) amx_load(3, lower_starts + AMX_ROWS, stride);
    for (int64_t s = 0; s < deep; s++, a += BLOCK_BYTES, b += BLOCK_BYTES) {
        amx_stream(4, a, AMX_ROW_BYTES);
        amx_load(6, b, 4 * PANEL);
        amx_dot_bytes(0, 4, 6);
        if (right) amx_load(7, b + AMX_ROW_BYTES, 4 * PANEL);
        if (right) amx_dot_bytes(1, 4, 7);
        if (lower) amx_stream(5, a + AMX_TILE_BYTES, AMX_ROW_BYTES);
        if (lower) amx_dot_bytes(2, 5, 6);
        if (lower && right) amx_dot_bytes(3, 5, 7);
        KILN_SCALAR for (int64_t i = 0; i < lines; i++, ahead += LINE_BYTES)
            __builtin_prefetch(ahead, 0, 2);
    }
    amx_store(0, sums, 4 * width);
    if (right) amx_store(1, sums + AMX_ROWS, 4 * width);
    if (lower) amx_store(2, sums + AMX_ROWS * width, 4 * width);
    if (lower && right) amx_store(3, sums + AMX_ROWS * width + AMX_ROWS, 4 * width);
}

/* Takes all the steps of a panel but its repeats. Without `starts`, it adds to the sums. */
static void integer_amx_multiply(const integer_band *band, const char *copy, const int8_t *weights,
                                 const int8_t *ahead, int vectors, const int32_t *starts,
                                 int32_t *sums) {
    const int64_t deep = tiles_deep(band), blocks = kiln_divide_up(band->rows, BLOCK_ROWS);
    const int64_t lines = kiln_divide_up(BLOCK_BYTES / LINE_BYTES, blocks);
    for (int64_t block = 0; block < blocks; block++, ahead += deep * lines * LINE_BYTES) {
        multiply_block(vectors > 1, band->rows - block * BLOCK_ROWS > AMX_ROWS,
                       copy + block * deep * BLOCK_BYTES, weights, deep, ahead, lines, starts,
                       sums + block * BLOCK_ROWS * vectors * LANES);
    }
}

#else

#define integer_amx_bytes(band) 0
#define integer_amx_takes(band) 0
#define integer_amx_open(band, copy) 0
#define integer_amx_close() (void)0
#define integer_amx_multiply(...) (void)0

#endif
