#include "roi_align.h"

/* One side of a bin. Of its `count` samples, only `first` to `end` can meet the image. */
typedef struct {
    float start, size;
    int64_t count, first, end;
} side;

/* The two pixels that a sample lies between. */
typedef struct {
    int64_t at[2];
    float weight[2];
} neighbours;

static side side_of(float start, float size, int64_t bin, int64_t bins, int64_t samples,
                    int64_t pixels) {
#pragma clang fp contract(off)
    side s = {start + bin * (size / bins), size / bins};
    s.end = s.count = samples > 0 ? samples : (int64_t)__builtin_ceilf(s.size);
    if (samples <= 0 && s.count > 2 * pixels + 8) { /* A vast region must not take a vast time. */
        double step = (double)s.size / s.count;
        int64_t first = (-2.0 - s.start) / step - 1, end = (pixels + 1.0 - s.start) / step + 1;
        s.first = first > 0 ? first : 0;
        s.end = end < s.count ? end : s.count;
    }
    return s;
}

/* Returns 0 if the sample is more than a pixel outside the image, and so counts as zero. */
static inline int locate(side s, int64_t sample, int64_t pixels, neighbours *found) {
    float place = s.start + (sample + 0.5f) * s.size / s.count;
    if (!(place >= -1 && place <= pixels) || pixels == 0) return 0;
    place = place < 0 ? 0 : place;
    int64_t low = (int64_t)place < pixels - 1 ? (int64_t)place : pixels - 1;
    float beyond = low < pixels - 1 ? place - low : 0;
    *found = (neighbours){{low, low + (low < pixels - 1)}, {1 - beyond, beyond}};
    return 1;
}

/* As in ONNX's reference, the maximum is that of the four weighted pixels, and not of their sum. */
static inline void pool_sample(const kiln_roi_align_arguments *a, const float *image, neighbours y,
                               neighbours x, float *restrict pooled) {
    const float *pixel[4];
    float weight[4];
    for (int n = 0; n < 4; n++) {
        pixel[n] = image + (y.at[n / 2] * a->width + x.at[n % 2]) * a->channels;
        weight[n] = y.weight[n / 2] * x.weight[n % 2];
    }
    if (a->takes_maximum) {
        for (int64_t c = 0; c < a->channels; c++)
            for (int n = 0; n < 4; n++) {
                float term = weight[n] * pixel[n][c];
                pooled[c] = term > pooled[c] ? term : pooled[c];
            }
        return;
    }
    for (int64_t c = 0; c < a->channels; c++)
        pooled[c] += weight[0] * pixel[0][c] + weight[1] * pixel[1][c] + weight[2] * pixel[2][c] +
                     weight[3] * pixel[3][c];
}

static void pool_bin(const kiln_roi_align_arguments *a, const float *image, side down, side across,
                     float *restrict pooled) {
    for (int64_t c = 0; c < a->channels; c++) pooled[c] = a->takes_maximum ? -__builtin_inff() : 0;
    int64_t met = 0;
    neighbours y, x;
    for (int64_t i = down.first; i < down.end; i++)
        for (int64_t j = across.first; j < across.end; j++)
            if (locate(down, i, a->height, &y) && locate(across, j, a->width, &x)) {
                pool_sample(a, image, y, x, pooled);
                met++;
            }
    float count = (float)down.count * across.count;
    if (!a->takes_maximum && met)
        for (int64_t c = 0; c < a->channels; c++) pooled[c] /= count;
    if (a->takes_maximum && (met < count || !met))
        for (int64_t c = 0; c < a->channels; c++) pooled[c] = pooled[c] > 0 ? pooled[c] : 0;
}

static void pool_row(const void *arguments, int64_t item, int32_t thread) {
    const kiln_roi_align_arguments *a = arguments;
    int64_t region = item / a->rows;
    const float *start = a->starts + 2 * region, *size = a->sizes + 2 * region;
    const float *image = a->images + a->image_numbers[region] * a->height * a->width * a->channels;
    side down = side_of(start[1], size[1], item % a->rows, a->rows, a->samples, a->height);
    for (int64_t column = 0; column < a->columns; column++) {
        side across = side_of(start[0], size[0], column, a->columns, a->samples, a->width);
        pool_bin(a, image, down, across, a->pooled + (item * a->columns + column) * a->channels);
    }
}

kiln_status kiln_roi_align(const kiln_context *context, const kiln_roi_align_arguments *a) {
    kiln_parallel_for(context, pool_row, a, a->regions * a->rows);
    return KILN_OK;
}
