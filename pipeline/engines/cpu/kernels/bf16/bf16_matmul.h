/* matmul.h with bfloat16 operands, unless they have too few rows or no adjacent elements. */
#pragma once

#include "matmul.h"

typedef kiln_matmul_arguments kiln_bf16_matmul_arguments;

kiln_status kiln_bf16_matmul(const kiln_context *, const kiln_bf16_matmul_arguments *);
