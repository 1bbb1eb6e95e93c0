"""ONNX's stored tensors as weights."""

import math
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import AttributeProto, SparseTensorProto, TensorProto, numpy_helper

from graphkiln.pipeline.graph import limits
from graphkiln.pipeline.graph.dtypes import BY_CODE, Array
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.runtime.errors import ModelError
from graphkiln.store import Store

NOT_VALID = "The file is not valid ONNX: export the model again."
_PLAIN_CONSTANTS: dict[int, type] = {
    **dict.fromkeys([AttributeProto.FLOAT, AttributeProto.FLOATS], np.float32),
    **dict.fromkeys([AttributeProto.INT, AttributeProto.INTS], np.int64),
    **dict.fromkeys([AttributeProto.STRING, AttributeProto.STRINGS], object),
}


def read_weight(tensor: TensorProto | SparseTensorProto, store: Store | None) -> Weight | None:
    """Return a numeric tensor, left where it lies in the store if it can be used from there."""
    values = tensor.values if isinstance(tensor, SparseTensorProto) else tensor
    dtype, shape = BY_CODE.get(values.data_type), tuple(tensor.dims)
    if dtype is None:
        return None
    if min(shape, default=0) < 0:
        raise ModelError(f"The constant {values.name!r} has the shape {list(shape)}.", NOT_VALID)
    limits.check_tensor(values.name, len(shape), math.prod(shape) * dtype.size)
    if tensor is values and values.data_location == TensorProto.EXTERNAL and dtype.bits >= 8:
        place = {entry.key: entry.value for entry in values.external_data}
        return Weight(dtype, shape, key=place["location"], offset=int(place["offset"]), store=store)
    try:
        return Weight.of(_array(tensor, store), store)
    except (ValueError, IndexError):
        raise ModelError(
            f"The data of the constant {values.name!r} does not fit its shape {list(shape)}.",
            NOT_VALID,
        ) from None


def read_tensor(tensor: TensorProto, store: Store | None) -> TensorProto:
    """Return a tensor with its data inside it."""
    if tensor.data_location != TensorProto.EXTERNAL or store is None:
        return tensor
    data = bytes(external_bytes(tensor, store))
    return TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)


def external_bytes(tensor: TensorProto, store: Store) -> memoryview:
    place = {entry.key: entry.value for entry in tensor.external_data}
    return store.map(place["location"])[int(place["offset"]) :][: int(place["length"])]


def constant_of(attributes: Iterable[AttributeProto], node: str) -> TensorProto | SparseTensorProto:
    """Return the tensor of a Constant node, whichever attribute holds it."""
    for attribute in attributes:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, TensorProto | SparseTensorProto):
            return value
        if attribute.type in _PLAIN_CONSTANTS:
            return numpy_helper.from_array(np.array(value, _PLAIN_CONSTANTS[attribute.type]))
    raise ModelError(f"The Constant node {node!r} has no value.", NOT_VALID)


def _array(tensor: TensorProto | SparseTensorProto, store: Store | None) -> Array:
    if isinstance(tensor, TensorProto):
        return numpy_helper.to_array(read_tensor(tensor, store))
    values, indices = _array(tensor.values, store), _array(tensor.indices, store)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense
