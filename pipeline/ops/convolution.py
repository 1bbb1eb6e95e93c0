"""Convolution."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Index, Invalid, Scalar, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim, Shape
from graphkiln.pipeline.graph.dtypes import FLOAT32, DType
from graphkiln.pipeline.ops.epilogues import NO_EPILOGUE, Epilogue
from graphkiln.pipeline.ops.registry import lowering
from graphkiln.pipeline.ops.windows import Axis, Ints, Window, positions, read, unless_padding


@dataclass(frozen=True)
class Geometry:
    """The attributes that every kind of convolution has."""

    auto_pad: str = "NOTSET"
    dilations: Ints = ()
    group: int = 1
    kernel_shape: Ints = ()
    pads: Ints = ()
    strides: Ints = ()

    def window(self, x: Tensor, weights: Tensor) -> Window:
        """The weights give its taps, and `kernel_shape` may repeat them."""
        taps = weights.shape[2:]
        if stated := self.kernel_shape:
            ir.require_equal(len(stated), len(taps), "the ranks of kernel_shape and its window")
            what = "kernel_shape and its weights' sizes"
            taps = tuple(ir.require_equal(a, b, what) for a, b in zip(stated, taps, strict=True))
        return Window.over(x, taps, self.strides, self.dilations, self.pads, self.auto_pad)


@dataclass(frozen=True)
class Filters:
    weights: Tensor  # [group, filter, channel, *taps], perhaps of a narrow type.
    bias: Tensor | None = None
    scales: Tensor | None = None  # Each filter's weights are multiplied by its scale.
    constant: bool = False  # The weights and the scales can be packed at compile time.

    @property
    def groups(self) -> Dim:
        return self.weights.shape[0]

    @property
    def count(self) -> Dim:
        return self.groups * self.weights.shape[1]

    @property
    def channels(self) -> Dim:
        return self.weights.shape[2]

    def widened(self, dtype: DType) -> Tensor:
        wide = self.weights.cast(dtype)
        shape = [*wide.shape[:2], *[1] * (wide.rank - 2)]
        return wide * ir.reshape(self.scales, shape) if self.scales else wide


@dataclass(frozen=True)
class Convolution(ir.FloatProducts):
    """The images, the residual and the result have their channels on axis 1."""

    x: Tensor
    filters: Filters
    axes: Sequence[Axis]
    residual: Tensor | None = None
    epilogue: Epilogue = NO_EPILOGUE

    @property
    def shape(self) -> Shape:
        return (self.x.shape[0], self.filters.count, *(axis.outputs for axis in self.axes))

    @property
    def is_bare(self) -> bool:
        return self.residual is None and self.epilogue == NO_EPILOGUE

    @property
    def flops(self) -> Dim:
        return 2 * dims.product((*self.shape, *self.filters.weights.shape[2:]))

    @property
    def is_depthwise(self) -> bool:
        return self.filters.groups != 1 and self.filters.weights.shape[1:3] == (1, 1)

    def lower(self) -> Tensor:
        """State it as a problem, if it is float32 with up to three axes and filters of one size."""
        sizes = dims.static(self.filters.weights.shape)
        if self.x.dtype is FLOAT32 and len(self.axes) <= 3 and sizes and all(sizes):
            return ir.solve(self)
        self.require_bare()
        return self._sum_in_loops()

    def results(self) -> list[ir.TensorType]:
        return [(FLOAT32, self.shape)]

    def loops(self) -> Tensor | None:
        return self._sum_in_loops() if ir.is_weight(self.x) and self.is_bare else None

    def require_bare(self) -> None:
        if not self.is_bare:
            raise ir.Unsupported("the convolution ends in a generated loop")

    def add_bias(self, sums: Tensor) -> Tensor:
        bias = self.filters.bias
        return sums + ir.reshape(bias, [self.shape[1], *[1] * len(self.axes)]) if bias else sums

    def _sum_in_loops(self) -> Tensor:
        weights, axes = self.filters.widened(self.x.dtype), self.axes

        def term(index: Index, inner: Index) -> Scalar:
            group, filter_ = ir.split_index(index[1], weights.shape[:2])
            place = positions(axes, index[2:], inner[1:])
            value = read(self.x, (index[0], group * self.filters.channels + inner[0]), axes, place)
            return unless_padding(value, axes, place, 0) * weights[(group, filter_, *inner)]

        return self.add_bias(ir.reduction("add", self.shape, weights.shape[2:], term))


@lowering("Conv", widen=False)
def convolve(x: Tensor, w: Tensor, bias: Tensor | None = None, *, geometry: Geometry) -> Tensor:
    window, filters = geometry.window(x, w), checked_filters(x, w, bias, geometry.group)
    y = Convolution(x.cast(x.dtype.wide), filters, window.slide(x.shape[2:])).lower()
    return y.cast(x.dtype)


def checked_filters(
    x: Tensor, w: Tensor, bias: Tensor | None, groups: int, transposed: bool = False
) -> Filters:
    if groups < 1:
        raise Invalid(f"it has {groups} groups")
    ir.require(-(w.shape[0] % groups), f"its weights do not divide into {groups} groups")
    share = w.shape[0] // groups
    split = ir.Map((groups, share, *w.shape[1:]), lambda g, n, *rest: w[(g * share + n, *rest)])
    grouped = ir.move_axis(split, 1, 2) if transposed else split
    filters = Filters(grouped, bias and bias.cast(bias.dtype.wide), constant=ir.is_weight(w))
    ir.require_equal(x.shape[1], groups * grouped.shape[2], "its input's and weights' channels")
    if bias:
        ir.require_equal(bias.rank, 1, "the ranks of its bias and of a vector")
        ir.require_equal(bias.shape[0], filters.count, "the numbers of its biases and filters")
    return filters
