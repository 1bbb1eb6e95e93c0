/* output = softmax(where(keep, scale * Q K^T, fill) + bias) V, without storing the scores. */
#pragma once

#include "attention_arguments.h"

kiln_status kiln_attention(const kiln_context *, const kiln_attention_arguments *);
