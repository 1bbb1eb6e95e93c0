"""Applies the user's choice of input shapes and of outputs to an imported graph."""

from collections.abc import Sequence

import onnx

from graphkiln.pipeline.graph import dims, limits
from graphkiln.pipeline.graph.dims import Symbol
from graphkiln.pipeline.graph.dtypes import BY_CODE
from graphkiln.pipeline.graph.model import GearGraph, Graph
from graphkiln.pipeline.request.shapes import GearShapes
from graphkiln.runtime.errors import RequestError


def apply_interface(graph: Graph, shapes: GearShapes, outputs: Sequence[str]) -> GearGraph:
    symbols = {
        free.name: Symbol(free.name, free.low, dims.MAX_SIZE if free.high is None else free.high)
        for free in shapes.dimensions
    }
    for value in graph.inputs:
        sizes = shapes.inputs.get(value.name)
        if sizes is None and value.default is not None:
            sizes = value.default.shape
        if sizes is None:
            continue
        element = onnx.TypeProto.FromString(value.declared).tensor_type.elem_type
        value.declared = onnx.helper.make_tensor_type_proto(element, sizes).SerializeToString()
        if (dtype := BY_CODE.get(element)) is not None:
            value.dtype = dtype
            value.shape = tuple(size if isinstance(size, int) else symbols[size] for size in sizes)
            least = dims.low(dims.product(value.shape)) * dtype.size
            limits.check_tensor(value.name, value.rank, least)
    if outputs:
        _choose_outputs(graph, outputs)
    return GearGraph(graph, [value.name for value in graph.outputs], list(symbols.values()))


def _choose_outputs(graph: Graph, names: Sequence[str]) -> None:
    touched = (value for node in graph.nodes for value in (*node.reads, *node.results))
    values = {value.name: value for value in (*graph.inputs, *touched, *graph.outputs)}
    if missing := [name for name in names if name not in values]:
        raise RequestError(
            f"The output {missing[0]!r} is a constant that the model never uses.",
            hint="Choose the result of a node.",
        )
    graph.outputs = [values[name] for name in names]
