/* Finds the results of winograd.c that may not be as accurate as plain sums, and redoes them.
 *
 * The transforms round at the size of the largest pixel in a patch, while a plain sum rounds at the
 * size of its own window. They also round differently at each place in a patch. So a result stands
 * only if its window is not faint beside the pixels around it, and differs from its neighbours.
 *
 * Each channel counts in proportion to its weights. A window's size leaves out its largest pixel
 * and each pixel's largest channel, since a filter may give those no weight. The packer sees to it
 * that no filter ignores more than that.
 */
#pragma once

#include "winograd.h"

kiln_status kiln_winograd_guard(const kiln_context *, const kiln_winograd_arguments *);
