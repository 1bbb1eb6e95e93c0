"""NumPy's float64 for the operators that ONNX Runtime has only in float32."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from graphkiln.pipeline.formats.reference import Arrays
from graphkiln.pipeline.graph.dtypes import Array

# The onnx package has these. Its others round to float32, or loop over elements in Python.
_IN_ONNX = {
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Conv", "Cosh", "Det", "Elu", "Mean"),
    *("GlobalAveragePool", "InstanceNormalization", "LeakyRelu", "PRelu", "Sinh", "Tan"),
}


def in_numpy(model: onnx.ModelProto) -> Callable[[Arrays], list[Any]] | None:
    """Return a function that runs a model of one node, if there is one."""
    (node,) = model.graph.node
    attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    is_implicit = "output_shape" in attributes or attributes.pop("auto_pad", b"NOTSET") != b"NOTSET"
    if node.domain not in ("", "ai.onnx"):
        return None
    if node.op_type in _IN_ONNX:
        evaluate: Any = ReferenceEvaluator(model).run
        return partial(evaluate, None)
    if node.op_type in _OWN and not is_implicit:
        function = partial(_OWN[node.op_type], **attributes)
        return lambda feeds: function(*(feeds[name] for name in node.input if name))
    return None


def _erf(x: Array) -> list[Array]:
    return [np.vectorize(math.erf, otypes=[x.dtype])(x)]


def _softplus(x: Array) -> list[Array]:
    return [np.logaddexp(x, 0)]


def _dynamic_quantize_linear(x: Array) -> list[Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / 255 or 1.0
    zero = np.rint(-low / scale)
    codes = np.clip(np.rint(x / scale) + zero, 0, 255)
    return [codes.astype(np.uint8), np.asarray(scale), np.asarray(zero, np.uint8)]


def _conv_transpose(
    x: Array, w: Array, bias: Array | None = None, *, group: int = 1, **geometry: Sequence[int]
) -> list[Array]:
    """Add each tap's product to a strided window of the result, and crop the padding."""
    space, kernel, rank = np.array(x.shape[2:]), np.array(w.shape[2:]), x.ndim - 2
    strides, dilations = (np.array(geometry.get(k, [1] * rank)) for k in ("strides", "dilations"))
    pads = np.array(geometry.get("pads", [0] * 2 * rank))
    reach = (space - 1) * strides + 1
    full = reach + (kernel - 1) * dilations + geometry.get("output_padding", 0)
    y = np.zeros((len(x), group * w.shape[1], *full), x.dtype)
    rows = x.reshape(len(x), group, -1, space.prod())
    for tap in np.ndindex(*kernel):
        weights = w[..., *tap].reshape(group, -1, w.shape[1]).swapaxes(1, 2)
        window: Any = (..., *map(slice, tap * dilations, tap * dilations + reach, strides))
        y[window] += (weights @ rows).reshape(*y.shape[:2], *space)
    window = (..., *map(slice, pads[:rank], full - pads[rank:]))
    y = y[window]
    return [y if bias is None else y + bias.reshape(-1, *[1] * rank)]


_OWN: dict[str, Callable[..., list[Array]]] = {
    "ConvTranspose": _conv_transpose,
    "DynamicQuantizeLinear": _dynamic_quantize_linear,
    "Erf": _erf,
    "Softplus": _softplus,
}
