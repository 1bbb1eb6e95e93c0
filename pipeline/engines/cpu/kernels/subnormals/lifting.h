/* Products of tiny numbers at full speed, and with IEEE 754's results.
 *
 * Intel's CPUs take a hundred cycles or more for a multiplication that meets or makes a subnormal
 * number. Flushing those to zero is fast, but wrong for 1e-40 times 1e30. So an operand that has
 * tiny elements is *lifted*: copied, times a power of two that makes all of them normal. The kernel
 * then runs with its subnormal results flushed, which loses nothing that the true results could
 * hold, and these are lowered again. The bits are the same, unless a sum would have underflowed.
 */
#pragma once

#include "epilogue.h"

#define LIFT 32          /* Subnormals span 23 powers of two. */
#define TINY_POWER 100   /* Below 2^-100, a number's products may well be subnormal. */
#define MOST_VIEW_AXES 6 /* The batch axes of matmul.h, and its matrix. */
#define MOST_LIFTED 3

typedef struct {
    int64_t count, stride;
} kiln_extent;

/* An operand or a result: runs of adjacent floats, which lie along some axes. */
typedef struct {
    const float **first; /* The member of the lifted arguments that points at it. */
    int64_t run, rank;
    kiln_extent axes[MOST_VIEW_AXES]; /* The innermost first. */
    int lift;                         /* The power of two that it is multiplied by. */
} kiln_view;

/* Returns LIFT if a few of the view's runs have a tiny element, and else 0. What this sample
 * misses is rare, and costs only time. */
int kiln_needed_lift(const kiln_view *);

/* The same for constants, which lifting.py has searched in full. `verdict` may be null. */
KILN_INLINE int known_lift(const int32_t *verdict) { return verdict && *verdict ? LIFT : 0; }

typedef kiln_status kiln_kernel(const kiln_context *, const void *arguments);

typedef struct {
    kiln_kernel *kernel;
    const void *plain, *lifted; /* Its arguments as they were given, and the views' copy. */
    kiln_view operands[MOST_LIFTED], result;
    kiln_epilogue epilogue; /* For the lowered result, in place of the one in `lifted`. */
} kiln_lifted_call;

/* If anything is not finite, as after an overflow, it runs the kernel on the plain arguments. */
kiln_status kiln_run_lifted(const kiln_context *, const kiln_lifted_call *);

/* The context for a kernel that is called by one whose scratch memory is in use. */
KILN_INLINE kiln_context kiln_inner_context(const kiln_context *context) {
    kiln_context inner = *context;
    inner.scratch_slot += KILN_MAX_STREAMS;
    return inner;
}

#define LEAST_NORMAL_BITS 0x00800000

KILN_INLINE float power_of_two(int power) { return __builtin_bit_cast(float, power + 127 << 23); }

/* A subnormal's bits count units of 2^-149, so no arithmetic need touch it. */
KILN_INLINE vector vector_lift(vector x, int lift) {
    int_vector size = (int_vector)vector_abs(x), sign = (int_vector)x ^ size;
    int_vector subnormal = size < LEAST_NORMAL_BITS;
    vector units = __builtin_convertvector(size, vector) * power_of_two(lift - 149);
    vector normal = (vector)__builtin_elementwise_max(size, (int_vector)LEAST_NORMAL_BITS);
    vector lifted = vector_select(subnormal, units, normal * power_of_two(lift));
    return (vector)(sign | (int_vector)lifted);
}
