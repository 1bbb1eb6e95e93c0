/* The thread pool, which all loaded models share. */
#pragma once

#include "kiln.h"

/* Every user joins the pool first. Workers start on demand, and end when the last user leaves. */
void pool_join(void);
void pool_leave(void);

/* Runs a loop on the calling thread and up to `threads - 1` workers, in the caller's floating-point
 * mode. While other callers keep the workers busy, the pool grows, but only until there is a thread
 * for each of `cores`. */
void pool_run(kiln_work *, const void *arguments, int64_t count, int32_t threads, int32_t cores);
