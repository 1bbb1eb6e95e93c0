"""ATC's single-operator files, each element of which becomes a small ONNX model."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import quote

import numpy as np
import onnx
from onnx import TensorProto, helper
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from graphkiln.pipeline.options.faults import suggest
from graphkiln.pipeline.options.ge.config import Config, Place

_OPSET, _IR_VERSION = 21, 10
_FORMAT_CODES = {"NCHW": 0, "NHWC": 1, "ND": 2}


class _Type(NamedTuple):
    code: int  # GraphEngine's.
    onnx: int


_TYPES = {
    "float": _Type(0, TensorProto.FLOAT),
    "float32": _Type(0, TensorProto.FLOAT),
    "float16": _Type(1, TensorProto.FLOAT16),
    "int8": _Type(2, TensorProto.INT8),
    "int32": _Type(3, TensorProto.INT32),
    "uint8": _Type(4, TensorProto.UINT8),
    "int16": _Type(6, TensorProto.INT16),
    "uint16": _Type(7, TensorProto.UINT16),
    "uint32": _Type(8, TensorProto.UINT32),
    "int64": _Type(9, TensorProto.INT64),
    "uint64": _Type(10, TensorProto.UINT64),
    "double": _Type(11, TensorProto.DOUBLE),
    "bool": _Type(12, TensorProto.BOOL),
    "bfloat16": _Type(27, TensorProto.BFLOAT16),
}
_ATTRIBUTE_TYPES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (bool, int, float)},
    "string": str,
    "data_type": str,
    "list_bool": list[bool],
    "list_int": list[int],
    "list_float": list[float],
    "list_string": list[str],
    "list_list_int": list[list[int]],
}
_RENAMED = {"Maximum": "Max", "Minimum": "Min", "RealDiv": "Div", "AddV2": "Add", "Select": "Where"}

_Size = Annotated[int, Field(ge=-1, lt=2**31)]
Dims = dict[str, str]


class _Tensor(BaseModel):
    model_config = ConfigDict(extra="forbid")
    format: Literal["NCHW", "NHWC", "ND", "RESERVED"]
    type: str
    shape: list[_Size]
    name: str = ""
    shape_range: list[tuple[_Size, _Size]] = []
    is_const: bool = False
    const_value: list[int | float] = []
    # These matter only to Ascend's own layouts, and to ops with several lists of inputs.
    origin_format: str = ""
    origin_shape: list[int] = []
    dynamic_input: str = ""


class _Attribute(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str
    type: str
    value: Any


class _Operator(BaseModel):
    model_config = ConfigDict(extra="forbid")
    op: str
    name: str = ""
    input_desc: list[_Tensor]
    output_desc: Annotated[list[_Tensor], Field(min_length=1)]
    attr: list[_Attribute] = []
    compile_flag: int = 0


def read_single_ops(path: Path) -> dict[str, tuple[onnx.ModelProto, Dims]]:
    """Return each operator's model and the ranges of its dimensions, by file name."""
    file = Config(path, "--singleop", "E10023")
    models: dict[str, tuple[onnx.ModelProto, Dims]] = {}
    for index, operator in enumerate(file.json(list[_Operator])):
        builder = _Builder(file, (index,), operator)
        model = builder.model()
        name = quote(operator.name, safe="") or _default_name(index, operator)
        if name in models:
            raise file.bad((index, "name"), "another operator has this name")
        models[name] = model, builder.dims
    if not models:
        raise file.bad(1, "it lists no operator")
    return models


def _default_name(index: int, operator: _Operator) -> str:
    parts: list[object] = [index, operator.op]
    for tensor in [*operator.input_desc, *operator.output_desc]:
        if tensor.format != "RESERVED":
            parts += [_TYPES[tensor.type].code, _FORMAT_CODES[tensor.format], *tensor.shape]
    return "_".join(map(str, parts))[:200]


class _Builder:
    def __init__(self, file: Config, place: Place, operator: _Operator) -> None:
        self.dims: Dims = {}
        self.operator = operator
        self.graph = onnx.GraphProto(name="single_op")
        self._file = file
        self._place = place

    def model(self) -> onnx.ModelProto:
        operator = self.operator
        inputs = [self._declare("input_desc", *pair) for pair in enumerate(operator.input_desc)]
        outputs = [self._declare("output_desc", *pair) for pair in enumerate(operator.output_desc)]
        attributes = dict(map(self._attribute, range(len(operator.attr))))
        op = _RENAMED.get(operator.op, operator.op)
        if op not in _TRANSLATIONS and not (op.isascii() and onnx.defs.has(op, _OPSET)):
            known = [*_TRANSLATIONS, *(schema.name for schema in onnx.defs.get_all_schemas())]
            hint = f"{suggest(op, known)} Any ONNX operator may be named.".lstrip()
            raise self._file.bad((*self._place, "op"), f"there is no operator {op!r}", hint)
        try:
            if op in _TRANSLATIONS:
                _TRANSLATIONS[op](self, *inputs, **attributes)
                self.graph.node[-1].output[:] = outputs
            else:
                self.graph.node.append(helper.make_node(op, inputs, outputs, **attributes))
            opsets = [helper.make_opsetid("", _OPSET)]
            model = helper.make_model(self.graph, opset_imports=opsets, ir_version=_IR_VERSION)
            onnx.checker.check_model(model, full_check=True)
        except Exception as error:  # From a translation's signature, the checker or inference.
            reason = " ".join(str(error).split()).rpartition("() ")[2][:300].rstrip(".")
            raise self._file.bad(
                self._place, f"its tensors or attributes do not fit {op}: {reason}"
            ) from None
        return model

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        result = f"{op}/{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op, inputs, [result], **attributes))
        return result

    def _declare(self, side: str, index: int, tensor: _Tensor) -> str:
        place = (*self._place, side, index)
        if tensor.format == "RESERVED":  # An optional tensor that is left out.
            return ""
        if tensor.type not in _TYPES:
            hint = f"Choose from: {', '.join(_TYPES)}."
            raise self._file.bad((*place, "type"), f"there is no type {tensor.type!r}", hint)
        name, element = (
            tensor.name or f"{side.removesuffix('_desc')}{index}",
            _TYPES[tensor.type].onnx,
        )
        if side == "output_desc":
            sizes = [None if size < 0 else size for size in tensor.shape]
            self.graph.output.append(helper.make_tensor_value_info(name, element, sizes))
        elif tensor.is_const:
            if -1 in tensor.shape or len(tensor.const_value) != math.prod(tensor.shape):
                raise self._file.bad((*place, "const_value"), "it does not fill the shape")
            try:
                values = np.array(tensor.const_value, helper.tensor_dtype_to_np_dtype(element))
            except (OverflowError, ValueError, TypeError):
                raise self._file.bad((*place, "const_value"), "it does not fit the type") from None
            constant = onnx.numpy_helper.from_array(values.reshape(tensor.shape), name)
            self.graph.initializer.append(constant)
        else:
            shape = [f"{name}_{a}" if size < 0 else size for a, size in enumerate(tensor.shape)]
            self.graph.input.append(helper.make_tensor_value_info(name, element, shape))
            self._bound([size for size in shape if isinstance(size, str)], tensor, place)
        return name

    def _bound(self, free: list[str], tensor: _Tensor, place: Place) -> None:
        if tensor.shape_range and len(tensor.shape_range) != len(free):
            raise self._file.bad((*place, "shape_range"), "it needs one range for each -1")
        for name, (low, high) in zip(free, tensor.shape_range, strict=False):
            if low < 0 or 0 <= high < low:
                raise self._file.bad((*place, "shape_range"), f"[{low}, {high}] is no range")
            self.dims[name] = f"{low}..{'' if high < 0 else high}"

    def _attribute(self, index: int) -> tuple[str, Any]:
        attribute, place = self.operator.attr[index], (*self._place, "attr", index)
        if attribute.type not in _ATTRIBUTE_TYPES:
            hint = f"Choose from: {', '.join(_ATTRIBUTE_TYPES)}."
            raise self._file.bad((*place, "type"), f"there is no type {attribute.type!r}", hint)
        try:
            value = TypeAdapter(_ATTRIBUTE_TYPES[attribute.type]).validate_python(attribute.value)
            if attribute.type == "data_type":
                value = _TYPES[value.lower().removeprefix("dt_")].onnx
            return attribute.name, value
        except (ValueError, KeyError):
            raise self._file.bad((*place, "value"), f"it is no {attribute.type}") from None


# GraphEngine's operators that differ from ONNX's. The last node added gives the result.


def _matmul(
    to: _Builder,
    a: str,
    b: str,
    bias: str = "",
    offset_w: str = "",
    *,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
) -> None:
    _expect_no_offset(offset_w)
    if transpose_x1 or transpose_x2 or bias:
        to.add("Gemm", a, b, *filter(None, [bias]), transA=transpose_x1, transB=transpose_x2)
    else:
        to.add("MatMul", a, b)


def _batch_matmul(
    to: _Builder, a: str, b: str, *, adj_x1: bool = False, adj_x2: bool = False
) -> None:
    operands = [a, b]
    for index, adjoint in enumerate([adj_x1, adj_x2]):
        if adjoint:
            *batch, rows, columns = range(len(to.operator.input_desc[index].shape))
            operands[index] = to.add("Transpose", operands[index], perm=[*batch, columns, rows])
    to.add("MatMul", *operands)


def _gemm(
    to: _Builder,
    a: str,
    b: str,
    c: str,
    alpha: str,
    beta: str,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> None:
    product = to.add("Gemm", a, b, transA=transpose_a, transB=transpose_b)
    to.add("Add", to.add("Mul", product, alpha), to.add("Mul", c, beta))


def _conv2d(
    to: _Builder,
    x: str,
    weights: str,
    bias: str = "",
    offset_w: str = "",
    *,
    strides: list[int],
    pads: list[int],
    dilations: list[int] | None = None,
    groups: int = 1,
    data_format: str = "",
) -> None:
    _expect_no_offset(offset_w)
    channels_last = [tensor.format == "NHWC" for tensor in to.operator.input_desc[:2]]
    x, weights = (
        to.add("Transpose", name, perm=[0, 3, 1, 2]) if is_last else name
        for name, is_last in zip([x, weights], channels_last, strict=True)
    )
    spatial = slice(1, 3) if channels_last[0] else slice(2, 4)
    top, bottom, left, right = pads
    y = to.add(
        "Conv",
        *filter(None, [x, weights, bias]),
        strides=strides[spatial],
        dilations=(dilations or [1] * 4)[spatial],
        pads=[top, left, bottom, right],
        group=groups,
    )
    if channels_last[0]:
        to.add("Transpose", y, perm=[0, 2, 3, 1])


def _expect_no_offset(offset_w: str) -> None:
    if offset_w:
        raise ValueError("offset_w is not supported")


def _softmax(to: _Builder, x: str, *, axes: list[int] | None = None) -> None:
    [axis] = axes or [-1]
    to.add("Softmax", x, axis=axis)


def _cast(to: _Builder, x: str, *, dst_type: int = 0) -> None:
    to.add("Cast", x, to=_TYPES[to.operator.output_desc[0].type].onnx)


def _concat(to: _Builder, *parts: str, concat_dim: int, N: int = 0) -> None:
    to.add("Concat", *parts, axis=concat_dim)


_TRANSLATIONS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(["MatMul", "MatMulV2"], _matmul),
    **dict.fromkeys(["BatchMatMul", "BatchMatMulV2"], _batch_matmul),
    "Cast": _cast,
    "ConcatD": _concat,
    "Conv2D": _conv2d,
    "GEMM": _gemm,
    "SoftmaxV2": _softmax,
}
