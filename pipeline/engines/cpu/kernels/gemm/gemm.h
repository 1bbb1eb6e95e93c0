/* C = epilogue(A B), where B is constant and was packed by packing.py. */
#pragma once

#include "caches.h"
#include "epilogue.h"

/* How a weight is stored. Sums are always in fp32. The last is gemm.c's own: fp32 that is lifted as
 * it is read (lifting.h). */
typedef enum { KILN_FP32, KILN_FP16, KILN_BF16, KILN_INT8, KILN_LIFTED } kiln_storage;

#define KILN_WEIGHTS_PER_BOUND 8

typedef struct {
    int64_t rows, depth, columns; /* A is rows x depth, and B is depth x columns. */
    const float *a;
    int64_t a_stride;
    float *c;
    int64_t c_stride;

    const void *weights; /* [panels][depth][PANEL] */
    kiln_storage storage;
    const int32_t *tiny_weights; /* From lifting.py, or null. */
    /* B is the stored weights times both of these, which have an entry for each stored column.
     * The first applies to the sums; the second to narrow weights, as they are widened. */
    const float *column_scales, *widening_scales;

    /* Entry i is at most the sum of the magnitudes of any i * KILN_WEIGHTS_PER_BOUND stored weights
     * of a column. It permits fast arithmetic, unless it is absent or negative. */
    const float *least_weights;
    /* Only rows of one batch item may be mixed. 0 says that none may. */
    int64_t item_rows;
    kiln_blocking blocking; /* Only Strassen's method takes its depth. */
    int32_t unpaired;       /* Keeps that method from pairing steps on any CPU. */
    int32_t split_parts; /* If not 0, it may use the tile unit: see split.h. */

    kiln_epilogue epilogue;
} kiln_gemm_arguments;

kiln_status kiln_gemm(const kiln_context *, const kiln_gemm_arguments *);

/* ---- What strassen.c takes from gemm.c ---- */

kiln_status kiln_gemm_plainly(const kiln_context *, const kiln_gemm_arguments *);

/* Computes a block of a GEMM's result in plain arithmetic. `column` starts a panel. */
void kiln_gemm_block(const kiln_gemm_arguments *, int64_t row, int64_t rows, int64_t column,
                     int64_t columns);

/* Returns `steps` rows of packed weights in fp32, using `buffer` if they are stored otherwise.
 * `start` counts such rows from the beginning of the first panel. */
const float *kiln_gemm_weights(const kiln_gemm_arguments *, int64_t start, int64_t steps,
                               float *buffer);

KILN_INLINE int64_t storage_bytes(kiln_storage storage) {
    return storage == KILN_FP32 || storage == KILN_LIFTED ? 4 : storage == KILN_INT8 ? 1 : 2;
}
