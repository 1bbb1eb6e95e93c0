#include "matmul.h"
#include "lifting.h"
#include "panel.h"
#include "strip.h"

#define MOST_ROWS 192 /* Of an item: enough to pay for packing each block of B. */
#define THIN 2        /* So few rows or columns are not worth packing for. */

typedef struct {
    const kiln_matmul_arguments *matmul;
    int64_t height, width, down, across; /* The size of a block, and their number in a matrix. */
    int64_t blocks, item_blocks;
    float *copies; /* For each thread, room for a block of A whose steps are not adjacent. */
} plan;

/* One matrix of the batch, and a block of its result. */
typedef struct {
    const float *a, *b; /* At the block's first row and first column. */
    float *c;
    int64_t row, rows, column, columns;
} block;

static block locate(const plan *p, int64_t number) {
    const kiln_matmul_arguments *m = p->matmul;
    block x = {.row = number / p->across % p->down * p->height,
               .column = number % p->across * p->width};
    x.rows = kiln_min(p->height, m->rows - x.row);
    x.columns = kiln_min(p->width, m->columns - x.column);
    x.a = m->a + x.row * m->a_row_stride;
    x.b = m->b + x.column * m->b_column_stride;
    x.c = m->c + x.row * m->c_stride + x.column;
    int64_t batch = number / (p->across * p->down);
    x.a += batch_offset(m, m->a_batch_strides, batch);
    x.b += batch_offset(m, m->b_batch_strides, batch);
    x.c += batch_offset(m, m->c_batch_strides, batch);
    return x;
}

/* Multiplies without packing if the block is thin and its strides allow. Returns whether it did. */
static int multiply_thin(const kiln_matmul_arguments *m, const block *x) {
    int dots = m->b_step_stride == 1 && (m->rows <= THIN || m->columns <= THIN);
    if (m->a_step_stride != 1 || !(dots || (m->b_column_stride == 1 && m->rows <= THIN))) return 0;
    for (int64_t r = 0; r < x->rows; r++) {
        const float *a = x->a + r * m->a_row_stride;
        float *c = x->c + r * m->c_stride;
        if (!dots) kiln_row_times_matrix(c, a, x->b, m->b_step_stride, m->depth, x->columns);
        for (int64_t j = 0; dots && j < x->columns; j++)
            c[j] = dot_product(a, x->b + j * m->b_column_stride, m->depth);
    }
    return 1;
}

static void copy_rows(float *to, const kiln_matmul_arguments *m, const float *a, int64_t rows,
                      int64_t depth) {
    if (m->a_row_stride == 1) {
        kiln_transpose(to, depth, a, m->a_step_stride, depth, rows);
        return;
    }
    for (int64_t r = 0; r < rows; r++) {
        KILN_SCALAR for (int64_t k = 0; k < depth; k++)
            to[r * depth + k] = a[r * m->a_row_stride + k * m->a_step_stride];
    }
}

static void multiply_packed(const kiln_matmul_arguments *m, const block *x, float *copy) {
    _Alignas(KILN_ALIGNMENT) float panel[BLOCK_DEPTH * PANEL];
    kiln_strip s = {.row = x->row, .rows = x->rows, .c_stride = m->c_stride, .block = panel,
                    .epilogue = &(kiln_epilogue){0}};
    int64_t k = 0, block_depth = even_part(m->depth, BLOCK_DEPTH, 4);
    do {
        s.depth = kiln_min(block_depth, m->depth - k);
        s.a = x->a + k * m->a_step_stride, s.a_stride = m->a_row_stride;
        if (copy) {
            copy_rows(copy, m, s.a, s.rows, s.depth);
            s.a = copy, s.a_stride = s.depth;
        }
        s.continues = k > 0, s.finishes = k + s.depth == m->depth;
        for (int64_t done = 0; done < x->columns; done += PANEL) {
            s.column = x->column + done, s.columns = kiln_min(PANEL, x->columns - done);
            s.c = x->c + done;
            kiln_pack_panel(panel, x->b + k * m->b_step_stride + done * m->b_column_stride,
                            m->b_step_stride, m->b_column_stride, s.depth, s.columns);
            kiln_strip_multiply(&s);
        }
        k += s.depth;
    } while (k < m->depth);
}

static void run_blocks(const void *arguments, int64_t item, int32_t thread) {
    const plan *p = arguments;
    float *copy = p->copies ? p->copies + thread * p->height * BLOCK_DEPTH : 0;
    int64_t end = kiln_min(p->blocks, (item + 1) * p->item_blocks);
    for (int64_t number = item * p->item_blocks; number < end; number++) {
        block x = locate(p, number);
        if (!multiply_thin(p->matmul, &x)) multiply_packed(p->matmul, &x, copy);
    }
}

static kiln_status multiply(const kiln_context *context, const void *arguments) {
    const kiln_matmul_arguments *m = arguments;
    int64_t matrices = count_matrices(m);
    if (matrices == 0 || m->rows == 0 || m->columns == 0) return KILN_OK;

    plan p = {m, .height = even_part(m->rows, MOST_ROWS, TILE_ROWS),
              .width = even_part(m->columns, 8 * PANEL, 4 * PANEL)};
    p.down = kiln_divide_up(m->rows, p.height);
    p.across = kiln_divide_up(m->columns, p.width);
    p.blocks = matrices * p.down * p.across;
    int64_t products = p.height * kiln_max(m->depth, 8) * kiln_min(p.width, m->columns + PANEL);
    p.item_blocks = kiln_divide_up(ITEM_PRODUCTS, products);
    if (m->a_step_stride != 1) {
        p.copies = kiln_scratch(context, context->threads * p.height * BLOCK_DEPTH * 4);
        if (!p.copies) return KILN_OUT_OF_MEMORY;
    }
    kiln_parallel_for(context, run_blocks, &p, kiln_divide_up(p.blocks, p.item_blocks));
    return KILN_OK;
}

static kiln_view view_of(const kiln_matmul_arguments *m, const float **first, kiln_extent rows,
                         kiln_extent columns, const int64_t *batch_strides) {
    kiln_view view = columns.stride == 1 ? (kiln_view){first, columns.count, 1, {rows}}
                     : rows.stride == 1  ? (kiln_view){first, rows.count, 1, {columns}}
                                         : (kiln_view){first, 1, 2, {columns, rows}};
    for (int64_t axis = 0; axis < m->batch_rank; axis++)
        view.axes[view.rank++] = (kiln_extent){m->batches[axis], batch_strides[axis]};
    return view;
}

kiln_status kiln_matmul(const kiln_context *context, const kiln_matmul_arguments *m) {
    kiln_matmul_arguments lifted = *m;
    kiln_view a = view_of(m, &lifted.a, (kiln_extent){m->rows, m->a_row_stride},
                          (kiln_extent){m->depth, m->a_step_stride}, m->a_batch_strides);
    kiln_view b = view_of(m, &lifted.b, (kiln_extent){m->depth, m->b_step_stride},
                          (kiln_extent){m->columns, m->b_column_stride}, m->b_batch_strides);
    a.lift = kiln_needed_lift(&a), b.lift = kiln_needed_lift(&b);
    if (!a.lift && !b.lift) return multiply(context, m);
    kiln_view c = view_of(m, (const float **)&lifted.c, (kiln_extent){m->rows, m->c_stride},
                          (kiln_extent){m->columns, 1}, m->c_batch_strides);
    c.lift = a.lift + b.lift;
    return kiln_run_lifted(context, &(kiln_lifted_call){multiply, m, &lifted, {a, b}, c});
}
