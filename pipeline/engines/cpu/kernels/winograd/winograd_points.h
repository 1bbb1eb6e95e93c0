/* Winograd's one-dimensional transforms, for any even number of points up to MOST_POINTS.
 *
 * The points are 0, then pairs +p and -p, then infinity; a single point leaves its axis as it is.
 * `points` must be a constant, so that every coefficient here folds to a number.
 */
#pragma once

#include "vector.h"

#define MOST_POINTS 8
#define MOST_PAIRS (MOST_POINTS / 2 - 1)

/* Calls `function(points, ...)` with `points` as a constant. */
#define FOR_POINTS(points, function, ...)    \
    switch (points) {                        \
    case 1: function(1, __VA_ARGS__); break; \
    case 4: function(4, __VA_ARGS__); break; \
    case 6: function(6, __VA_ARGS__); break; \
    case 8: function(8, __VA_ARGS__); break; \
    }

/* With these, F(4x4, 3x3) errs by 1.4e-6 of the largest result, and plain sums by 1.2e-6. */
KILN_INLINE float pair_point(int points, int pair) {
    static const float pairs[MOST_PAIRS][MOST_PAIRS] = {{1}, {0.625f, 1.5f}, {0.5f, 1, 2}};
    return pairs[points / 2 - 2][pair];
}

/* Weighs x[0], x[2], ... by the coefficients of the product of (s - p * p) over all pairs but
 * `omitted`. */
KILN_INLINE vector weigh_alternate(int points, int omitted, const vector *x) {
    float coefficients[MOST_PAIRS + 1] = {1}; /* From the highest power down. */
    int degree = 0;
    KILN_UNROLL for (int pair = 0; pair < points / 2 - 1; pair++) {
        float square = pair_point(points, pair) * pair_point(points, pair);
        if (pair == omitted) continue;
        degree++;
        KILN_UNROLL for (int i = MOST_PAIRS; i > 0; i--)
            coefficients[i] -= square * coefficients[i - 1];
    }
    vector sum = x[2 * degree];
    KILN_UNROLL for (int i = 1; i <= MOST_PAIRS; i++)
        if (i <= degree) sum += coefficients[i] * x[2 * (degree - i)];
    return sum;
}

/* From `points` neighbouring inputs to a value for each point. */
KILN_INLINE void winograd_forward(int points, const vector *inputs, vector *values) {
    if (points == 1) {
        values[0] = inputs[0];
        return;
    }
    values[0] = weigh_alternate(points, -1, inputs);
    KILN_UNROLL for (int pair = 0; pair < points / 2 - 1; pair++) {
        vector odd = weigh_alternate(points, pair, inputs + 1);
        vector even = weigh_alternate(points, pair, inputs + 2);
        values[2 * pair + 1] = even + pair_point(points, pair) * odd;
        values[2 * pair + 2] = even - pair_point(points, pair) * odd;
    }
    values[points - 1] = weigh_alternate(points, -1, inputs + 1);
}

/* Evaluates the polynomial whose coefficients are the `count` taps at each point. */
KILN_INLINE void winograd_evaluate(int points, const vector *taps, int count, vector *values) {
    KILN_UNROLL for (int t = 0; t < points; t++)
        if (t < count) values[points - 1] = taps[t];
    if (points == 1) return;
    values[0] = taps[0];
    KILN_UNROLL for (int pair = 0; pair < points / 2 - 1; pair++) {
        float point = pair_point(points, pair), power = 1;
        vector halves[2] = {taps[0], taps[1]};
        KILN_UNROLL for (int t = 2; t < points - 1; t++) {
            if (t % 2 == 0) power *= point * point;
            if (t < count) halves[t % 2] += power * taps[t];
        }
        values[2 * pair + 1] = halves[0] + point * halves[1];
        values[2 * pair + 2] = halves[0] - point * halves[1];
    }
}

/* The product of (s - p * p) over all pairs but `omitted`. */
KILN_INLINE double pair_product(int points, int omitted, double s) {
    double product = 1;
    KILN_UNROLL for (int pair = 0; pair < points / 2 - 1; pair++)
        if (pair != omitted) product *= s - pair_point(points, pair) * pair_point(points, pair);
    return product;
}

/* From a product for each point to output number `output`, a constant, of `outputs`. The
 * denominators of Lagrange's interpolation are here, where they cost next to nothing. */
KILN_INLINE vector winograd_backward(int points, const vector *products, int output, int outputs) {
    if (points == 1) return products[0];
    vector sum = output == outputs - 1 ? products[points - 1] : vector_splat(-0.0f);
    if (output == 0) sum += (float)(1 / pair_product(points, -1, 0)) * products[0];
    KILN_UNROLL for (int pair = 0; pair < points / 2 - 1; pair++) {
        double point = pair_point(points, pair);
        double weight = 1 / (2 * point * point * pair_product(points, pair, point * point));
        KILN_UNROLL for (int i = 0; i < MOST_POINTS; i++)
            if (i < output) weight *= point;
        vector plus = products[2 * pair + 1], minus = products[2 * pair + 2];
        sum += (float)weight * (output % 2 ? plus - minus : plus + minus);
    }
    return sum;
}
