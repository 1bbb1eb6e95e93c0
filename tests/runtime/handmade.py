"""Small .kiln files with handwritten drivers, to test the runtime apart from the compiler."""

import numpy as np

from graphkiln.pipeline.engines.cpu.library import link_model
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.runtime.atomic import replace_file
from graphkiln.runtime.container import Container, write_model
from graphkiln.runtime.description import (
    Default,
    Description,
    FreeDimension,
    Gear,
    Port,
    Task,
)
from graphkiln.runtime.weights import linked_model, open_weights
from graphkiln.store import open_store

HOST = find_target("host")
WEIGHTS = np.array([10, 20, 30], np.float32)

CODE = """
#include "kiln.h"
#define ENTRY(name) KILN_EXPORT kiln_status name(const kiln_context *context, \\
    const char *weights, const int64_t *dimensions, const void *const *inputs, void *const *outputs)

typedef struct { const float *x, *bias; float *y; } Rows;
static void add_row(const void *arguments, int64_t row, int32_t thread) {
    const Rows *rows = arguments;
    for (int i = 0; i < 3; i++) rows->y[row * 3 + i] = rows->x[row * 3 + i] + rows->bias[i];
}

/* y = x + bias, by way of the workspace. An x that starts with -1 is a fault. */
static kiln_status add(const kiln_context *context, const void *const *inputs, float *y, int n) {
    float *sum = kiln_scratch(context, n * 12);
    if (!y || !sum) return KILN_OUT_OF_MEMORY;
    if (n && *(const float *)inputs[0] == -1) return 1;
    if (context->profile) context->profile[0] = context->services->clock();
    kiln_parallel_for(context, add_row, &(Rows){inputs[0], inputs[1], sum}, n);
    for (int i = 0; i < n * 3; i++) y[i] = sum[i];
    if (context->profile) context->profile[1] = context->services->clock();
    return KILN_OK;
}
ENTRY(add_2) { return add(context, inputs, outputs[0], 2); }
ENTRY(add_4) { return add(context, inputs, outputs[0], 4); }
ENTRY(add_n) {
    int64_t shape[] = {dimensions[0], 3};
    return add(context, inputs, context->services->output(context, 0, shape), shape[0]);
}

/* Raises SIGINT, as if it came during a long kernel. */
int raise(int);
ENTRY(interrupted) {
    raise(2);
    return add_n(context, weights, dimensions, inputs, outputs);
}

/* Passes input 0, a vector, through function 0 to output 0, a vector of one-byte items. */
ENTRY(call) {
    int64_t length = dimensions[0], result_length;
    kiln_tensor given[2] = {{(void *)inputs[0], &length}}, made[2] = {{0, &result_length}};
    kiln_status status = context->services->framework(context, 0, given, made);
    if (status) return status;
    char *y = context->services->output(context, 0, &result_length);
    if (!y) return KILN_OUT_OF_MEMORY;
    __builtin_memcpy(y, made[0].data, result_length);
    return KILN_OK;
}
"""


def gear(entry, inputs, outputs, dimensions=()):
    tasks = (Task("add", "native", ("node",)),)
    faults = ("x starts with -1.",)
    return Gear(entry, tuple(inputs), tuple(outputs), tuple(dimensions), faults, tasks, (), (), ())


def adder(rows, entry=None):
    """A gear for y = x + bias, where `rows` is 2, 4 or "n", which is from 1 to 5000."""
    x, y = (Port(name, "float32", (rows, 3)) for name in "xy")
    bias = Port("bias", "float32", (3,), default=Default(0, (3,)))
    dimensions = [FreeDimension("n", 1, 5000)] if rows == "n" else []
    return gear(entry or f"add_{rows}", [x, bias], [y], dimensions)


def write(path, *gears, functions=(), graphs=b"", target=HOST, options="{}", weights=WEIGHTS):
    description = Description(
        target.name, target.cpu_features, "test", "0" * 64, options, gears, tuple(functions)
    )
    code = link_model(CODE, target, open_store())
    chunks = write_model([memoryview(weights)], lambda: (description, code, graphs))
    path.write_bytes(b"".join(chunks))
    return path


def move_weights_out(model, destination):
    with Container(model) as container, open_weights(container) as weights:
        summary, name = weights.summarise(), destination.relative_to(model.parent)
        replace_file(destination, weights.as_file(summary))
        replace_file(model, linked_model(container, summary, str(name)))


def rows(count):
    return np.arange(count * 3, dtype=np.float32).reshape(count, 3)
