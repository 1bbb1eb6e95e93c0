"""The names that ONNX's nodes and types go by."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from graphkiln.runtime.errors import ModelError


def node_name(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), "")


def domain_name(name: str) -> str:
    return "" if name == "ai.onnx" else name


def numpy_dtype(element: int) -> np.dtype[Any]:
    if element not in onnx.helper.get_all_tensor_dtypes():
        raise ModelError(
            f"The model uses element type {element}, which ONNX {onnx.__version__} does not know.",
            "Upgrade the onnx package, or export the model again.",
        )
    return onnx.helper.tensor_dtype_to_np_dtype(element)


def type_name(kind: onnx.TypeProto) -> str:
    """Name a type as `Port.dtype` does."""
    if not kind.HasField("tensor_type"):
        return _onnx_type_name(kind)
    element = kind.tensor_type.elem_type
    if element in (TensorProto.STRING, TensorProto.UNDEFINED):
        return _element_name(element)
    return numpy_dtype(element).name


def _element_name(element: int) -> str:
    if element != TensorProto.UNDEFINED:
        numpy_dtype(element)
    return str(TensorProto.DataType.Name(element)).lower()


def _onnx_type_name(kind: onnx.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({_element_name(kind.tensor_type.elem_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({_element_name(kind.sparse_tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_onnx_type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_onnx_type_name(kind.optional_type.elem_type)})"
        case "map_type":
            key, value = kind.map_type.key_type, kind.map_type.value_type
            return f"map({_element_name(key)},{_onnx_type_name(value)})"
        case "opaque_type":  # TensorFlow's variant, for one.
            return kind.opaque_type.name
    return "undefined"
