#include "bands.h"

#define MOST_IMBALANCE 256.0f /* In energy: it costs four bits. */

typedef float octet __attribute__((ext_vector_type(STEP), aligned(4)));

KILN_INLINE octet octet_load(const float *from) { return *(const octet *)from; }

KILN_INLINE float octet_sum(octet x) {
    return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}

/* A power of two near the row's norm, 0 for a row of zeros, or -1 if it takes no part. */
static float row_scale(const float *a, const float *energies, int64_t depth) {
    octet own[2] = {0, 0}, met[2] = {0, 0};
    for (int64_t k = 0; k < depth; k += 2 * STEP) {
        KILN_UNROLL for (int u = 0; u < 2; u++) {
            octet x = octet_load(a + k + u * STEP), square = x * x;
            own[u] += square;
            met[u] += square * octet_load(energies + k + u * STEP);
        }
    }
    float energy = octet_sum(own[0] + own[1]);
    if (energy == 0) {
        for (int64_t k = 0; k < depth; k++)
            if (a[k] != 0) return -1;
        return 0;
    }
    if (!(energy > 0x1p-80f && energy < 0x1p80f)) return -1;
    if (energy > MOST_IMBALANCE * octet_sum(met[0] + met[1])) return -1;
    int32_t exponent = __builtin_bit_cast(int32_t, energy) >> 23;
    return __builtin_bit_cast(float, (exponent + 128) / 2 << 23);
}

static line describe_line(const plan *p, int64_t band, int64_t place) {
    const kiln_gemm_arguments *g = p->gemm;
    line l = {{-1, -1}, {0, 0}};
    int64_t number = band * (p->tiles * HEIGHT - 1) + place - 1;
    if (place == 0 || number >= p->lines) return l;
    int64_t within = number % p->item_lines << p->strassen;
    for (int half = 0; half <= p->strassen && within + half < p->item_rows; half++) {
        l.rows[half] = number / p->item_lines * p->item_rows + within + half;
        l.scales[half] = row_scale(g->a + l.rows[half] * g->a_stride, g->depth_energies, g->depth);
    }
    return l;
}

/* Packs one chunk of a line. Products lie `stride` apart, in the order of `multiply_chunk`. */
KILN_INLINE void pack_chunk(int strassen, const float *const *rows, const float *factors,
                            int64_t depth, float *to, int64_t stride, int64_t r) {
    const int products = strassen ? 7 : 1;
    octet terms[7] = {0};
    for (int64_t k = 0; k < depth; k += STEP) {
        octet a11 = octet_load(rows[0] + k) * factors[0], operands[7] = {a11};
        if (strassen) {
            octet a12 = octet_load(rows[0] + depth + k) * factors[0];
            octet a21 = octet_load(rows[1] + k) * factors[1];
            octet a22 = octet_load(rows[1] + depth + k) * factors[1];
            operands[1] = a21 + a22;
            operands[2] = operands[1] - a11;
            operands[3] = a22;
            operands[4] = a12;
            operands[5] = a11 - a21;
            operands[6] = a12 - operands[2];
        }
        KILN_UNROLL for (int i = 0; i < products; i++) {
            *(octet *)(to + i * stride + HEADER + k * HEIGHT + r * STEP) = operands[i];
            terms[i] += operands[i] * operands[i].s10325476;
        }
    }
    KILN_UNROLL for (int i = 0; i < products; i++) to[i * stride + r] = -0.5f * octet_sum(terms[i]);
}

void kiln_pack_band_tile(const void *arguments, int64_t item, int32_t thread) {
    static const float zeros[2 * BLOCK_DEPTH];
    const plan *p = arguments;
    const kiln_gemm_arguments *g = p->gemm;
    int64_t band = item / p->tiles, number = item % p->tiles;
    for (int64_t r = 0; r < HEIGHT; r++) {
        line l = describe_line(p, band * p->rounds + p->round, number * HEIGHT + r);
        p->line_table[item * HEIGHT + r] = l;
        float *chunk = p->packed + band * p->band_floats;
        for (int64_t k = 0, depth; k < g->depth; k += depth << p->strassen) {
            depth = kiln_min(p->block_depth, (g->depth - k) >> p->strassen);
            const float *rows[2];
            float factors[2];
            for (int half = 0; half < 2; half++) {
                int takes_part = l.scales[half] > 0;
                rows[half] = takes_part ? g->a + l.rows[half] * g->a_stride + k : zeros;
                factors[half] = takes_part ? 1 / l.scales[half] : 0;
            }
            int64_t floats = HEADER + depth * HEIGHT, stride = p->tiles * floats;
            if (p->strassen)
                pack_chunk(1, rows, factors, depth, chunk + number * floats, stride, r);
            else
                pack_chunk(0, rows, factors, depth, chunk + number * floats, stride, r);
            chunk += (p->strassen ? 7 : 1) * stride;
        }
    }
}
