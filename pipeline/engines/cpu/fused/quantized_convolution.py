"""A convolution of dequantized operands, run on their bytes."""

from dataclasses import dataclass, replace

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.fused.convolution import Layer
from graphkiln.pipeline.engines.fused import Fused, T
from graphkiln.pipeline.ops.epilogues import Codes
from graphkiln.pipeline.ops.integer_convolution import as_product, is_product
from graphkiln.pipeline.ops.products import IntegerLinear


@dataclass(frozen=True, kw_only=True)
class QuantizedConv(Fused[T]):
    """Its result goes through the layer's epilogue, or times `factor` is rounded to `codes`."""

    x: T
    x_scale: T
    x_zero_point: T | None
    layer: Layer[T]  # Neither transposed nor with folds.
    w_zero_point: T | None
    factor: float = 1.0
    codes: Codes | None = None

    def lower(self: "QuantizedConv[Tensor]") -> Tensor:
        layer, factor = self.layer, self.factor
        w, residual = layer.weights, layer.residual
        if not is_product(layer.geometry.group, w, self.w_zero_point, layer.scales):
            raise ir.Unsupported("it has groups, or its filters are not constant")
        window = layer.geometry.window(self.x, w)
        rows, part = as_product(self.x, self.x_zero_point, w, self.w_zero_point, window)
        shape = (rows.shape[0], w.shape[0], *rows.shape[1:-1])
        product = IntegerLinear(
            rows,
            [replace(part, scales=layer.scales, bias=layer.bias, alpha=factor, beta=factor)],
            scale=self.x_scale,
            zero_point=self.x_zero_point,
            residual=residual and ir.move_axis(ir.broadcast_to(residual, shape), 1, -1),
            epilogue=layer.epilogue,
            codes=self.codes,
        )
        return ir.move_axis(ir.solve(product), -1, 1)
