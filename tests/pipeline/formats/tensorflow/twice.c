/* A custom operator, Twice, which doubles floats. It uses TensorFlow's C interface. */
#include <stdbool.h>

/* ops.h declares these as C++ would. */
typedef struct TF_DimensionHandle TF_DimensionHandle;
typedef struct TF_OpDefinitionBuilder TF_OpDefinitionBuilder;
typedef struct TF_ShapeHandle TF_ShapeHandle;
typedef struct TF_ShapeInferenceContext TF_ShapeInferenceContext;

#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"

static void infer(TF_ShapeInferenceContext *context, TF_Status *status) {
    TF_ShapeHandle *shape = TF_NewShapeHandle();
    TF_ShapeInferenceContextGetInput(context, 0, shape, status);
    TF_ShapeInferenceContextSetOutput(context, 0, shape, status);
    TF_DeleteShapeHandle(shape);
}

static void compute(void *kernel, TF_OpKernelContext *context) {
    TF_Status *status = TF_NewStatus();
    TF_Tensor *x;
    TF_GetInput(context, 0, &x, status);
    int64_t length = TF_Dim(x, 0);
    TF_Tensor *y = TF_AllocateOutput(context, 0, TF_FLOAT, &length, 1, 4 * length, status);
    for (int64_t n = 0; n < length; n++)
        ((float *)TF_TensorData(y))[n] = 2 * ((float *)TF_TensorData(x))[n];
    TF_DeleteTensor(x);
    TF_DeleteTensor(y);
    TF_DeleteStatus(status);
}

__attribute__((constructor)) static void register_twice(void) {
    TF_Status *status = TF_NewStatus();
    TF_OpDefinitionBuilder *op = TF_NewOpDefinitionBuilder("Twice");
    TF_OpDefinitionBuilderAddInput(op, "x: float");
    TF_OpDefinitionBuilderAddOutput(op, "y: float");
    TF_OpDefinitionBuilderSetShapeInferenceFunction(op, infer);
    TF_RegisterOpDefinition(op, status);
    TF_RegisterKernelBuilder("Twice", TF_NewKernelBuilder("Twice", "CPU", 0, compute, 0), status);
    TF_DeleteStatus(status);
}
