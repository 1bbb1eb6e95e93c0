/* Winograd's convolution of channels-last images, with one group and up to two axes.
 *
 * The output is cut into patches. Each patch's inputs are transformed to a grid of points, each
 * point is a matrix product over the channels, and the products are transformed back.
 *
 * It reads the direct kernel's weights and transforms them as it goes. That is no slower than
 * fetching four times as many from memory, and it leaves the direct kernel at hand: the transforms
 * would spread NaN over a patch, so an image whose result is not finite is done again directly.
 */
#ifndef KILN_WINOGRAD_H
#define KILN_WINOGRAD_H

#include "convolution.h"

typedef kiln_convolution_arguments kiln_winograd_arguments;

kiln_status kiln_winograd(const kiln_context *, const kiln_winograd_arguments *);

#endif
