/* Softmax, or its logarithm, of each row. */
#pragma once

#include "kiln.h"

typedef struct {
    int64_t rows, length;
    int32_t logarithmic;
    const float *input; /* [rows][length] */
    float *output;      /* The same shape, and perhaps the same memory. */
} kiln_softmax_arguments;

kiln_status kiln_softmax(const kiln_context *, const kiln_softmax_arguments *);
