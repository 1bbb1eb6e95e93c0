/* Batches of C = A B, where both operands are known only at run time. */
#pragma once

#include "kiln.h"

#define KILN_BATCH_RANK 4

typedef struct {
    int64_t rows, depth, columns;
    int64_t batch_rank, batches[KILN_BATCH_RANK];
    /* Any strides will do, so transposing and broadcasting cost nothing. */
    const float *a;
    int64_t a_batch_strides[KILN_BATCH_RANK], a_row_stride, a_step_stride;
    const float *b;
    int64_t b_batch_strides[KILN_BATCH_RANK], b_step_stride, b_column_stride;
    float *c;
    int64_t c_batch_strides[KILN_BATCH_RANK], c_stride;
} kiln_matmul_arguments;

kiln_status kiln_matmul(const kiln_context *, const kiln_matmul_arguments *);

static inline int64_t count_matrices(const kiln_matmul_arguments *m) {
    int64_t matrices = 1;
    for (int64_t axis = 0; axis < m->batch_rank; axis++) matrices *= m->batches[axis];
    return matrices;
}

/* Where an operand with these batch strides has its matrix of this number. */
static inline int64_t batch_offset(const kiln_matmul_arguments *m, const int64_t *strides,
                                   int64_t number) {
    int64_t offset = 0;
    for (int64_t axis = m->batch_rank - 1; axis >= 0; number /= m->batches[axis--])
        offset += number % m->batches[axis] * strides[axis];
    return offset;
}
