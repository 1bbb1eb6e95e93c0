#include "bf16_panels.h"
#include "bf16_gather.h"
#include "panel.h"

_Static_assert(BF16_GROUP * sizeof(bf16) == sizeof(float), "A group is moved as a float");

/* The groups of steps `step` and `step + 1`, for the columns from `column` on. */
KILN_INLINE doubled_halves load_groups(const bf16_matrix *m, int64_t step, int64_t column) {
    typedef uint32_t groups __attribute__((ext_vector_type(BF16_LANES)));
    groups both = 0;
    KILN_UNROLL for (int i = 0; i < BF16_GROUP; i++) {
        if (step + i >= m->depth || column >= m->columns) break;
        const void *from = element_at(m->data, m->narrow, (step + i) * m->stride + column);
        bf16_vector x = load_rounded(from, m->narrow, m->columns - column);
        both |= __builtin_convertvector(x, groups) << 16 * i;
    }
    return (doubled_halves){(doubled)both};
}

void kiln_bf16_pack_by_step(bf16 *panels, const bf16_matrix *matrix) {
    const bf16_matrix m = *matrix;
    const int64_t size = bf16_panel_size(m.depth), padded = kiln_round_up(m.columns, BF16_PANEL);
    for (int64_t step = 0; step < size / BF16_PANEL; step += BF16_GROUP) {
        for (int64_t column = 0; column < padded; column += BF16_LANES) {
            doubled_halves groups = load_groups(&m, step, column);
            KILN_UNROLL for (int i = 0; i < 2; i++) {
                uint64_t at = column + i * LANES;
                float *to = (float *)(panels + at / BF16_PANEL * size + step * BF16_PANEL);
                if (at < padded) vector_store(to + at % BF16_PANEL, groups.halves[i]);
            }
        }
    }
}

void kiln_bf16_pack_by_column(bf16 *panels, const bf16_matrix *m, bf16 *spare) {
    const int64_t stride = bf16_row_stride(m->depth), padded = kiln_round_up(m->depth, BF16_STEP);
    for (int64_t column = 0; column < m->columns; column += BF16_PANEL) {
        int64_t count = kiln_min(BF16_PANEL, m->columns - column);
        const void *from = element_at(m->data, m->narrow, column * m->stride);
        bf16_take_rows(spare, from, m->narrow, m->stride, count, m->depth);
        bf16_clear_rows(spare + count * stride, stride, BF16_PANEL - count, padded);
        kiln_transpose((float *)(panels + column * padded), BF16_PANEL, (const float *)spare,
                       stride / BF16_GROUP, BF16_PANEL, padded / BF16_GROUP);
    }
}
