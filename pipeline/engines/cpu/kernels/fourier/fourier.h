/* The discrete Fourier transform of each row, for any length, in O(length log length). */
#pragma once

#include "kiln.h"

typedef struct {
    int64_t rows, length;
    int64_t parts;        /* 1 for a real signal, 2 for a complex one. */
    int64_t bins;         /* How many of the first frequencies are wanted. */
    const double *signal; /* [rows][length][parts] */
    double *spectrum;     /* [rows][bins][2] */
} kiln_fourier_arguments;

kiln_status kiln_fourier(const kiln_context *, const kiln_fourier_arguments *);
