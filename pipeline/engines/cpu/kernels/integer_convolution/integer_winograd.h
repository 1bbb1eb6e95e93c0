/* A 3x3 convolution of stride 1 by Winograd's F(4x4, 3x3), in integers and exact.
 *
 * It takes a quarter of the products, but of 16-bit words. The transformed pixels and weights
 * always fit those. All later arithmetic may wrap, and gives each sum times at most 9 * 64, modulo
 * 2^32. So the sums are recovered if they lie within +-2^25, which the caller must see to.
 */
#pragma once

#include "integer_convolution.h"

#define WINOGRAD_SUM_BITS 25
/* The most in a band. A patch is 4 x 4 results, of 6 x 6 pixels. */
#define MOST_PATCHES 56

/* There is one group, the channels are whole steps, the width's taps are merged, and no weight is
 * split. A CPU with a tile unit runs the direct kernel on the same arguments. */
typedef kiln_integer_convolution_arguments kiln_integer_winograd_arguments;

kiln_status kiln_integer_winograd(const kiln_context *, const kiln_integer_winograd_arguments *);
