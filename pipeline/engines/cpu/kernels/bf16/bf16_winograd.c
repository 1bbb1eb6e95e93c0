/* A band of patches is transformed in fp32 and rounded, which makes a left operand for each of the
 * 16 points. Each strip of the weights then gives 16 blocks of sums, which are transformed back. */
#include "bf16_winograd.h"
#include "bf16_gather.h"
#include "bf16_threads.h"

#define POINTS 16
#define MOST_PATCHES 64 /* In a band. */
#define MOST_RUN (BLOCK_ROWS / 2) /* Patches whose results are one block. */
#define EACH(i, count) KILN_UNROLL for (int i = 0; i < count; i++)

typedef struct {
    const kiln_bf16_gemm_arguments *a;
    int on_tiles;
    int64_t down, across, patches; /* The last counts those of all the images. */
    int64_t panels, strips, band_patches;
    int64_t stride, point_stride, sums_stride; /* Of the left operands, and from sums to sums. */
    bf16_scratch scratch; /* A thread has the sums of a strip, and holds a band. */
} winograd_plan;

/* Neighbouring patches of one line. `y` and `x` are those of the first one's first result. */
typedef struct {
    int64_t image, y, x, patches;
} patch_run;

KILN_INLINE patch_run find_run(const winograd_plan *p, int64_t patch, int64_t end) {
    int64_t line = patch / p->across, x = patch % p->across;
    int64_t patches = kiln_min(kiln_min(p->across - x, end - patch), MOST_RUN);
    return (patch_run){line / p->down, line % p->down * 2, x * 2, patches};
}

/* ---- Inputs ---- */

/* Transforms one column of a patch. `lines` are null outside the image. */
KILN_INLINE void transform_column(int narrow, const kiln_axis *width, const void *const *lines,
                                  int64_t x, int64_t count, doubled *to) {
    doubled d[4];
    EACH(i, 4) {
        const void *pixel = element_at(lines[i], narrow, x * width->pitch);
        d[i] = lines[i] && axis_holds(width, x) ? load_widened(pixel, narrow, count) : 0;
    }
    to[0] = d[0] - d[2], to[1] = d[1] + d[2], to[2] = d[2] - d[1], to[3] = d[1] - d[3];
}

/* For `count` channels from `channel` on. Each patch shares two columns with the one before. */
KILN_INLINE void transform_run(int narrow, const winograd_plan *p, patch_run run, int64_t channel,
                               int64_t count, bf16 *to) {
    const kiln_window *window = &p->a->window;
    const kiln_axis width = window->width;
    const int64_t stride = p->stride, point_stride = p->point_stride;
    const void *lines[4];
    EACH(i, 4) {
        int64_t y = axis_input(&window->height, run.y, i);
        int64_t start = run.image * window->image_pitch + y * window->height.pitch + channel;
        lines[i] = axis_holds(&window->height, y) ? element_at(p->a->input, narrow, start) : 0;
    }
    doubled c[4][4];
    int64_t x = axis_input(&width, run.x, 0);
    EACH(j, 2) transform_column(narrow, &width, lines, x++, count, c[j + 2]);
    _Pragma("nounroll") for (int64_t n = 0; n < run.patches; n++, to += stride) {
        EACH(j, 2) EACH(i, 4) c[j][i] = c[j + 2][i];
        EACH(j, 2) transform_column(narrow, &width, lines, x++, count, c[j + 2]);
        bf16 *point = to + channel;
        EACH(i, 4) {
            doubled v[] = {c[0][i] - c[2][i], c[1][i] + c[2][i],
                           c[2][i] - c[1][i], c[1][i] - c[3][i]};
            EACH(j, 4) *(bf16_vector *)point = bf16_round(v[j]), point += point_stride;
        }
    }
}

KILN_INLINE void transform_inputs(int narrow, const winograd_plan *p, int64_t patch, int64_t end,
                                  bf16 *to) {
    const int64_t channels = p->a->channels;
    for (patch_run run; patch < end; patch += run.patches, to += run.patches * p->stride) {
        run = find_run(p, patch, end);
        int64_t c = 0;
        for (; c + BF16_LANES <= channels; c += BF16_LANES)
            transform_run(narrow, p, run, c, BF16_LANES, to);
        if (c < channels) transform_run(narrow, p, run, c, channels % BF16_LANES, to);
        c = kiln_round_up(channels, BF16_LANES);
        for (int point = 0; c % BF16_STEP && point < POINTS; point++)
            bf16_pad_rows(to + point * p->point_stride, p->stride, run.patches, c);
    }
}

/* ---- Results ---- */

static void finish_run(const winograd_plan *p, patch_run run, int64_t strip, const float *sums) {
    const kiln_bf16_gemm_arguments *a = p->a;
    const int64_t columns = kiln_min(STRIP_COLUMNS, a->filters - strip * STRIP_COLUMNS);
    const int64_t height = a->window.height.outputs, width = a->window.width.outputs;
    _Alignas(KILN_ALIGNMENT) float lines[2][BF16_MOST_SUMS];
    for (int64_t n = 0, step = p->sums_stride; n < run.patches; n++, sums += STRIP_COLUMNS) {
        _Pragma("nounroll") for (int64_t c = 0; c < columns; c += LANES) {
            vector m[4][2];
            const float *point = sums + c;
            EACH(i, 4) {
                vector s[4];
                EACH(j, 4) s[j] = vector_load(point), point += step;
                m[i][0] = s[0] + s[1] + s[2], m[i][1] = s[1] - s[2] - s[3];
            }
            EACH(j, 2) {
                int64_t at = (2 * n + j) * STRIP_COLUMNS + c;
                vector_store(lines[0] + at, m[0][j] + m[1][j] + m[2][j]);
                vector_store(lines[1] + at, m[1][j] - m[2][j] - m[3][j]);
            }
        }
    }
    for (int64_t i = 0; i < 2 && run.y + i < height; i++) {
        int64_t pixel = (run.image * height + run.y + i) * width + run.x;
        bf16_sums line = {lines[i], STRIP_COLUMNS, pixel, kiln_min(2 * run.patches, width - run.x),
                          strip * STRIP_COLUMNS, columns, .rows_to_next = 2 * width};
        kiln_bf16_finish(&a->output, &line);
    }
}

/* ---- Items: a band and a strip ---- */

static void run_item(const void *arguments, int64_t item, int32_t thread) {
    const winograd_plan *p = arguments;
    const kiln_bf16_gemm_arguments *a = p->a;
    bf16_workspace *own = bf16_workspace_of(p->scratch, thread);
    float *sums = (float *)(own + 1);
    bf16 *left = (bf16 *)(sums + POINTS * p->sums_stride);
    const int64_t band = item / p->strips, strip = item % p->strips;
    const int64_t first = band * p->band_patches;
    const int64_t end = kiln_min(first + p->band_patches, p->patches);
    if (!bf16_holds(own, band)) {
        if (a->input_is_narrow) transform_inputs(1, p, first, end, left);
        else transform_inputs(0, p, first, end, left);
    }
    const int64_t size = bf16_panel_size(a->channels);
    const int64_t panels = kiln_min(STRIP_PANELS, p->panels - strip * STRIP_PANELS);
    bf16_block block = {end - first, panels, a->channels, left, p->stride,
                        a->weights + strip * POINTS * STRIP_PANELS * size, size,
                        sums, STRIP_COLUMNS, .ahead_bytes = panels * size * sizeof(bf16)};
    if (p->on_tiles) amx_begin();
    for (int point = 0; point < POINTS; point++) {
        block.ahead = (const char *)(block.right + panels * size);
        kiln_bf16_multiply(&block, p->on_tiles);
        block.left += p->point_stride, block.right += panels * size, block.sums += p->sums_stride;
    }
    if (p->on_tiles) amx_end();
    patch_run run;
    for (int64_t patch = first; patch < end; patch += run.patches) {
        run = find_run(p, patch, end);
        finish_run(p, run, strip, sums + (patch - first) * STRIP_COLUMNS);
    }
}

kiln_status kiln_bf16_winograd(const kiln_context *context, const kiln_bf16_gemm_arguments *a) {
    if (!window_pixels(&a->window)) return KILN_OK;
    winograd_plan p = {a, kiln_amx_usable(), kiln_divide_up(a->window.height.outputs, 2),
                       kiln_divide_up(a->window.width.outputs, 2)};
    p.patches = a->window.images * p.down * p.across;
    p.panels = kiln_divide_up(a->filters, BF16_PANEL);
    p.strips = kiln_divide_up(p.panels, STRIP_PANELS);
    p.stride = bf16_row_stride(a->channels);
    int64_t most = (a->band_kilobytes << 10) / (POINTS * p.stride * sizeof(bf16));
    most = kiln_min(kiln_max(most, BF16_TILE_ROWS), MOST_PATCHES);
    int64_t bands = kiln_divide_up(p.patches, most), unit = p.on_tiles ? BF16_TILE_ROWS : 1;
    bands = bf16_share_bands(bands, p.strips, p.patches, context->threads);
    p.band_patches = kiln_round_up(kiln_divide_up(p.patches, bands), unit);
    /* Odd numbers of cache lines, so that the points of a patch spread over the cache's sets. */
    p.point_stride = (p.band_patches | 1) * p.stride;
    p.sums_stride = odd_lines(p.band_patches * STRIP_COLUMNS);
    int64_t point_bytes = p.sums_stride * sizeof(float) + p.point_stride * sizeof(bf16);
    p.scratch = bf16_scratch_for(context, sizeof(bf16_workspace) + POINTS * point_bytes);
    if (!p.scratch.memory) return KILN_OUT_OF_MEMORY;
    bf16_parallel_for(context, run_item, &p, kiln_divide_up(p.patches, p.band_patches) * p.strips);
    return KILN_OK;
}
