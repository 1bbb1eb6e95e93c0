/* Chooses a band's method, and has the one that any CPU runs: tiles of sums in vector registers. */
#include "integer_band.h"
#include "integer_amx.h"
#include "integer_arm.h"
#include "integer_short.h"
#include "integer_steps.h"

/* Copies `count` bytes, a constant, as words. */
#define WIDEN(count, to, from)                                                      \
    do {                                                                            \
        typedef uint8_t bytes __attribute__((ext_vector_type(count), aligned(1)));  \
        typedef uint16_t words __attribute__((ext_vector_type(count), aligned(1))); \
        *(words *)(to) = __builtin_convertvector(*(const bytes *)(from), words);    \
    } while (0)

static int in_words(const integer_band *band) {
    return !MAY_DOT && band->b->step_kinds[0] == KILN_WORD_STEPS;
}

/* The steps that a panel holds before its repeats. */
static int64_t stored_steps(const integer_band *band) {
    const int64_t unit = in_stages(band) ? STAGE_STEPS : 2;
    return kiln_round_up(band->runs * band->run_steps, unit) << in_words(band);
}

/* ---- The scratch: each step's offset in a row, and then any copy of the rows ---- */

static int64_t table_bytes(const integer_band *band) {
    return kiln_round_up((stored_steps(band) + 1) * sizeof(int64_t), KILN_ALIGNMENT);
}

static int64_t word_row_bytes(const integer_band *band) {
    return odd_lines(stored_steps(band)) * sizeof(step);
}

int64_t kiln_band_bytes(const integer_band *band) {
    if (IN_PAIRS) return integer_arm_bytes(band);
    const int64_t words = in_words(band) ? band->rows * word_row_bytes(band) : 0;
    return table_bytes(band) + words + integer_amx_bytes(band) + integer_short_bytes(band);
}

static void widen_rows(const integer_band *band, char *copy) {
    const int64_t stride = word_row_bytes(band), length = band->run_steps * sizeof(step);
    const int64_t rows = band->rows, *places = band->places;
    for (int64_t run = 0; run < band->runs; run++) {
        const uint8_t *a = band->a + band->offsets[run];
        for (int64_t r = 0; r < rows; r++) {
            const uint8_t *from = a + places[r];
            uint16_t *to = (uint16_t *)(copy + r * stride) + run * length;
            int64_t k = 0;
            KILN_SCALAR for (; k + 16 <= length; k += 16) WIDEN(16, to + k, from + k);
            if (length & 8) WIDEN(8, to + k, from + k);
            if (length & 4) WIDEN(4, to + length - 4, from + length - 4);
        }
    }
}

void kiln_band_open(integer_band *band) {
    if (IN_PAIRS) return integer_arm_open(band);
    int64_t *table = (int64_t *)band->scratch;
    char *copy = band->scratch + table_bytes(band);
    if (in_words(band)) {
        for (int64_t s = 0, steps = stored_steps(band); s < steps; s++) table[s] = s * sizeof(step);
        widen_rows(band, copy);
        return;
    }
    for (int64_t run = 0, steps = band->run_steps; run < band->runs; run++) {
        const int64_t offset = band->offsets[run];
        for (int64_t s = 0; s < steps; s++) *table++ = offset + s * sizeof(step);
    }
    *table = 0; /* A step that pads the depth has weights of zero, so it may read any other. */
    band->on_tiles = integer_amx_open(band, copy);
    if (integer_short_takes(band)) integer_short_open(band, copy);
}

void kiln_band_close(const integer_band *band) {
    if (band->on_tiles) integer_amx_close();
}

int64_t kiln_band_shares(const integer_band *band, int64_t bands, int64_t threads) {
    /* Small items let a free thread help a slow one, but each must open its band anew. */
    const int copies =
        IN_PAIRS || in_words(band) || integer_amx_takes(band) || integer_short_takes(band);
    int64_t shares = threads == 1 ? 1 : kiln_divide_up(copies ? threads : 4 * threads, bands);
    while (8 * bands * shares < 7 * kiln_round_up(bands * shares, threads)) shares++;
    return shares;
}

/* ---- Tiles ---- */

/* One panel's way over a band. */
typedef struct {
    const uint8_t *a;
    const int64_t *places, *table;
    int64_t rows, word_stride;
    const int8_t *weights, *repeated_weights;
    const int32_t *repeats;
    int64_t steps, repeat_count;
    const int32_t *starts;
    int32_t *sums;
    const int8_t *ahead; /* The next panel, of which `pace` bytes are prefetched in each step. */
    int64_t pace;
} pass;

KILN_INLINE void run_tile(int rows, int kind, int vectors, pass *p, int64_t first) {
    const uint8_t *a[TILE_ROWS];
    tile_sums sums;
    EACH(r, rows) {
        const int64_t row = first + r;
        a[r] = p->a + (kind == KILN_WORD_STEPS ? row * p->word_stride : p->places[row]);
        __asm__("" : "+r"(a[r])); /* Or clang adds the three parts of an address in each step. */
        EACH(v, vectors) sums[r][v] = ((const unaligned_ints *)p->starts)[v];
    }
    const int together = kind == KILN_DOUBLE_STEPS ? 2 : 1;
    const int64_t *offset = p->table, *end = offset + p->steps, pace = together * p->pace;
    const int8_t *b = p->weights, *ahead = p->ahead;
    _Pragma("nounroll") for (; offset < end; offset += together, b += together * step_size(kind)) {
        __builtin_prefetch(ahead, 0, 2), ahead += pace;
        if (kind == KILN_DOUBLE_STEPS)
            run_double_step(rows, vectors, sums, a, offset[0], offset[1], b);
        else
            run_step(kind, rows, vectors, sums, a, *offset, b);
    }
    p->ahead = ahead, b = p->repeated_weights;
    _Pragma("nounroll") for (int64_t i = 0; i < p->repeat_count; i++, b += step_size(kind))
        run_step(kind, rows, vectors, sums, a, p->table[p->repeats[i]], b);
    int_vector *to = (int_vector *)p->sums + first * vectors;
    EACH(r, rows) EACH(v, vectors) to[r * vectors + v] = sums[r][v];
}

KILN_INLINE void run_tiles(int kind, int vectors, pass *p) {
    int64_t row = 0;
    if (kind == DOT_STEPS) { /* Only these wait on the latency of their sums in a short tile. */
        for (int rows; row < p->rows; row += rows) {
            rows = tile_height(p->rows - row);
            TILE_FOR_ROWS(rows, run_tile, kind, vectors, p, row);
        }
        return;
    }
    const int rows = tile_rows(kind);
    for (; row + rows <= p->rows; row += rows) run_tile(rows, kind, vectors, p, row);
    for (; row + 2 <= p->rows; row += 2) run_tile(2, kind, vectors, p, row);
    if (row < p->rows) run_tile(1, kind, vectors, p, row);
}

KILN_INLINE void run_pass(int kind, int vectors, pass *p) {
    if (vectors == 1)
        run_tiles(kind, 1, p);
    else
        run_tiles(kind, TILE_VECTORS, p);
}

static void multiply_in_vectors(const integer_band *band, int kind, int vectors, pass *p) {
    if (HAS_DOTS) {
        run_pass(DOT_STEPS, vectors, p);
    } else if (in_words(band)) {
        p->a = (const uint8_t *)band->scratch + table_bytes(band);
        p->word_stride = word_row_bytes(band);
        run_pass(KILN_WORD_STEPS, vectors, p);
    } else if (kind == KILN_DOUBLE_STEPS) {
        run_pass(KILN_DOUBLE_STEPS, vectors, p);
    } else {
        run_pass(MAY_DOT ? KILN_FULL_STEPS : KILN_BYTE_STEPS, vectors, p);
    }
}

void kiln_band_multiply(const integer_band *band, int64_t panel, int vectors, const int32_t *starts,
                        band_sums *sums) {
    if (IN_PAIRS) return integer_arm_multiply(band, panel, vectors, starts, sums);
    const kiln_integer_matrix *b = band->b;
    const int kind = b->step_kinds[panel];
    const int64_t size = step_size(kind), steps = stored_steps(band);
    const int64_t first = b->repeat_starts[panel];
    pass p = {band->a, band->places, (const int64_t *)band->scratch, band->rows};
    p.weights = b->weights + (panel * steps + first) * size;
    p.repeated_weights = p.weights + steps * size;
    p.repeats = b->repeats + first, p.repeat_count = b->repeat_starts[panel + 1] - first;
    p.steps = band->runs * band->run_steps << in_words(band);
    p.starts = starts, p.sums = sums->at;
    p.ahead = p.repeated_weights + p.repeat_count * size;
    p.pace = (uint32_t)(size * tile_rows(kind)) / (uint32_t)band->rows + 1;
    if (!band->on_tiles && !integer_short_takes(band)) {
        multiply_in_vectors(band, kind, vectors, &p);
        return;
    }
    char *copy = band->scratch + table_bytes(band);
    const int8_t *next_panel = p.ahead;
    p.steps = 0; /* These tiles take the repeats, and the other method goes on from their sums. */
    if (p.repeat_count) multiply_in_vectors(band, kind, vectors, &p), starts = 0;
    if (SHORT_SUMS)
        integer_short_multiply(band, copy, panel, p.weights, next_panel, vectors, starts, sums->at);
    else
        integer_amx_multiply(band, copy, p.weights, next_panel, vectors, starts, sums->at);
}
