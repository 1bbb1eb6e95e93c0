"""A graph's inputs and outputs as the options ask: shapes, chosen outputs, images and types."""

from collections.abc import Mapping, Sequence

import onnx

from graphkiln.pipeline.graph import dims, limits
from graphkiln.pipeline.graph.dims import Dim, Symbol
from graphkiln.pipeline.graph.dtypes import BY_CODE, BY_NAME, FLOAT32, UINT8
from graphkiln.pipeline.graph.model import OWN_DOMAIN, GearGraph, Graph, Node, Value
from graphkiln.pipeline.request import image_settings
from graphkiln.pipeline.request.images import Image, fit_image, settings_name
from graphkiln.pipeline.request.shapes import GearShapes
from graphkiln.runtime.description import Size
from graphkiln.runtime.errors import RequestError

_DEFAULT_OPSET = 13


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


def convert_inputs(gear: GearGraph, images: Mapping[str, Image], types: Mapping[str, str]) -> None:
    """Feed the inputs named from new ones of the same names. Call it before shapes are inferred."""
    graph, added = gear.graph, []
    for index, inner in enumerate(list(graph.inputs)):
        name = inner.name
        if name in images:
            node = _image_node(gear, inner, images[name])
        elif name in types and types[name] != (inner.dtype and inner.dtype.name):
            node = _cast(graph, Value(name, BY_NAME[types[name]], _sizes(inner)), inner)
        else:
            continue
        graph.inputs[index], *extra = node.reads
        added += extra
        inner.name, inner.default = f"{name}~converted", None
        graph.nodes.insert(0, node)
    graph.inputs += added
    if images:
        in_use = [size for value in graph.inputs for size in value.shape]
        gear.dimensions = [symbol for symbol in gear.dimensions if symbol in in_use]


def convert_outputs(gear: GearGraph, types: Mapping[str, str]) -> None:
    """Cast the outputs named. The new nodes have yet to be swept."""
    graph = gear.graph
    for index, name in enumerate(gear.output_names):
        if name in types:
            inner = graph.outputs[index]
            graph.outputs[index] = Value(f"{name}~{types[name]}", BY_NAME[types[name]])
            graph.nodes.append(_cast(graph, inner, graph.outputs[index]))


def _cast(graph: Graph, source: Value, result: Value) -> Node:
    assert result.dtype is not None
    # In the graph's own opset, it can share a framework function with the graph's nodes.
    version = next((node.version for node in graph.nodes if not node.domain), _DEFAULT_OPSET)
    if "bfloat16" in (result.dtype.name, source.dtype and source.dtype.name):
        version = max(version, _DEFAULT_OPSET)
    attributes = {"to": result.dtype.code}
    return Node("Cast", [source], [result], attributes, f"{result.name}~cast", "", version)


def _sizes(value: Value) -> tuple[Dim, ...]:
    if value.dtype is None or value.default is not None:
        raise RequestError(
            f"Input {value.name!r} cannot be converted: it is optional, or no numeric tensor.",
            hint="If its rank is not declared, give its shape.",
        )
    return value.shape


def _named(size: Dim) -> Size:
    assert isinstance(size, int | Symbol)
    return size if isinstance(size, int) else size.name


def _image_node(gear: GearGraph, result: Value, image: Image) -> Node:
    name, symbols = result.name, {symbol.name: symbol for symbol in gear.dimensions}
    geometry = fit_image(image, tuple(map(_named, _sizes(result))))
    shape, taken = (
        tuple(size if isinstance(size, int) else symbols[size] for size in sizes)
        for sizes in (geometry.result, geometry.images)
    )
    assert result.dtype is not None
    attributes: dict[str, object] = {
        "shape": list(shape),
        "channels_last": int(geometry.channels_last),
        "to": result.dtype.code,
    }
    inputs: list[Value | None]
    if image.dynamic_bytes:
        gear.dimensions.append(length := Symbol(f"{name}_bytes", 1, image.dynamic_bytes))
        settings = Value(settings_name(name), FLOAT32, (*taken, image_settings.LENGTH))
        op, inputs = "DynamicImage", [Value(name, UINT8, (*taken, length)), settings]
    else:
        size = image.size or (0, 0)
        attributes["settings"] = image_settings.settings_row(image, size, geometry.window)
        op, inputs = "Image", [Value(name, UINT8, taken)]
    return Node(op, inputs, [result], attributes, f"{name}~image", OWN_DOMAIN)
