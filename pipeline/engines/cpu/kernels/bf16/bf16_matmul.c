/* A thread packs a slab of B's columns, and keeps it while its items go down the rows of A. */
#include "bf16_matmul.h"
#include "bf16_finish.h"
#include "bf16_gather.h"
#include "bf16_panels.h"
#include "bf16_threads.h"

#define FEWEST_ROWS 8 /* With fewer, packing B takes longer than multiplying in fp32. */
#define SLAB_BYTES (384 << 10) /* It stays in the second-level cache. */

typedef struct {
    const kiln_matmul_arguments *m;
    int on_tiles;
    int64_t height, width, down, across; /* The size of an item, and their number in a matrix. */
    bf16_scratch scratch;
} plan;

typedef struct {
    bf16_workspace head; /* It holds a slab. */
    float sums[BF16_MOST_SUMS];
    bf16 rows[]; /* The slab follows. */
} workspace;

static void pack_slab(const kiln_matmul_arguments *m, const float *b, int64_t columns, bf16 *slab,
                      bf16 *spare) {
    if (m->b_column_stride == 1)
        kiln_bf16_pack_by_step(slab, &(bf16_matrix){b, 0, m->depth, columns, m->b_step_stride});
    else
        kiln_bf16_pack_by_column(slab, &(bf16_matrix){b, 0, m->depth, columns, m->b_column_stride},
                                 spare);
}

static void run_item(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    const kiln_matmul_arguments *m = p->m;
    workspace *own = bf16_workspace_of(p->scratch, thread);
    const int64_t number = item / p->down, batch = number / p->across;
    const int64_t row = item % p->down * p->height, rows = kiln_min(p->height, m->rows - row);
    const int64_t first = number % p->across * p->width;
    const int64_t columns = kiln_min(p->width, m->columns - first);
    const int64_t stride = bf16_row_stride(m->depth), size = bf16_panel_size(m->depth);
    bf16 *slab = own->rows + BLOCK_ROWS * stride;
    if (!bf16_holds(&own->head, number)) {
        const float *b = m->b + batch_offset(m, m->b_batch_strides, batch);
        pack_slab(m, b + first * m->b_column_stride, columns, slab, own->rows);
    }
    const float *a = m->a + batch_offset(m, m->a_batch_strides, batch) + row * m->a_row_stride;
    bf16_take_rows(own->rows, a, 0, m->a_row_stride, rows, m->depth);
    bf16_result result = {m->c + batch_offset(m, m->c_batch_strides, batch), m->c_stride};
    if (p->on_tiles) amx_begin();
    for (int64_t done = 0; done < columns; done += STRIP_COLUMNS) {
        int64_t count = kiln_min(STRIP_COLUMNS, columns - done);
        bf16_block block = {rows, kiln_divide_up(count, BF16_PANEL), m->depth, own->rows, stride,
                            slab + done / BF16_PANEL * size, size, own->sums, STRIP_COLUMNS};
        kiln_bf16_multiply(&block, p->on_tiles);
        kiln_bf16_finish(&result, &(bf16_sums){own->sums, STRIP_COLUMNS, row, rows, first + done,
                                               count, .columns_to_next = STRIP_COLUMNS});
    }
    if (p->on_tiles) amx_end();
}

kiln_status kiln_bf16_matmul(const kiln_context *context, const kiln_matmul_arguments *m) {
    int has_runs = m->a_step_stride == 1 && (m->b_step_stride == 1 || m->b_column_stride == 1);
    if (m->rows < FEWEST_ROWS || !m->depth || !has_runs) return kiln_matmul(context, m);
    plan p = {m, kiln_amx_usable()};
    const int64_t column_bytes = kiln_round_up(m->depth, BF16_STEP) * sizeof(bf16);
    p.height = even_part(m->rows, BLOCK_ROWS, p.on_tiles ? BF16_TILE_ROWS : 1);
    p.width = even_part(m->columns, kiln_max(SLAB_BYTES / column_bytes, 1), STRIP_COLUMNS);
    p.down = kiln_divide_up(m->rows, p.height);
    p.across = kiln_divide_up(m->columns, p.width);
    int64_t rows_bytes = BLOCK_ROWS * bf16_row_stride(m->depth) * sizeof(bf16);
    p.scratch = bf16_scratch_for(context, sizeof(workspace) + rows_bytes + p.width * column_bytes);
    if (!p.scratch.memory) return KILN_OUT_OF_MEMORY;
    bf16_parallel_for(context, run_item, &p, count_matrices(m) * p.across * p.down);
    return KILN_OK;
}
