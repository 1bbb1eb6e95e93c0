/* chain.h, with its layers in bfloat16 unless they are depthwise. */
#pragma once

#include "chain.h"

typedef kiln_chain_arguments kiln_bf16_chain_arguments;

kiln_status kiln_bf16_chain(const kiln_context *, const kiln_bf16_chain_arguments *);
