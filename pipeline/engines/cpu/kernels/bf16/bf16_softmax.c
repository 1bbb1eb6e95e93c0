#include "bf16_softmax.h"

#define LOWEST -0x1.fffffep127f

typedef uint8_t byte_vector __attribute__((ext_vector_type(LANES), aligned(1)));

/* One query's. */
typedef struct {
    const uint8_t *keep;
    const float *bias;
    int_vector inverted;
    float fill;
} row_masks;

KILN_INLINE row_masks masks_of(const score_rows *s, int64_t row) {
    const kiln_attention_arguments *a = s->a;
    return (row_masks){s->keep ? s->keep + row * a->keep_strides.row : 0,
                       s->bias ? s->bias + row * a->bias_strides.row : 0,
                       -a->keep_is_inverted, a->fill};
}

/* Masks the scores of the keys from `key` on. Lanes from `count` on become minus infinity. */
KILN_INLINE vector masked(const row_masks *m, vector x, int64_t key, int64_t count) {
    if (m->keep) {
        lane_set lanes = __builtin_convertvector(first_lanes(count), lane_set);
        byte_vector keep = count >= LANES ? *(const byte_vector *)(m->keep + key)
                                          : __builtin_masked_load(lanes, m->keep + key, (byte_vector)0);
        int_vector dropped = __builtin_convertvector(keep, int_vector) == 0;
        x = vector_select(dropped ^ m->inverted, m->fill, x);
    }
    if (m->bias) x += vector_load_first(m->bias + key, count);
    return count >= LANES ? x : vector_select(first_lanes(count), x, -KILN_INFINITY);
}

int64_t kiln_bf16_unmasked_keys(const score_rows *s) {
    const kiln_attention_arguments *a = s->a;
    if (!s->keep && !s->bias) return a->keys;
    const int varies = (s->keep && a->keep_strides.row) || (s->bias && a->bias_strides.row);
    int64_t end = 0;
    /* Under a causal mask the last row sees most, so the others are settled at once. */
    for (int64_t row = varies ? s->count - 1 : 0; row >= 0 && end < a->keys; row--) {
        const row_masks masks = masks_of(s, row);
        for (int64_t key = (a->keys - 1) & -LANES; key >= end; key -= LANES)
            if (vector_any(~(masked(&masks, 0, key, a->keys - key) < HIDDEN))) end = key + LANES;
    }
    return kiln_min(a->keys, kiln_round_up(end, BF16_STEP));
}

/* Scales and masks a row in place, fills its last wide vector, and returns the largest score. */
KILN_INLINE float mask_row(row_masks masks, float *scores, int64_t keys, float scale) {
    wide_parts largest = {LOWEST};
    int64_t key = 0;
    for (; key + WIDE_LANES <= keys; key += WIDE_LANES) {
        EACH_PART(i) {
            float *at = scores + key + i * LANES;
            vector x = masked(&masks, vector_load(at) * scale, key + i * LANES, LANES);
            vector_store(at, x);
            largest.parts[i] = vector_max(x, largest.parts[i]);
        }
    }
    _Pragma("nounroll") for (; key < kiln_round_up(keys, WIDE_LANES); key += LANES) {
        vector x = -KILN_INFINITY;
        if (key < keys) x = masked(&masks, vector_load(scores + key) * scale, key, keys - key);
        vector_store(scores + key, x);
        largest.parts[0] = vector_max(x, largest.parts[0]);
    }
    vector *parts = largest.parts;
    return vector_largest(vector_max(vector_max(parts[0], parts[1]), vector_max(parts[2], parts[3])));
}

/* Returns the sum of the weights. */
KILN_INLINE float weigh_row(const float *scores, int64_t keys, float largest, bf16 *weights) {
    vector totals[2] = {0, 0};
    for (int64_t key = 0; key < kiln_round_up(keys, BF16_STEP); key += WIDE_LANES) {
        union { wide whole; vector parts[4]; doubled halves[2]; } x = {-KILN_INFINITY};
        if (key < keys) x.whole = wide_load(scores + key) - largest;
        x.whole = wide_quick_exp(x.whole);
        KILN_UNROLL for (int i = 0; i < 2; i++) {
            totals[i] += x.parts[2 * i] + x.parts[2 * i + 1];
            *(bf16_vector *)(weights + key + i * BF16_LANES) = bf16_round(x.halves[i]);
        }
    }
    return vector_sum(totals[0] + totals[1]);
}

int kiln_bf16_softmax(const score_rows *s, int64_t keys, bf16 *weights, int64_t weights_stride,
                      float *inverses) {
    const kiln_attention_arguments *a = s->a;
    /* All the rows take each pass in turn, so that their long reductions overlap. */
    float *largest = inverses;
    for (int64_t row = 0; row < s->count; row++) {
        float *scores = s->scores + row * s->stride;
        row_masks masks = masks_of(s, row);
        if (s->keep || s->bias) largest[row] = mask_row(masks, scores, keys, a->scale);
        else largest[row] = mask_row((row_masks){0}, scores, keys, a->scale);
    }
    int all_visible = 1;
    for (int64_t row = 0; row < s->count; row++, weights += weights_stride) {
        all_visible &= largest[row] >= VISIBLE;
        float total = weigh_row(s->scores + row * s->stride, keys, largest[row], weights);
        inverses[row] = 1.0f / total;
        if (total > 0 || (!a->nan_weighs_nothing && keys)) continue;
        KILN_SCALAR for (int64_t key = 0; key < kiln_round_up(keys, BF16_STEP); key++) weights[key] = 0;
        inverses[row] = 0;
    }
    return all_visible;
}
