#include "bf16_softmax.h"
#include "bf16_gather.h"

#define LOWEST -0x1.fffffep127f

KILN_INLINE int_vector load_flags(const uint8_t *from, int64_t count) {
    typedef uint8_t flags __attribute__((ext_vector_type(LANES), aligned(1)));
    if (count >= LANES) return __builtin_convertvector(*(const flags *)from, int_vector);
    lane_set lanes = __builtin_convertvector(first_lanes(count), lane_set);
    return __builtin_convertvector(__builtin_masked_load(lanes, from, (flags)0), int_vector);
}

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
        int_vector dropped = load_flags(m->keep + key, count) == 0;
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

/* No lane is NaN. */
KILN_INLINE float wide_largest(wide_parts w) {
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
    vector x = vector_max(vector_max(w.parts[0], w.parts[1]), vector_max(w.parts[2], w.parts[3]));
    return FOLD(LANES, x, LARGER);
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
    return wide_largest(largest);
}

/* The largest product of a row without masks. It fills the last wide vector. */
KILN_INLINE float largest_in_row(float *scores, int64_t keys) {
    for (int64_t key = keys & -LANES; key < kiln_round_up(keys, WIDE_LANES); key += LANES) {
        vector x = vector_load(scores + key);
        vector_store(scores + key, vector_select(first_lanes(keys - key), x, -KILN_INFINITY));
    }
    wide_parts largest = {LOWEST};
    for (int64_t key = 0; key < keys; key += WIDE_LANES)
        EACH_PART(i) {
            largest.parts[i] = vector_max(vector_load(scores + key + i * LANES), largest.parts[i]);
        }
    return wide_largest(largest);
}

/* exp(x * scale), to 3e-6, for a product that is not positive. */
KILN_INLINE wide weight_of(wide x, float scale) {
#if MAY_HAVE_AVX512F
    enum { ROUND_DOWN_QUIETLY = 9, ALL_LANES = 0xFFFF };
    wide_parts power = {x * (scale * 1.44269504f)}, fraction;
    EACH_PART(i) {
        fraction.parts[i] = __builtin_ia32_reduceps512_mask(power.parts[i], ROUND_DOWN_QUIETLY,
                                                            (vector)0, ALL_LANES, CURRENT_ROUNDING);
    }
    wide_parts y = {WIDE_POLYNOMIAL(fraction.whole, 0.01342655f, 0.05224089f, 0.24128268f,
                                    0.69304401f, 1.0f)};
    EACH_PART(i) {
        y.parts[i] = __builtin_ia32_scalefps512_mask(y.parts[i], power.parts[i], (vector)0,
                                                     ALL_LANES, CURRENT_ROUNDING);
    }
    return y.whole;
#else
    return wide_quick_exp(x * scale);
#endif
}

/* Returns the sum of the weights. */
KILN_INLINE float weigh_row(const float *scores, int64_t keys, float largest, float scale,
                            bf16 *weights) {
    vector totals[2] = {0, 0};
    int64_t key = 0;
    for (; key < keys; key += WIDE_LANES) {
        union { wide whole; vector parts[4]; doubled halves[2]; } x;
        x.whole = weight_of(wide_load(scores + key) - largest, scale);
        KILN_UNROLL for (int i = 0; i < 2; i++) {
            totals[i] += x.parts[2 * i] + x.parts[2 * i + 1];
            *(bf16_vector *)(weights + key + i * BF16_LANES) = bf16_round(x.halves[i]);
        }
    }
    if (WIDE_LANES < BF16_STEP) bf16_pad_rows(weights, 0, 1, key);
    return vector_sum(totals[0] + totals[1]);
}

int kiln_bf16_softmax(const score_rows *s, int64_t keys, bf16 *weights, int64_t weights_stride,
                      float *inverses) {
    const kiln_attention_arguments *a = s->a;
    const int is_plain = !s->keep && !s->bias && a->scale > 0; /* Then it is scaled later. */
    float largest = 0, next = 0;
    int all_visible = 1;
    /* A row's largest score is found a turn early, so that nothing waits on that reduction. */
    for (int64_t row = -1; row < s->count; row++, largest = next) {
        float *scores = s->scores + (row + 1) * s->stride;
        if (row + 1 < s->count) {
            next = is_plain ? largest_in_row(scores, keys)
                            : mask_row(masks_of(s, row + 1), scores, keys, a->scale);
        }
        if (row < 0) continue;
        all_visible &= largest >= VISIBLE;
        bf16 *own = weights + row * weights_stride;
        float total = weigh_row(scores - s->stride, keys, largest, is_plain ? a->scale : 1, own);
        int discards = !(total > 0) && (a->nan_weighs_nothing || !keys);
        if (discards) bf16_clear_rows(own, 0, 1, keys);
        inverses[row] = discards ? 0 : 1 / total;
    }
    return all_visible;
}
