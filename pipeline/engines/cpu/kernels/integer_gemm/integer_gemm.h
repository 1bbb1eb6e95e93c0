/* GEMM of 8-bit operands, exact in 32 bits. B is constant: see packing.py. */
#pragma once

#include "integer_band.h"

typedef enum {
    KILN_QUANTIZE_DYNAMICALLY, /* A is fp32, and gets ONNX's DynamicQuantizeLinear. */
    KILN_UNSIGNED_BYTES,
    KILN_SIGNED_BYTES,
    KILN_QUANTIZE_ROWS, /* A is fp32, and gets RoundRows of ops/rounded_rows.py. */
} kiln_integer_input;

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

    kiln_integer_matrix b;

    /* With scales, C is epilogue(sums * a_scale * column_scales) in fp32. Without, the sums. */
    const float *column_scales;
    void *c;
    int64_t c_stride;
    kiln_epilogue epilogue;
    kiln_codes codes; /* If they are wanted, the epilogue has nothing but a bias. */
} kiln_integer_gemm_arguments;

kiln_status kiln_integer_gemm(const kiln_context *, const kiln_integer_gemm_arguments *);
