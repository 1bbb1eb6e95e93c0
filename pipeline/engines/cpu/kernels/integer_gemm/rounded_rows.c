#include "rounded_rows.h"
#include "wide.h"

#define MIXED_VECTORS (MIXED_CHANNELS / LANES)
#define EACH_MIXED(v) KILN_UNROLL for (int v = 0; v < MIXED_VECTORS; v++)

typedef uint8_t vector_bytes __attribute__((ext_vector_type(LANES), aligned(1)));
typedef uint8_t wide_bytes __attribute__((ext_vector_type(WIDE_LANES), aligned(1)));

/* Lanes that lie `distance` apart become their sum and their difference. */
KILN_INLINE vector mix_lanes(vector x, int distance) {
    vector partners, signs;
    KILN_UNROLL for (int lane = 0; lane < LANES; lane++) {
        partners[lane] = x[lane ^ distance];
        signs[lane] = lane & distance ? -1 : 1;
    }
    return x * signs + partners;
}

/* The Hadamard transform of one block. */
KILN_INLINE void mix(vector x[MIXED_VECTORS]) {
    KILN_UNROLL for (int distance = 1; distance < LANES; distance *= 2)
        EACH_MIXED(v) x[v] = mix_lanes(x[v], distance);
    KILN_UNROLL for (int distance = 1; distance < MIXED_VECTORS; distance *= 2) {
        EACH_MIXED(v) {
            if (v & distance) continue;
            const vector difference = x[v] - x[v + distance];
            x[v] += x[v + distance], x[v + distance] = difference;
        }
    }
}

/* Compared by their bits, magnitudes keep their order, and infinity and NaN come last. */
KILN_INLINE int_vector larger_bits(int_vector largest, vector x) {
    return __builtin_elementwise_max(largest, (int_vector)vector_abs(x));
}

/* Returns the largest magnitude that it stores. */
KILN_INLINE float smooth_and_mix(const float *row, const float *factors, const float *shifts,
                                 int64_t depth, float *restrict to) {
    int_vector largest = 0;
    int64_t at = 0;
    for (; at + MIXED_CHANNELS <= depth; at += MIXED_CHANNELS) {
        vector x[MIXED_VECTORS];
        EACH_MIXED(v) {
            const int64_t k = at + v * LANES;
            x[v] = vector_load(row + k) * vector_load(factors + k) + vector_load(shifts + k);
        }
        mix(x);
        EACH_MIXED(v) vector_store(to + at + v * LANES, x[v]), largest = larger_bits(largest, x[v]);
    }
    _Pragma("nounroll") for (; at < depth; at += LANES) {
        const int64_t left = depth - at;
        const vector x = vector_load_first(row + at, left) * vector_load_first(factors + at, left) +
                         vector_load_first(shifts + at, left);
        vector_store(to + at, x), largest = larger_bits(largest, x);
    }
    return __builtin_bit_cast(float, __builtin_reduce_max(largest));
}

float kiln_round_row(const float *row, const float *factors, const float *shifts, int64_t depth,
                     float *floats, uint8_t *codes) {
    const float scale = smooth_and_mix(row, factors, shifts, depth, floats) / 127;
    const float levels = 1 / __builtin_fmaxf(scale, __FLT_MIN__);
    const float shift = ROUNDING_SHIFT + ROW_ZERO_POINT; /* The sum's low byte is the code. */
    int64_t at = 0;
    _Pragma("nounroll") for (; at + WIDE_LANES <= depth; at += WIDE_LANES) {
        const int_wide rounded = (int_wide)(wide_load(floats + at) * levels + shift);
        *(wide_bytes *)(codes + at) = __builtin_convertvector(rounded, wide_bytes);
    }
    _Pragma("nounroll") for (; at < depth; at += LANES) {
        const int_vector rounded = (int_vector)(vector_load(floats + at) * levels + shift);
        *(vector_bytes *)(codes + at) = __builtin_convertvector(rounded, vector_bytes);
    }
    return scale + (scale - scale);
}
