"""Operators that ONNX dropped in opset 10, but that old models have and ONNX Runtime runs."""

from collections.abc import Sequence

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor
from graphkiln.pipeline.ops.activations import softplus
from graphkiln.pipeline.ops.indexing import slice_
from graphkiln.pipeline.ops.normalisation import per_channel
from graphkiln.pipeline.ops.registry import lowering

lowering("DynamicSlice", widen=False)(slice_)


@lowering("ImageScaler")
def image_scaler(x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Tensor:
    return x * scale + per_channel(ir.constant(bias, x.dtype), x) if bias else x * scale


@lowering("ParametricSoftplus")
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return softplus(x * beta) * alpha


@lowering("Crop", widen=False)
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    if x.rank != 4 or len(border) != 4 or len(scale) not in (0, 2) or min(border) < 0:
        raise Invalid("it needs an image, four borders and perhaps a height and a width")
    left, top, right, bottom = border
    for axis, start, end in (2, top, bottom), (3, left, right):
        count = ir.as_size(scale[axis - 2] if scale else x.shape[axis] - start - end, "a size")
        ir.require(x.shape[axis] - start - count, "its window runs past the image")
        x = ir.narrow(x, axis, start, count)
    return x
