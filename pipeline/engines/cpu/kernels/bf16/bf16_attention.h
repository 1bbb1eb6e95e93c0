/* attention.h with bfloat16 operands in both products. The softmax between them is in fp32. */
#pragma once

#include "attention_arguments.h"

/* The elements of a mask's row are adjacent. */
typedef kiln_attention_arguments kiln_bf16_attention_arguments;

kiln_status kiln_bf16_attention(const kiln_context *, const kiln_bf16_attention_arguments *);
