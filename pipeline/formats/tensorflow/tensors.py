"""TensorFlow's stored tensors as weights, and its types as those of values."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from graphkiln.pipeline.formats.tensorflow import protos
from graphkiln.pipeline.formats.tensorflow.protos import TYPE_CODES, TYPE_NAMES, Message
from graphkiln.pipeline.graph import limits
from graphkiln.pipeline.graph.dtypes import BY_NAME, Array, DType, raw_bytes
from graphkiln.pipeline.graph.model import Value
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.runtime.errors import ModelError
from graphkiln.store import Key, Store

Sizes = tuple[int | None, ...] | None
AGAIN = "The file is not a valid TensorFlow graph: export the model again."

_NUMBER_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "int64": "int64_val",
    "uint32": "uint32_val",
    "uint64": "uint64_val",
    "bool": "bool_val",
    "float16": "half_val",
    "bfloat16": "half_val",
}
_OPAQUE_TENSORS = {
    "string": onnx.TensorProto.STRING,
    "complex64": onnx.TensorProto.COMPLEX64,
    "complex128": onnx.TensorProto.COMPLEX128,
}


def dtype_of(code: int) -> DType | None:
    return BY_NAME.get(TYPE_NAMES.get(code, ""))


def declare(kind: str, sizes: Sequence[int | str | None] | None = None) -> bytes:
    """Return `Value.declared` for a tensor of the type with this name."""
    element = BY_NAME[kind].code if kind in BY_NAME else _OPAQUE_TENSORS.get(kind)
    if element is None:
        return onnx.TypeProto(opaque_type={"name": kind}).SerializeToString()
    return helper.make_tensor_type_proto(element, sizes).SerializeToString()


def kind_of(value: Value) -> str:
    """Return the name of a value's type, or nothing if that is not known yet."""
    if value.dtype is not None or not value.declared:
        return value.dtype.name if value.dtype else ""
    declared = onnx.TypeProto.FromString(value.declared)
    element = declared.tensor_type.elem_type
    if element == onnx.TensorProto.STRING:
        return "string"
    return helper.tensor_dtype_to_np_dtype(element).name if element else declared.opaque_type.name


def stored_shape(tensor: Message, name: str) -> tuple[int, ...]:
    shape = tuple(dim.size for dim in tensor.tensor_shape.dim)
    if min(shape, default=0) < 0:
        raise ModelError(f"The constant {name!r} has the shape {list(shape)}.", AGAIN)
    dtype = dtype_of(tensor.dtype)
    limits.check_tensor(name, len(shape), math.prod(shape) * (dtype.size if dtype else 1))
    return shape


def read_weight(tensor: Message, name: str, file: Key, store: Store) -> Weight | None:
    """Return a numeric tensor, left where it lies in the file if it can be used from there."""
    dtype, shape = dtype_of(tensor.dtype), stored_shape(tensor, name)
    if dtype is None:
        return None
    count, given = math.prod(shape), tensor.span.size or len(tensor.tensor_content)
    numbers = listed_numbers(tensor, dtype)
    if given not in (0, count * dtype.size) or len(numbers) > count:
        raise ModelError(
            f"The data of the constant {name!r} does not fit its shape {list(shape)}.", AGAIN
        )
    if tensor.span.size:
        return Weight(dtype, shape, key=file, offset=tensor.span.offset, store=store)
    if given:
        return Weight.of(np.frombuffer(tensor.tensor_content, dtype.numpy).reshape(shape), store)
    # A list that stops short goes on with its last number.
    array = np.full(count, numbers[-1] if len(numbers) else 0, dtype.numpy)
    array[: len(numbers)] = numbers
    return Weight.of(array.reshape(shape), store)


def listed_numbers(tensor: Message, dtype: DType) -> Array:
    field = _NUMBER_FIELDS.get(dtype.name, "int_val")
    numbers = np.array(getattr(tensor, field))
    if field == "half_val":
        return numbers.astype(np.uint16).view(dtype.numpy)
    return np.array(getattr(tensor, field), np.uint64) if field == "uint64_val" else numbers


def write_tensor(array: Array) -> Message:
    shape = {"dim": [{"size": size} for size in array.shape]}
    code = TYPE_CODES[array.dtype.name]
    return protos.Tensor(dtype=code, tensor_shape=shape, tensor_content=bytes(raw_bytes(array)))
