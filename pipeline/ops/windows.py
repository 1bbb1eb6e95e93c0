"""The geometry that convolution and pooling share: a window that slides over spatial axes."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Index, Invalid, Number, Scalar, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim

Ints = Sequence[int]


@dataclass(frozen=True)
class Axis:
    inputs: Dim
    outputs: Dim
    taps: Dim
    stride: int = 1
    dilation: int = 1
    before: Dim = 0  # The padding.

    def input(self, output: Dim, tap: Dim) -> Dim:
        return output * self.stride + tap * self.dilation - self.before

    @property
    def stays_inside(self) -> bool:
        last = self.input(self.outputs - 1, self.taps - 1)
        return dims.proves(-self.before) and dims.proves(self.inputs - 1 - last)


@dataclass(frozen=True)
class Window:
    """ONNX's attributes, checked, with an entry for each spatial axis."""

    taps: tuple[Dim, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    auto_pad: str

    @classmethod
    def over(
        cls,
        x: Tensor,
        taps: Sequence[Dim],
        strides: Ints,
        dilations: Ints,
        pads: Ints,
        auto_pad: str,
    ) -> "Window":
        rank = x.rank - 2
        if rank < 1 or len(taps) != rank:
            raise Invalid(f"a window of {len(taps)} axes does not fit the shape {list(x.shape)}")
        if auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
            raise Invalid(f"its auto_pad {auto_pad!r} is not known")
        for size in taps:
            ir.require(size - 1, "its window is empty")
        return cls(
            tuple(taps),
            per_axis("strides", strides, rank, least=1),
            per_axis("dilations", dilations, rank, least=1),
            per_axis("pads", () if auto_pad == "VALID" else pads, 2 * rank, least=0),
            auto_pad,
        )

    @property
    def keeps_size(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def reach(self, axis: int) -> Dim:
        return (self.taps[axis] - 1) * self.dilations[axis] + 1

    def split(self, padding: Dim) -> tuple[Dim, Dim]:
        """Divide an axis's padding between its ends."""
        before = padding // 2 if self.auto_pad == "SAME_UPPER" else padding - padding // 2
        return before, padding - before

    def padding(self, axis: int, size: Dim) -> tuple[Dim, Dim]:
        if not self.keeps_size:
            return self.pads[axis], self.pads[axis + len(self.taps)]
        stride = self.strides[axis]
        covered = (dims.ceil_div(size, stride) - 1) * stride + self.reach(axis)
        return self.split(dims.maximum(covered - size, 0))

    def slide(self, sizes: Sequence[Dim]) -> list[Axis]:
        """Take the windows that lie within the padded input, and require one on each axis."""
        return [self._axis(n, size, self._whole(n, size), 1) for n, size in enumerate(sizes)]

    def pool(self, sizes: Sequence[Dim], ceil_mode: bool) -> list[Axis]:
        """Take the windows that ONNX Runtime pools. They may overhang, and there may be none."""
        count = self._overhanging if ceil_mode else self._truncated
        count = self._whole if self.keeps_size else count
        return [self._axis(n, size, count(n, size), 0) for n, size in enumerate(sizes)]

    def _axis(self, axis: int, size: Dim, outputs: Dim, fewest: int) -> Axis:
        ir.require(size - 1, f"its input is empty on axis {axis + 2}")
        reason = f"its window is larger than its padded input on axis {axis + 2}"
        ir.require(outputs - fewest, reason)
        before, _ = self.padding(axis, size)
        return Axis(
            size, outputs, self.taps[axis], self.strides[axis], self.dilations[axis], before
        )

    def _room(self, axis: int, size: Dim) -> Dim:
        return size + dims.total(self.padding(axis, size)) - self.reach(axis)

    def _whole(self, axis: int, size: Dim) -> Dim:
        if self.keeps_size:
            return dims.ceil_div(size, self.strides[axis])
        return self._room(axis, size) // self.strides[axis] + 1

    def _overhanging(self, axis: int, size: Dim) -> Dim:
        """A window may overhang the end, but not start in the padding there."""
        stride, before = self.strides[axis], self.pads[axis]
        steps = dims.ceil_div(self._room(axis, size), stride)
        return dims.minimum(steps, (before + size - 1) // stride) + 1

    def _truncated(self, axis: int, size: Dim) -> Dim:
        """ONNX Runtime rounds towards zero, so a window too long by less than a stride counts."""
        stride, whole, least_room = self.strides[axis], self._whole(axis, size), self._room(axis, 1)
        if stride == 1 or dims.proves(least_room):
            return whole
        if dims.proves(least_room + stride - 1):
            return dims.maximum(whole, 1)
        return dims.maximum(
            whole, dims.minimum(dims.ceil_div(self._room(axis, size), stride), 0) + 1
        )


def per_axis(name: str, values: Ints, count: int, *, least: int) -> tuple[int, ...]:
    """Check an attribute, whose default is its least value."""
    if values and (len(values) != count or min(values) < least):
        raise Invalid(f"its {name} {list(values)} are not {count} numbers of at least {least}")
    return tuple(values) or (least,) * count


def positions(axes: Sequence[Axis], outputs: Index, taps: Index) -> Index:
    return tuple(axis.input(o, t) for axis, o, t in zip(axes, outputs, taps, strict=True))


def read(x: Tensor, leading: Index, axes: Sequence[Axis], place: Index) -> Scalar:
    """Read the pixel at `place`, or if that is in the padding, the nearest one."""
    spatial = zip(axes, place, strict=True)
    return x[
        [*leading, *(i if a.stays_inside else dims.clamp(i, 0, a.inputs - 1) for a, i in spatial)]
    ]


def unless_padding(
    value: Scalar, axes: Sequence[Axis], place: Index, fill: Scalar | Number
) -> Scalar:
    spatial = zip(axes, place, strict=True)
    flags = [ir.within(i, axis.inputs) for axis, i in spatial if not axis.stays_inside]
    return ir.where(functools.reduce(operator.and_, flags), value, fill) if flags else value
