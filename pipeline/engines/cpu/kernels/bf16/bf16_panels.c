#include "bf16_panels.h"
#include "bf16_gather.h"
#include "panel.h"

typedef unsigned _BitInt(16 * BF16_GROUP) group; /* It moves as one integer. */
typedef group groups __attribute__((ext_vector_type(BF16_LANES)));
typedef group half_of_groups __attribute__((ext_vector_type(LANES), aligned(4)));

/* The groups that start at `step`, for the columns from `column` on. */
KILN_INLINE groups load_groups(const bf16_matrix *m, int64_t step, int64_t column) {
    groups both = 0;
    KILN_UNROLL for (int i = 0; i < BF16_GROUP; i++) {
        if (step + i >= m->depth || column >= m->columns) break;
        const void *from = element_at(m->data, m->narrow, (step + i) * m->stride + column);
        bf16_vector x = load_rounded(from, m->narrow, m->columns - column);
        both |= __builtin_convertvector(x, groups) << (group)(16 * i);
    }
    return both;
}

void kiln_bf16_pack_by_step(bf16 *panels, const bf16_matrix *matrix) {
    const bf16_matrix m = *matrix;
    const int64_t size = bf16_panel_size(m.depth), padded = kiln_round_up(m.columns, BF16_PANEL);
    for (int64_t step = 0; step < size / BF16_PANEL; step += BF16_GROUP) {
        for (int64_t column = 0; column < padded; column += BF16_LANES) {
            const groups both = load_groups(&m, step, column);
            KILN_UNROLL for (int i = 0; i < 2; i++) {
                uint64_t at = column + i * LANES;
                group *to = (group *)(panels + at / BF16_PANEL * size + step * BF16_PANEL);
                if (at < padded) *(half_of_groups *)(to + at % BF16_PANEL) = i ? both.hi : both.lo;
            }
        }
    }
}

/* Turns BF16_PANEL rows of `count` groups into as many columns. */
KILN_INLINE void transpose_groups(group *to, const group *from, int64_t stride, int64_t count) {
    if (sizeof(group) == sizeof(float))
        return kiln_transpose((float *)to, BF16_PANEL, (const float *)from, stride, BF16_PANEL,
                              count);
    KILN_SCALAR for (int64_t k = 0; k < count; k++)
        KILN_UNROLL for (int r = 0; r < BF16_PANEL; r++) *to++ = from[r * stride + k];
}

void kiln_bf16_pack_by_column(bf16 *panels, const bf16_matrix *m, bf16 *spare) {
    const int64_t stride = bf16_row_stride(m->depth), padded = kiln_round_up(m->depth, BF16_STEP);
    for (int64_t column = 0; column < m->columns; column += BF16_PANEL) {
        int64_t count = kiln_min(BF16_PANEL, m->columns - column);
        const void *from = element_at(m->data, m->narrow, column * m->stride);
        bf16_take_rows(spare, from, m->narrow, m->stride, count, m->depth);
        bf16_clear_rows(spare + count * stride, stride, BF16_PANEL - count, padded);
        transpose_groups((group *)(panels + column * padded), (const group *)spare,
                         stride / BF16_GROUP, padded / BF16_GROUP);
    }
}
