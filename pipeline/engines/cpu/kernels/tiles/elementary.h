/* exp, erf and tanh, written once for floats and for vectors of them. The coefficients are minimax
 * fits. The file that includes this defines:
 *
 *   REAL, WHOLE          the type, and the 32-bit integers of the same shape
 *   CLAMP(x, low, high)  which must pass NaN on
 *   ELEMENTARY(name)     the start of a function's definition
 */

/* Relative error 2e-7; results too small for a normal float are subnormal, as they should be. */
ELEMENTARY(exp)(REAL x) {
    /* Adding this rounds a small float to an integer, which is left in the low bits of the sum. */
    const REAL shift = 0x1.8p23f;
    x = CLAMP(x, -104.0f, 89.0f);
    REAL shifted = x * 1.44269504f + shift;
    REAL n = shifted - shift;
    REAL r = x - n * 0.693359375f; /* log 2 in two parts; this product is exact. */
    r = r + n * 2.12194440e-4f;
    REAL p = 0.00138145467f * r + 0.00836874637f;
    p = ((p * r + 0.0416683908f) * r + 0.166665204f) * r + 0.499999934f;
    p = (p * r + 1.0f) * r + 1.0f;
    /* 2^n may lie outside the normal floats, but its two halves do not. */
    WHOLE power = __builtin_bit_cast(WHOLE, shifted) - __builtin_bit_cast(WHOLE, shift);
    WHOLE half = power >> 1;
    return p * __builtin_bit_cast(REAL, (half + 127) << 23) *
           __builtin_bit_cast(REAL, (power - half + 127) << 23);
}

/* Relative error 5e-7. */
ELEMENTARY(erf)(REAL x) {
    x = CLAMP(x, -4.0f, 4.0f);
    REAL s = x * x;
    REAL p = (2.02590476e-6f * s + 2.84687843e-4f) * s + 0.00380817136f;
    p = ((p * s + 0.052875476f) * s + 0.191550554f) * s + 1.12837914f;
    REAL q = (3.78317732e-5f * s + 0.00117072794f) * s + 0.0150551094f;
    q = ((q * s + 0.114559722f) * s + 0.503089934f) * s + 1.0f;
    return CLAMP(x * p / q, -1.0f, 1.0f);
}

/* Relative error 5e-7. */
ELEMENTARY(tanh)(REAL x) {
    x = CLAMP(x, -10.0f, 10.0f);
    REAL s = x * x;
    REAL p = (1.31775126e-8f * s + 2.04811811e-5f) * s + 0.00348781076f;
    p = (p * s + 0.13374475f) * s + 1.0f;
    REAL q = (7.70404256e-7f * s + 3.27291968e-4f) * s + 0.0258473875f;
    q = (q * s + 0.467077887f) * s + 1.0f;
    return CLAMP(x * p / q, -1.0f, 1.0f);
}

#undef REAL
#undef WHOLE
#undef CLAMP
#undef ELEMENTARY
