/* GEMM with an eighth fewer multiplications. Only gemm.c calls it. */
#pragma once

#include "gemm.h"

int kiln_strassen_pays(const kiln_gemm_arguments *);
kiln_status kiln_strassen(const kiln_context *, const kiln_gemm_arguments *);
