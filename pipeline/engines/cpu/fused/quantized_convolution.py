"""A convolution of bytes, with the conversions before and after it."""

from dataclasses import dataclass, field, replace

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.fused.convolution import Layer
from graphkiln.pipeline.engines.fused import Fused, T
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.ops.convolution import Convolution, checked_filters
from graphkiln.pipeline.ops.integer_convolution import (
    IntegerConvolution,
    Requantization,
    has_kernel,
    integer_weights,
    scalar_zero_point,
)
from graphkiln.pipeline.ops.operands import as_weight
from graphkiln.pipeline.ops.windows import Axis


@dataclass(frozen=True, kw_only=True)
class QuantizedConv(Fused[T]):
    x: T
    x_scale: T
    x_zero_point: T | None
    layer: Layer[T]  # It has scales, and no folds.
    w_zero_point: T | None
    offsets: T | None = None  # A bias of integers.
    requantization: Requantization[T] = field(default_factory=Requantization)
    is_product: bool = False  # A MatMul: each row is a pixel, and the weights are its matrix.

    def lower(self: "QuantizedConv[Tensor]") -> Tensor:
        layer = self.layer
        if not has_kernel(layer.weights, self.w_zero_point, layer.scales):
            raise ir.Unsupported("its filters are not constant, or have over three axes")
        filter_axis = int(layer.transposed or self.is_product)
        weights = integer_weights(layer.weights, self.w_zero_point, filter_axis)
        if self.is_product:
            return self._multiply(weights)
        c = replace(layer, weights=weights).on(self.x)
        if isinstance(c, Convolution):
            return self._solve(c)
        return c.lower(self._solve, zero=scalar_zero_point(self.x, self.x_zero_point)[()])

    def _multiply(self: "QuantizedConv[Tensor]", matrix: Tensor) -> Tensor:
        shape, rows = (*self.x.shape[:-1], matrix.shape[1]), dims.product(self.x.shape[:-1])

        def as_image(x: Tensor) -> Tensor:
            return ir.move_axis(ir.reshape(x, [1, rows, x.shape[-1]]), -1, 1)

        x, term = as_image(self.x), self.layer.residual
        weights = ir.unsqueeze(ir.transpose(matrix, [1, 0]), 2)
        filters = replace(checked_filters(x, weights, None, 1), scales=self.layer.scales)
        residual = term and as_image(ir.broadcast_to(term, shape))
        y = self._solve(Convolution(x, filters, [Axis(rows, rows, taps=1)], residual))
        return ir.reshape(ir.move_axis(y, 1, -1), shape)

    def _solve(self: "QuantizedConv[Tensor]", c: Convolution) -> Tensor:
        problem = IntegerConvolution(
            c.x,
            scalar_zero_point(self.x, self.x_zero_point),
            replace(c.filters, scales=c.filters.scales and as_weight(c.filters.scales)),
            c.axes,
            self.x_scale,
            self.offsets,
            c.residual,
            self.layer.epilogue,
            self.requantization,
        )
        return ir.solve(problem)
