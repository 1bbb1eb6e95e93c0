/* GEMM with fewer multiplications. Only gemm.c calls it. */
#ifndef KILN_GEMM_FAST_H
#define KILN_GEMM_FAST_H

#include "gemm.h"

int kiln_gemm_fast_pays(const kiln_context *, const kiln_gemm_arguments *);
kiln_status kiln_gemm_fast(const kiln_context *, const kiln_gemm_arguments *);

#endif
