"""What ONNX's specification says of an operator: its types, and perhaps a function body."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import onnx
from onnx import FunctionProto, TensorProto, helper
from onnx.defs import OpSchema

from graphkiln.pipeline.codegen.ir import Invalid, Tensor
from graphkiln.pipeline.graph.dtypes import DType
from graphkiln.pipeline.graph.model import Graph, Node
from graphkiln.pipeline.graph.onnx.export import export_model, export_node, size_name
from graphkiln.pipeline.graph.onnx.importer import import_function


@cache
def find_schema(domain: str, op: str, version: int) -> OpSchema | None:
    return onnx.defs.get_schema(op, version, domain) if onnx.defs.has(op, version, domain) else None


@lru_cache(maxsize=4096)
def output_types(
    domain: str, op: str, version: int, inputs: tuple[DType | None, ...], outputs: int
) -> tuple[DType | None, ...]:
    """Check the inputs' types, and return those of the outputs that follow from them."""
    schema = find_schema(domain, op, version)
    if schema is None:  # Other domains' operators mostly give the type of their first input.
        return (next(filter(None, inputs), None),) * outputs
    inputs += (None,) * (schema.min_input - len(inputs))
    if len(inputs) > schema.max_input:
        raise Invalid(f"it cannot take {len(inputs)} inputs")
    if not schema.min_output <= outputs <= schema.max_output:
        raise Invalid(f"it cannot have {outputs} outputs")
    bound: dict[str, DType] = {}
    formals = schema.inputs
    for position, dtype in enumerate(inputs):
        formal = formals[min(position, len(formals) - 1)]
        if dtype is None and formal.option != OpSchema.FormalParameterOption.Optional:
            raise Invalid(f"its input {formal.name} is missing")
        if (
            dtype
            and formal.is_homogeneous
            and bound.setdefault(formal.type_str, dtype) is not dtype
        ):
            raise Invalid(f"it mixes {bound[formal.type_str]} and {dtype}")
        if dtype and f"tensor({TensorProto.DataType.Name(dtype.code).lower()})" not in formal.types:
            raise Invalid(f"its input {formal.name} cannot be {dtype} in opset {version}")
    results = schema.outputs
    return tuple(bound.get(results[min(n, len(results) - 1)].type_str) for n in range(outputs))


def check_against_schema(node: Node) -> None:
    """Raise Invalid for what ONNX's checker and its shape inference find wrong with a node."""
    model = export_model(Graph([], node.results, [node]), weights=False)
    context = onnx.checker.C.CheckerContext()
    context.ir_version = model.ir_version
    context.opset_imports = {opset.domain: opset.version for opset in model.opset_import}
    for output in model.graph.output:
        output.ClearField("type")
    with _objections_as_invalid():
        if not node.subgraphs:  # The checker would miss the outer values that they read.
            onnx.checker.check_node(model.graph.node[0], context)
        onnx.shape_inference.infer_shapes(model, strict_mode=True)


@contextmanager
def _objections_as_invalid() -> Iterator[None]:
    try:
        yield
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        reason = str(error).splitlines()[0].rpartition("Error] ")[2].rstrip(". ")
        raise Invalid(f"ONNX says: {reason}") from None


def function_body(node: Node, inputs: Sequence[Tensor | None]) -> Graph | None:
    """Return the specification's definition of a node in simpler operators, if it has one."""
    schema: Any = find_schema(node.domain, node.op, node.version)
    if schema is None or not (schema.has_function or schema.has_context_dependent_function):
        return None
    if node.domain or node.subgraphs:  # The body's opset, or the values that it reads, are unknown.
        return None
    caller = export_node(node)
    caller.input[:] = [f"in{n}" if x else "" for n, x in enumerate(inputs)]
    caller.output[:] = [f"out{n}" if y else "" for n, y in enumerate(node.outputs)]
    for name, attribute in sorted(schema.attributes.items()):
        if name not in node.attributes and attribute.default_value.name:
            caller.attribute.append(attribute.default_value)
    if schema.has_function:
        version = _nearest(schema.function_opset_versions, node.version)
        data = schema.get_function_with_opset_version(version)
    else:
        version = _nearest(schema.context_dependent_function_opset_versions, node.version)
        types = [_type_of(x).SerializeToString() for x in inputs]
        with _objections_as_invalid():
            data = schema.get_context_dependent_function_with_opset_version(
                version, caller.SerializeToString(), types
            )
    return import_function(FunctionProto.FromString(data), caller, {"": version}) if data else None


def _nearest(versions: Sequence[int], wanted: int) -> int:
    return max((version for version in versions if version <= wanted), default=min(versions))


def _type_of(tensor: Tensor | None) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else size_name(size) for size in tensor.shape]
    return helper.make_tensor_type_proto(tensor.dtype.code, shape)
