/* The size of the cache that kernels cut their blocks for. No result's bits may depend on it. */
#pragma once

#include "kiln.h"

/* What a core's second-level cache holds. It is set as the library is loaded. */
extern int64_t kiln_cache_floats;

/* The sizes of a kernel's blocks, which a tuner may choose. 0 leaves one to the kernel. */
typedef struct {
    int32_t rows, depth, columns;
} kiln_blocking;
