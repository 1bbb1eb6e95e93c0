/* A length that has only small factors is split by them, in Stockham's order, which needs no
 * permutation. Any other becomes a convolution of such a length, by Bluestein's identity
 * 2jk = j^2 + k^2 - (k - j)^2. Several rows go through together, one in each lane. */
#include "fourier.h"

enum { ROWS = 4, LARGEST_RADIX = 13 };

typedef double lanes __attribute__((ext_vector_type(ROWS)));
typedef struct {
    lanes re, im;
} bundle;
typedef struct {
    double re, im;
} number;

typedef struct {
    const kiln_fourier_arguments *arguments;
    int64_t size; /* Of the transforms that are computed. */
    number *roots;
    number *chirp, *filter; /* Null unless the transform is a convolution. */
    bundle *scratch;
} plan;

static inline bundle times(bundle x, number w) {
    return (bundle){x.re * w.re - x.im * w.im, x.re * w.im + x.im * w.re};
}

static inline bundle conjugate(bundle x) { return (bundle){x.re, -x.im}; }

/* exp(-2 pi i power / order). Whole quarter turns are exact. */
static number root_of_unity(int64_t power, int64_t order) {
    double angle = 1.5707963267948966 * (double)(4 * power % order) / (double)order;
    number root = {__builtin_cos(angle), -__builtin_sin(angle)};
    for (int64_t quarters = 4 * power / order; quarters > 0; quarters--)
        root = (number){root.im, -root.re};
    return root;
}

static int has_small_factors(int64_t size) {
    for (int64_t radix = 2; radix <= LARGEST_RADIX; radix++)
        while (size % radix == 0) size /= radix;
    return size == 1;
}

/* Turns `stride` interleaved transforms into `radix` times as many shorter ones. */
static inline __attribute__((always_inline)) void split(const plan *p, const bundle *from,
                                                        bundle *to, int64_t stride, int radix) {
    int64_t step = p->size / radix;
    for (int64_t start = 0; start < step; start += stride)
        for (int k = 0; k < radix; k++)
            for (int64_t n = 0; n < stride; n++) {
                bundle sum = from[start + n];
                for (int j = 1; j < radix; j++) {
                    bundle term = times(from[start + n + j * step], p->roots[j * k % radix * step]);
                    sum = (bundle){sum.re + term.re, sum.im + term.im};
                }
                to[start * radix + k * stride + n] = k ? times(sum, p->roots[start * k]) : sum;
            }
}

static void split_in_two(const plan *p, const bundle *from, bundle *to, int64_t stride) {
    int64_t half = p->size / 2;
    for (int64_t start = 0; start < half; start += stride)
        for (int64_t n = start; n < start + stride; n++) {
            bundle a = from[n], b = from[n + half];
            to[start + n] = (bundle){a.re + b.re, a.im + b.im};
            to[start + n + stride] = times((bundle){a.re - b.re, a.im - b.im}, p->roots[start]);
        }
}

/* `data` is followed by as much spare room. */
static void transform(const plan *p, bundle *data) {
    bundle *from = data, *to = data + p->size;
    int radix = 2;
    for (int64_t stride = 1; stride < p->size; stride *= radix) {
        while (p->size / stride % radix) radix++;
        if (radix == 2) split_in_two(p, from, to, stride);
        else if (radix == 3) split(p, from, to, stride, 3);
        else if (radix == 5) split(p, from, to, stride, 5);
        else split(p, from, to, stride, radix);
        bundle *done = to;
        to = from;
        from = done;
    }
    if (from != data) __builtin_memcpy(data, from, p->size * sizeof *data);
}

static void convolve(const plan *p, bundle *data) {
    int64_t length = p->arguments->length;
    for (int64_t n = 0; n < length; n++) data[n] = times(data[n], p->chirp[n]);
    transform(p, data);
    for (int64_t n = 0; n < p->size; n++) data[n] = conjugate(times(data[n], p->filter[n]));
    transform(p, data);
    for (int64_t n = 0; n < length; n++) data[n] = times(conjugate(data[n]), p->chirp[n]);
}

static void transform_rows(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const kiln_fourier_arguments *a = p->arguments;
    bundle *data = p->scratch + thread * 2 * p->size;
    int64_t first = item * ROWS, rows = a->rows - first < ROWS ? a->rows - first : ROWS;
    __builtin_memset(data, 0, p->size * sizeof *data);
    for (int64_t lane = 0; lane < rows; lane++) {
        const double *signal = a->signal + (first + lane) * a->length * a->parts;
        for (int64_t n = 0; n < a->length; n++)
            for (int64_t part = 0; part < a->parts; part++)
                ((double *)&data[n])[part * ROWS + lane] = signal[n * a->parts + part];
    }
    (p->chirp ? convolve : transform)(p, data);
    for (int64_t lane = 0; lane < rows; lane++) {
        number *spectrum = (number *)a->spectrum + (first + lane) * a->bins;
        for (int64_t n = 0; n < a->bins; n++)
            spectrum[n] = (number){((double *)&data[n].re)[lane], ((double *)&data[n].im)[lane]};
    }
}

static void plan_convolution(plan *p) {
    int64_t length = p->arguments->length;
    bundle *data = p->scratch;
    p->chirp = p->roots + p->size;
    p->filter = p->chirp + p->size;
    __builtin_memset(data, 0, p->size * sizeof *data);
    for (int64_t n = 0, square = 0; n < length; square = (square + 2 * n++ + 1) % (2 * length)) {
        p->chirp[n] = root_of_unity(square, 2 * length);
        data[n] = data[(p->size - n) % p->size] = (bundle){p->chirp[n].re, -p->chirp[n].im};
    }
    transform(p, data);
    for (int64_t n = 0; n < p->size; n++)
        p->filter[n] = (number){data[n].re[0] / p->size, data[n].im[0] / p->size};
}

kiln_status kiln_fourier(const kiln_context *context, const kiln_fourier_arguments *a) {
    if (a->rows == 0 || a->length == 0) return KILN_OK;
    plan p = {a, a->length};
    if (!has_small_factors(a->length))
        for (p.size = 1; p.size < 2 * a->length - 1;) p.size *= 2;
    int64_t bundles = (a->rows > ROWS ? context->threads : 1) * 2 * p.size;
    p.scratch = kiln_scratch(context, bundles * sizeof(bundle) + 3 * p.size * sizeof(number));
    if (!p.scratch) return KILN_OUT_OF_MEMORY;
    p.roots = (number *)(p.scratch + bundles);
    for (int64_t n = 0; n < p.size; n++) p.roots[n] = root_of_unity(n, p.size);
    if (p.size != a->length) plan_convolution(&p);
    kiln_parallel_for(context, transform_rows, &p, (a->rows + ROWS - 1) / ROWS);
    return KILN_OK;
}
