"""Transposed convolution, as ordinary convolutions.

With stride s, the result at s * q + p gathers the taps p, p + s, ... of the inputs q, q - 1, ...
So each phase p is a convolution with stride 1, and phases with equally many taps can be further
filters of one convolution. The result is a view that interleaves them.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Scalar, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.ops.convolution import Convolution, Filters, Geometry, checked_filters
from graphkiln.pipeline.ops.operands import as_weight
from graphkiln.pipeline.ops.registry import lowering
from graphkiln.pipeline.ops.windows import Axis, Ints, Window, per_axis

_Convolve = Callable[[Convolution], Tensor]


@lowering("ConvTranspose", widen=False)
def transposed_convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    geometry: Geometry,
    output_padding: Ints = (),
    output_shape: Ints = (),
) -> Tensor:
    axes = transposed_axes(geometry.window(x, w), x.shape[2:], output_padding, output_shape)
    filters = checked_filters(x, w, bias, geometry.group, transposed=True)
    return TransposedConvolution(x.cast(x.dtype.wide), filters, axes).lower().cast(x.dtype)


def transposed_axes(
    window: Window, sizes: Sequence[Dim], output_padding: Ints, output_shape: Ints
) -> list[Axis]:
    """Return the axes of the convolution whose transpose this is: `inputs` are the results."""
    extras = per_axis("output_padding", output_padding, len(sizes), least=0)
    wanted = output_shape and per_axis(
        "output_shape", output_shape[-len(sizes) :], len(sizes), least=1
    )
    axes = []
    for axis, size in enumerate(sizes):
        stride = window.strides[axis]
        whole = (size - 1) * stride + window.reach(axis) + extras[axis]
        if wanted:
            length: Dim = wanted[axis]
            before, _ = window.split(dims.maximum(whole - length, 0))
        else:
            cut = dims.maximum(whole - size * stride, 0)
            before, after = window.split(cut) if window.keeps_size else window.padding(axis, size)
            length = whole - before - after
        ir.require(dims.minimum(size, length) - 1, f"it is empty on axis {axis + 2}")
        axes.append(Axis(length, size, window.taps[axis], stride, window.dilations[axis], before))
    return axes


@dataclass(frozen=True)
class _Phases:
    """Neighbouring phases of one axis, which have the same number of taps."""

    axis: Axis
    first: int
    count: int
    taps: Dim

    def tap(self, phase: Dim, tap: Dim) -> Dim:
        return self.first + phase + (self.taps - 1 - tap) * self.axis.stride

    def slide(self) -> Axis:
        """Return the ordinary convolution's axis. It skips the steps that padding cuts off."""
        a = self.axis
        steps = dims.ceil_div(a.before % a.stride + a.inputs, a.stride)
        before = (self.taps - 1) * a.dilation - a.before // a.stride
        return Axis(a.outputs, steps, self.taps, 1, a.dilation, before)


@dataclass(frozen=True)
class TransposedConvolution:
    x: Tensor
    filters: Filters
    axes: Sequence[Axis]  # Those of the convolution whose transpose this is.

    def lower(self, convolve: _Convolve = Convolution.lower, zero: Scalar | int = 0) -> Tensor:
        """`zero` is the element of `x` that stands for 0."""
        x, filters, axes = self.x, self.filters, list(self.axes)
        for number, axis in enumerate(axes):
            if not _has_phases(axis):
                x = _insert_zeros(x, number + 2, axis.stride, zero)
                axes[number] = replace(axis, outputs=x.shape[number + 2], stride=1)
        mixes = list(itertools.product(*map(_phases, axes)))
        parts = [_convolve(x, filters, phases, convolve) for phases in mixes]
        whole = parts[0]
        if len(parts) > 1:
            outer = whole.shape[: len(axes) + 2]
            whole = ir.Assembly(whole.dtype, (*outer, *(a.stride for a in axes), whole.shape[-1]))
            for part, phases in zip(parts, mixes, strict=True):
                whole.place(part, [*[0] * len(outer), *(p.first for p in phases), 0])
        share = filters.weights.shape[1]

        def element(image: Dim, filter_: Dim, *pixel: Dim) -> Scalar:
            places = [(i + a.before % a.stride, a.stride) for i, a in zip(pixel, axes, strict=True)]
            group, within = ir.split_index(filter_, [filters.groups, share])
            return whole[
                [image, *(i // s for i, s in places), group, *(i % s for i, s in places), within]
            ]

        return ir.Map((x.shape[0], filters.count, *(axis.inputs for axis in axes)), element)


def _has_phases(axis: Axis) -> bool:
    whole = isinstance(axis.taps, int) and axis.taps >= axis.stride and axis.dilation == 1
    return whole or axis.stride == 1


def _phases(axis: Axis) -> list[_Phases]:
    taps, longer = axis.taps // axis.stride, dims.typical(axis.taps % axis.stride)
    both = [_Phases(axis, 0, longer, taps + 1), _Phases(axis, longer, axis.stride - longer, taps)]
    return [phases for phases in both if phases.count]


def _insert_zeros(x: Tensor, axis: int, stride: int, zero: Scalar | int) -> Tensor:
    def element(*index: Dim) -> Scalar:
        value = x[ir.replaced(index, axis, index[axis] // stride)]
        return ir.where(ir.within(index[axis] % stride, 1), value, zero)

    return ir.Map(ir.replaced(x.shape, axis, (x.shape[axis] - 1) * stride + 1), element)


def _convolve(
    x: Tensor, filters: Filters, phases: Sequence[_Phases], convolve: _Convolve
) -> Tensor:
    """Return `[image, *steps, group, *phases, filter]`."""
    groups, share, channels = filters.weights.shape[:3]
    counts, taps = [p.count for p in phases], [p.taps for p in phases]
    rank = len(phases)

    def weight(group: Dim, *index: Dim) -> Scalar:
        places = zip(phases, index[:rank], index[-rank:], strict=True)
        return filters.weights[[group, *index[rank:-rank], *(p.tap(n, t) for p, n, t in places)]]

    split = (groups, *counts, share)
    picked = ir.Map((*split, channels, *taps), weight)
    weights = ir.reshape(picked, (groups, dims.product(split[1:]), channels, *taps))

    def repeated(vector: Tensor | None) -> Tensor | None:
        if vector is None:
            return None
        each = ir.broadcast_to(ir.reshape(vector, (groups, *[1] * rank, share)), split)
        return as_weight(ir.reshape(each, [each.size]), vector)

    merged = Filters(weights, repeated(filters.bias), repeated(filters.scales), filters.constant)
    y = convolve(Convolution(x, merged, [p.slide() for p in phases]))
    return ir.reshape(ir.move_axis(y, 1, -1), (y.shape[0], *y.shape[2:], *split))
