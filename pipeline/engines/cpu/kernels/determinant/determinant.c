#include "determinant.h"

static double eliminate(double *matrix, int64_t order) {
    double product = 1;
    for (int64_t k = 0; k < order; k++) {
        double *top = matrix + k * order, *best = top, *end = matrix + order * order;
        for (double *row = top + order; row < end; row += order)
            if (__builtin_fabs(row[k]) > __builtin_fabs(best[k]) || row[k] != row[k]) best = row;
        for (int64_t column = k; column < order; column++) {
            double displaced = top[column];
            top[column] = best[column];
            best[column] = displaced;
        }
        product *= best == top ? top[k] : -top[k];
        for (double *row = top + order; row < end && top[k] != 0; row += order) {
            double factor = row[k] / top[k];
            for (int64_t column = k + 1; column < order; column++)
                row[column] -= factor * top[column];
        }
    }
    return product;
}

kiln_status kiln_determinant(const kiln_context *context, const kiln_determinant_arguments *a) {
    if (a->count == 0) return KILN_OK;
    int64_t size = a->order * a->order;
    double *copy = kiln_scratch(context, (size + 1) * sizeof(double));
    if (!copy) return KILN_OUT_OF_MEMORY;
    for (int64_t n = 0; n < a->count; n++) {
        __builtin_memcpy(copy, a->matrices + n * size, size * sizeof(double));
        a->determinants[n] = eliminate(copy, a->order);
    }
    return KILN_OK;
}
