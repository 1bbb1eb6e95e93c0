#include "strassen_guard.h"

#include "panel.h"

/* The least sum of a result's terms' magnitudes, once the row and the column have norms near 1.
 * On operands built to meet this bound, errors reach 1.2e-5 of the sum. */
#define LEAST_TERMS (1 / 256.0f)
#define LEVELS 6 /* Of magnitude, each half the last. Lower ones could add little to that sum. */
/* Before the work starts, rows are told apart by their first entries and judged by a sample. A
 * whole pass over A would cost a third of what the method saves. */
#define PRINTED_DEPTH 64
#define SAMPLE_PACE 8
#define SURVEYED_ROWS 128 /* In a work item. */
/* A plain row is multiplied twice, and reads the weights again. So one in this many uses up what
 * the others save. */
#define ROWS_PER_PLAIN 16

typedef struct {
    const kiln_gemm_arguments *gemm;
    char *excluded;
    uint64_t *prints; /* Equal for equal rows. */
} survey;

/* ---- One row ---- */

/* It compares bits, which see a subnormal even while those are flushed. */
KILN_INLINE int64_t count_at_least(const float *row, int64_t depth, float level) {
    int_vector counts = 0, bits = (int_vector)vector_splat(level);
    for (int64_t k = 0; k < depth; k += LANES)
        counts -= (int_vector)vector_abs(vector_load(row + k)) >= bits;
    return __builtin_reduce_add(counts);
}

/* At worst, the row's entries above each level meet a column's smallest weights. */
static int has_enough_terms(const kiln_gemm_arguments *g, const float *row, float scale) {
    float level = 1 / __builtin_sqrtf(g->depth), above = 0;
    for (int i = 0; i < LEVELS; i++, level /= 2) {
        int64_t count = count_at_least(row, g->depth, level * scale);
        float weights = g->least_weights[count / KILN_WEIGHTS_PER_BOUND];
        if (above + level * weights >= LEAST_TERMS) return 1;
        above += level / 2 * weights;
    }
    return 0;
}

float kiln_strassen_scale(const kiln_gemm_arguments *g, int64_t number) {
    const float *row = g->a + number * g->a_stride;
    float energy = dot_product(row, row, g->depth);
    if (energy == 0) return count_at_least(row, g->depth, 0x1p-149f) ? PLAIN_ROW : 0;
    if (!(energy > 0x1p-80f && energy < 0x1p80f)) return PLAIN_ROW;
    int32_t exponent = __builtin_bit_cast(int32_t, energy) >> 23;
    float scale = __builtin_bit_cast(float, (exponent + 128) / 2 << 23);
    return has_enough_terms(g, row, scale) ? scale : PLAIN_ROW;
}

/* Adding 0 gives both zeros the same bits. */
KILN_INLINE uint64_t print_row(const float *row) {
    uint64_t print = 0;
    KILN_UNROLL for (int k = 0; k < PRINTED_DEPTH; k++) {
        uint64_t multiplier = 0x9E3779B1u * (2 * k + 1);
        print += multiplier * __builtin_bit_cast(uint32_t, row[k] + 0.0f);
    }
    return print;
}

/* ---- Batch items ---- */

KILN_INLINE int is_sampled(const kiln_gemm_arguments *g, int64_t row) {
    return row % g->item_rows % SAMPLE_PACE == SAMPLE_PACE / 2;
}

static void survey_rows(const void *arguments, int64_t item, int32_t thread) {
    const survey *s = arguments;
    const kiln_gemm_arguments *g = s->gemm;
    for (int64_t r = item * SURVEYED_ROWS; r < kiln_min(g->rows, (item + 1) * SURVEYED_ROWS); r++) {
        s->prints[r] = print_row(g->a + r * g->a_stride);
        s->excluded[r] = is_sampled(g, r) && kiln_strassen_scale(g, r) == PLAIN_ROW;
    }
}

/* Of a hash table for an item's rows, which is then at most half full. */
KILN_INLINE int table_bits(const kiln_gemm_arguments *g) {
    return 65 - __builtin_clzll(g->item_rows);
}

static void exclude_equal_rows(const survey *s, int64_t first, int64_t *table) {
    const int bits = table_bits(s->gemm);
    const uint64_t mask = (1ull << bits) - 1;
    for (uint64_t at = 0; at <= mask; at++) table[at] = -1;
    for (int64_t r = first; r < first + s->gemm->item_rows; r++) {
        uint64_t at = s->prints[r] * 0x9E3779B97F4A7C15 >> (64 - bits); /* Fibonacci hashing. */
        while (table[at] >= 0 && s->prints[table[at]] != s->prints[r]) at = (at + 1) & mask;
        if (table[at] < 0) table[at] = r;
        else s->excluded[r] = s->excluded[table[at]] = 1;
    }
}

static int64_t count_marks(const char *marks, int64_t length) {
    int64_t count = 0;
    for (int64_t i = 0; i < length; i++) count += marks[i];
    return count;
}

int64_t kiln_strassen_exclude_bytes(const kiln_gemm_arguments *g) {
    return g->rows * sizeof(uint64_t) + (sizeof(int64_t) << table_bits(g));
}

int kiln_strassen_exclude(const kiln_context *context, const kiln_gemm_arguments *g, char *excluded,
                          void *scratch) {
    survey s = {g, excluded, scratch};
    kiln_parallel_for(context, survey_rows, &s, kiln_divide_up(g->rows, SURVEYED_ROWS));
    int any = 0;
    for (int64_t first = 0; first < g->rows; first += g->item_rows) {
        int64_t unseen = (SAMPLE_PACE - 1) * count_marks(excluded + first, g->item_rows);
        exclude_equal_rows(&s, first, (int64_t *)(s.prints + g->rows));
        int64_t plain = unseen + count_marks(excluded + first, g->item_rows);
        if (plain <= g->item_rows / ROWS_PER_PLAIN) any = 1;
        else for (int64_t r = 0; r < g->item_rows; r++) excluded[first + r] = 1;
    }
    return any;
}
