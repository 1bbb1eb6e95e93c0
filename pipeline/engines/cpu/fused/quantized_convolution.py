"""A convolution of bytes, with the conversions before and after it."""

from dataclasses import dataclass, field, replace

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.fused.convolution import Layer
from graphkiln.pipeline.engines.fused import Fused, T
from graphkiln.pipeline.ops.convolution import Convolution
from graphkiln.pipeline.ops.integer_convolution import (
    IntegerConvolution,
    Requantization,
    has_kernel,
    integer_weights,
    scalar_zero_point,
)
from graphkiln.pipeline.ops.operands import as_weight


@dataclass(frozen=True, kw_only=True)
class QuantizedConv(Fused[T]):
    x: T
    x_scale: T
    x_zero_point: T | None
    layer: Layer[T]  # It has scales, and no folds.
    w_zero_point: T | None
    offsets: T | None = None  # A bias of integers.
    requantization: Requantization[T] = field(default_factory=Requantization)

    def lower(self: "QuantizedConv[Tensor]") -> Tensor:
        layer = self.layer
        if not has_kernel(layer.weights, self.w_zero_point, layer.scales):
            raise ir.Unsupported("its filters are not constant, or have over three axes")
        zero_point = scalar_zero_point(self.x, self.x_zero_point)

        def solve(c: Convolution) -> Tensor:
            scales = c.filters.scales and as_weight(c.filters.scales)
            problem = IntegerConvolution(
                c.x,
                zero_point,
                replace(c.filters, scales=scales),
                c.axes,
                self.x_scale,
                self.offsets,
                layer.residual,
                layer.epilogue,
                self.requantization,
            )
            return ir.solve(problem)

        weights = integer_weights(layer.weights, self.w_zero_point, axis=int(layer.transposed))
        c = replace(layer, weights=weights).on(self.x)
        return solve(c) if isinstance(c, Convolution) else c.lower(solve, zero=zero_point[()])
