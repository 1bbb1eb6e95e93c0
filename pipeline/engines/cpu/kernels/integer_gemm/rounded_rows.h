/* RoundRows of ops/rounded_rows.py, which gives each row of a product's input its own scale. */
#pragma once

#include "kiln.h"

#define ROW_ZERO_POINT 128

/* Writes a row's codes, and returns their scale: NaN if the row holds NaN or infinity.
 * `floats` is scratch memory. Both it and `codes` have room for whole vectors. */
float kiln_round_row(const float *row, const float *factors, const float *shifts, int64_t depth,
                     float *floats, uint8_t *codes);
