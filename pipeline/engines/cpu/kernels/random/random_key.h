/* The key of a stream of random numbers. The numbers themselves are hashes of it: ops/random.py. */
#pragma once

#include "kiln.h"

typedef struct {
    int64_t seed;
    int64_t is_fresh; /* Whether the key is to differ from one loading of the model to the next. */
    uint64_t *key;
} kiln_random_key_arguments;

kiln_status kiln_random_key(const kiln_context *, const kiln_random_key_arguments *);
