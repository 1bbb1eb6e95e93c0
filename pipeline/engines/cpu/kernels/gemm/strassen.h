/* GEMM with an eighth fewer multiplications. Only gemm.c calls it. */
#ifndef KILN_STRASSEN_H
#define KILN_STRASSEN_H

#include "gemm.h"

int kiln_strassen_pays(const kiln_gemm_arguments *);
kiln_status kiln_strassen(const kiln_context *, const kiln_gemm_arguments *);

#endif
