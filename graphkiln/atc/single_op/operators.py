"""GraphEngine's operators that differ from ONNX's. A ValueError says what does not fit."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import onnx
from onnx import TensorProto

from graphkiln.atc.single_op.builder import Builder

_Translation = Callable[..., str | Sequence[str]]

RENAMED = {"Maximum": "Max", "Minimum": "Min", "RealDiv": "Div", "AddV2": "Add"}
RENAMED |= dict.fromkeys(["Select", "SelectV2"], "Where")
RENAMED |= {f"Logical{op}": op for op in ("And", "Or", "Not")}
RENAMED |= {f"{op}Equal": f"{op}OrEqual" for op in ("Less", "Greater")}

ELEMENTWISE = frozenset(
    [
        *("Abs", "Add", "AddN", "Cast", "Div", "Exp", "Gelu", "Log", "Max", "Min", "Mul", "Neg"),
        *("Pow", "Relu", "Rsqrt", "Sigmoid", "Sqrt", "Square", "Sub", "Tanh"),
    ]
)

_TO_CHANNELS_FIRST = {"NHWC": [0, 3, 1, 2], "HWCN": [3, 2, 0, 1]}


def find_translation(
    op: str, inputs: Sequence[str], attributes: Mapping[str, Any]
) -> _Translation | None:
    """Where ONNX has the same name, GraphEngine's meaning holds if the arguments are its own."""
    if op not in TRANSLATIONS:
        return None
    signature = inspect.signature(TRANSLATIONS[op])
    try:
        signature.bind(None, *inputs, **attributes)
    except TypeError as error:
        if onnx.defs.has(op):
            return None
        unknown = [name for name in attributes if name not in signature.parameters]
        raise ValueError(f"it has no attribute {unknown[0]!r}" if unknown else str(error)) from None
    return TRANSLATIONS[op]


def _matmul(
    to: Builder,
    a: str,
    b: str,
    bias: str = "",
    offset_w: str = "",
    *,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
    offset_x: int = 0,
) -> str:
    _expect_no_offset(offset_w, offset_x)
    operands = [to.as_output(a), to.as_output(b)]
    for index, transposed in enumerate([transpose_x1, transpose_x2]):
        if transposed:
            *batch, rows, columns = range(len(to.operator.input_desc[index].shape))
            operands[index] = to.add("Transpose", operands[index], perm=[*batch, columns, rows])
    product = to.add("MatMul", *operands)
    return to.add("Add", product, to.as_output(bias)) if bias else product


def _batch_matmul(
    to: Builder, *inputs: str, adj_x1: bool = False, adj_x2: bool = False, offset_x: int = 0
) -> str:
    return _matmul(to, *inputs, transpose_x1=adj_x1, transpose_x2=adj_x2, offset_x=offset_x)


def _gemm(
    to: Builder,
    a: str,
    b: str,
    c: str,
    alpha: str,
    beta: str,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> str:
    product = _matmul(to, a, b, transpose_x1=transpose_a, transpose_x2=transpose_b)
    c, alpha, beta = map(to.as_output, [c, alpha, beta])
    return to.add("Add", to.add("Mul", product, alpha), to.add("Mul", c, beta))


def _conv2d(
    to: Builder,
    x: str,
    weights: str,
    bias: str = "",
    offset_w: str = "",
    *,
    strides: list[int],
    pads: list[int],
    dilations: Sequence[int] = (1, 1, 1, 1),
    groups: int = 1,
    data_format: str = "",
    offset_x: int = 0,
) -> str:
    _expect_no_offset(offset_w, offset_x)
    spatial = slice(1, 3) if to.operator.input_desc[0].format == "NHWC" else slice(2, 4)
    top, bottom, left, right = pads
    operands = filter(None, [_channels_first(to, x, 0), _channels_first(to, weights, 1), bias])
    y = to.add(
        "Conv",
        *map(to.as_output, operands),
        strides=strides[spatial],
        dilations=dilations[spatial],
        pads=[top, left, bottom, right],
        group=groups,
    )
    return _in_output_format(to, y)


def _resize_bilinear(
    to: Builder, x: str, size: str, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> str:
    centres = "half_pixel" if half_pixel_centers else "asymmetric"
    image = to.as_output(_channels_first(to, x, 0))
    sizes = to.add("Concat", to.add("Shape", image, end=2), _as_indices(to, size), axis=0)
    mode = "align_corners" if align_corners else centres
    y = to.add("Resize", image, "", "", sizes, mode="linear", coordinate_transformation_mode=mode)
    return _in_output_format(to, y)


def _channels_first(to: Builder, x: str, position: int) -> str:
    order = _TO_CHANNELS_FIRST.get(to.operator.input_desc[position].format)
    return to.add("Transpose", x, perm=order) if order else x


def _in_output_format(to: Builder, y: str) -> str:
    """An output whose format is ND has that of the first input."""
    formats = (to.operator.output_desc[0].format, to.operator.input_desc[0].format)
    channels_last = next((each == "NHWC" for each in formats if each != "ND"), False)
    return to.add("Transpose", y, perm=[0, 2, 3, 1]) if channels_last else y


def _expect_no_offset(offset_w: str, offset_x: int) -> None:
    if offset_w or offset_x:
        raise ValueError("offset_w, and an offset_x other than 0, are not supported")


def _softmax(op: str, to: Builder, x: str, *, axes: Sequence[int] = (-1,)) -> str:
    if len(axes) != 1:
        raise ValueError("axes must name one axis")
    return to.add(op, x, axis=axes[0])


def _cast(to: Builder, x: str, *, dst_type: int = 0, truncate: bool = False) -> str:
    if truncate and not any("int" in tensor.type for tensor in to.operator.tensors):
        raise ValueError("truncate is not supported between floats, which are rounded to nearest")
    return to.as_output(x)


def _concat(to: Builder, *parts: str, concat_dim: int, N: int = 0) -> str:
    return to.add("Concat", *parts, axis=concat_dim)


def _add_all(to: Builder, *terms: str, N: int = 0) -> str:
    return reduce(partial(to.add, "Add"), map(to.as_output, terms))


def _reduce(op: str, to: Builder, x: str, axes: str, *, keep_dims: bool) -> str:
    return to.add(op, x, _as_indices(to, axes), keepdims=keep_dims)


def _reduce_fixed(op: str, to: Builder, x: str, *, axes: list[int], keep_dims: bool = False) -> str:
    return to.add(op, x, to.integers(axes), keepdims=keep_dims)


def _arg_extreme(op: str, to: Builder, x: str, dimension: str, *, dtype: int = 0) -> str:
    (axis,) = _constant_input(to, 1)
    return to.as_output(to.add(op, x, axis=axis, keepdims=0))


def _top_k(
    to: Builder, x: str, k: str, *, sorted: bool = True, largest: bool = True, dim: int = -1
) -> list[str]:
    keywords = {"axis": dim, "largest": largest, "sorted": sorted}
    values, indices = to.add_several("TopK", 2, x, _as_indices(to, k), **keywords)
    return [values, to.as_output(indices, 1)]


def _slice(to: Builder, x: str, offsets: str, size: str) -> str:
    """A size of -1 reaches to the end."""
    starts, sizes = _as_indices(to, offsets), _as_indices(to, size)
    is_open = to.add("Equal", sizes, to.integers([-1]))
    ends = to.add("Where", is_open, to.add("Shape", x), to.add("Add", starts, sizes))
    return to.add("Slice", x, starts, ends)


def _as_indices(to: Builder, x: str) -> str:
    return to.add("Reshape", to.add("Cast", x, to=TensorProto.INT64), to.integers([-1]))


def _constant_input(to: Builder, position: int) -> list[int]:
    tensor = to.operator.input_desc[position]
    if not tensor.is_const:
        raise ValueError(f"input {position} needs is_const and a const_value")
    return [int(number) for number in tensor.const_value]


_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")

TRANSLATIONS: dict[str, _Translation] = {
    **dict.fromkeys(["MatMul", "MatMulV2"], _matmul),
    **dict.fromkeys(["BatchMatMul", "BatchMatMulV2"], _batch_matmul),
    **{op: partial(_reduce, op) for op in _REDUCTIONS},
    **{f"{op}D": partial(_reduce_fixed, op) for op in _REDUCTIONS},
    **{f"{op}V2": partial(_softmax, op) for op in ("Softmax", "LogSoftmax")},
    "AddN": _add_all,
    "ArgMaxV2": partial(_arg_extreme, "ArgMax"),
    "ArgMin": partial(_arg_extreme, "ArgMin"),
    "Cast": _cast,
    "ConcatD": _concat,
    "Conv2D": _conv2d,
    "GatherV2": lambda to, x, at, axis: to.add("Gather", x, at, axis=_constant_input(to, 2)[0]),
    "GEMM": _gemm,
    "ResizeBilinearV2": _resize_bilinear,
    "Rsqrt": lambda to, x: to.add("Reciprocal", to.add("Sqrt", x)),
    "Slice": _slice,
    "Square": lambda to, x: to.add("Mul", x, x),
    "TopK": _top_k,
    "Transpose": lambda to, x, perm: to.add("Transpose", x, perm=_constant_input(to, 1)),
    "TransposeD": lambda to, x, *, perm: to.add("Transpose", x, perm=perm),
    "Where": lambda to, x: to.as_output(to.add("Transpose", to.add("NonZero", x))),
}
