/* bf16_gemm.h for a 3x3 window with no stride, dilation or groups, by Winograd's F(2x2, 3x3).
 *
 * A patch of 4x4 inputs gives 2x2 results with 16 multiplications instead of 36. Larger forms would
 * round too much. In this one each result depends only on its own window.
 */
#pragma once

#include "bf16_gemm.h"

/* The weights are transformed already: [strip][point][panel]. */
typedef kiln_bf16_gemm_arguments kiln_bf16_winograd_arguments;

kiln_status kiln_bf16_winograd(const kiln_context *, const kiln_bf16_winograd_arguments *);
