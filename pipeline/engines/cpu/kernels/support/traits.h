/* What the CPU can do. For each feature X of runtime/features.py, the compiler is given:
 *
 *     MAY_HAVE_X   A constant: whether the target requires it, or has it as a trait.
 *     HAS_X        1 if the target requires it, this CPU's answer if it is a trait, and else 0.
 *
 * These choose among methods. Clang's own macros, such as __AVX2__, say which builtins exist.
 */
#pragma once

#include "kiln.h"

/* Set as the library is loaded, since asking the CPU is slow in a virtual machine. */
extern int32_t kiln_traits[];
