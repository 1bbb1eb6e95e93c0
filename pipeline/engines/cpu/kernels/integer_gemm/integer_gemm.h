/* GEMM of 8-bit operands, exact in 32 bits. B is constant: see packing.py. */
#pragma once

#include "epilogue.h"

typedef enum {
    KILN_QUANTIZE_DYNAMICALLY, /* A is fp32, and gets ONNX's DynamicQuantizeLinear. */
    KILN_UNSIGNED_BYTES,
    KILN_SIGNED_BYTES,
    KILN_QUANTIZE_ROWS, /* A is fp32, and gets RoundRows of ops/rounded_rows.py. */
} kiln_integer_input;

/* How a panel's products are summed. The last two ways cannot saturate, whatever the weights. */
typedef enum {
    KILN_DOUBLE_STEPS, /* Like the next, but every two steps are added in 16 bits. */
    KILN_BYTE_STEPS,   /* A step is four adjacent elements of the depth. */
    KILN_WORD_STEPS,   /* A step is two. If one panel has such steps, all do. */
    KILN_FULL_STEPS,   /* A step is four, of any size. Only where the CPU may have VNNI. */
} kiln_integer_steps;

/* The result as bytes: round(x), between `least` and `most`, plus the zero point. */
typedef struct {
    int32_t wanted, least, most, zero_point;
} kiln_codes;

typedef struct {
    int64_t rows, depth, columns;
    kiln_integer_input input;
    const void *a; /* Dense. */
    const void *a_zero_point; /* One byte of A's type. */
    const float *a_scale;
    const float *a_factors, *a_shifts; /* With KILN_QUANTIZE_ROWS: one for each element of a row. */

    /* A step's weights are [PANEL][element]. Each panel has the steps of a depth that is padded to
     * a multiple of 8, and then its repeats: what was too large to fit in them. */
    const int8_t *weights;
    const int32_t *repeat_starts; /* Where each panel's repeats start, and the last one's end. */
    const int32_t *repeats;       /* The number of each repeated step. */
    const uint8_t *step_kinds;    /* A kiln_integer_steps for each panel. */
    const int32_t *column_sums;
    const int32_t *offsets; /* Null, or what each column's sums start from. */

    /* With scales, C is epilogue(sums * a_scale * column_scales) in fp32. Without, the sums. */
    const float *column_scales;
    void *c;
    int64_t c_stride;
    kiln_epilogue epilogue;
    kiln_codes codes; /* If they are wanted, the epilogue has nothing but a bias. */
} kiln_integer_gemm_arguments;

kiln_status kiln_integer_gemm(const kiln_context *, const kiln_integer_gemm_arguments *);
