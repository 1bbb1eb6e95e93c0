/* Decides which rows of A take part in strassen.c. The others are computed in plain arithmetic.
 *
 * Strassen's method rounds at the size of a row's norm times a column's, while a plain sum rounds
 * at the size of its own terms. So a row takes part only if, with every column, the magnitudes of
 * its terms are sure to add up to a fair share of that product. A row that another equals takes no
 * part either, since each would be rounded in its own way.
 */
#pragma once

#include "gemm.h"

#define PLAIN_ROW -1.0f

/* Returns a power of two near a row's norm, or 0 if it is all zeros, or PLAIN_ROW. */
float kiln_strassen_scale(const kiln_gemm_arguments *, int64_t row);

/* Marks the rows that another equals, and all rows of a batch item in which few could take part.
 * Returns whether any is left. What it finds for one item does not depend on the others. */
int kiln_strassen_exclude(const kiln_context *, const kiln_gemm_arguments *, char *excluded,
                          void *scratch);
int64_t kiln_strassen_exclude_bytes(const kiln_gemm_arguments *);
