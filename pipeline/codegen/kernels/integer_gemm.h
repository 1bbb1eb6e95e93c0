/* GEMM of 8-bit operands, exact in 32 bits. B is constant: see packing/integer_gemm.py. */
#ifndef KILN_INTEGER_GEMM_H
#define KILN_INTEGER_GEMM_H

#include "epilogue.h"

typedef enum {
    KILN_QUANTIZE_DYNAMICALLY, /* A is fp32, and gets ONNX's DynamicQuantizeLinear. */
    KILN_UNSIGNED_BYTES,
    KILN_SIGNED_BYTES,
} kiln_integer_input;

typedef struct {
    int64_t rows, depth, columns;
    kiln_integer_input input;
    const void *a; /* Dense. */
    const void *a_zero_point; /* One byte of A's type. */
    const float *a_scale;

    /* A step is four adjacent elements of the depth, and its weights are [PANEL][4]. Each panel
     * has an even number of steps, and then its repeats: what was too large to fit in them. */
    const int8_t *weights;
    const int32_t *repeat_starts; /* Where each panel's repeats start, and the last one's end. */
    const int32_t *repeats;       /* The number of each repeated step. */
    const uint8_t *is_small;      /* For each panel: whether every two steps fit 16 bits. */
    const int32_t *column_sums;

    /* With scales, C is epilogue(sums * a_scale * column_scales) in fp32. Without, the sums. */
    const float *column_scales;
    void *c;
    int64_t c_stride;
    kiln_epilogue epilogue;
} kiln_integer_gemm_arguments;

kiln_status kiln_integer_gemm(const kiln_context *, const kiln_integer_gemm_arguments *);

#endif
