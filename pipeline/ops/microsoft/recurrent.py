"""The LSTM that dynamic quantization makes."""

from dataclasses import dataclass
from typing import Any

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.ops.microsoft import DOMAIN
from graphkiln.pipeline.ops.microsoft.quantized import dynamic_quantize_matmul
from graphkiln.pipeline.ops.operands import as_weight, slice_at, with_shape
from graphkiln.pipeline.ops.recurrent import Recurrence, Weights, lstm
from graphkiln.pipeline.ops.registry import lowering


@dataclass(frozen=True)
class _QuantizedWeights(Weights):
    """What they multiply is quantized as DynamicQuantizeLinear would do it."""

    scales: Tensor
    zero_points: Tensor

    def times(self, x: Tensor, direction: int, first: Dim, count: Dim) -> Tensor:
        def own(values: Tensor) -> Tensor:
            part = slice_at(values, 0, direction)
            return as_weight(ir.narrow(part, 0, first, count) if part.rank else part, values)

        matrix = self.matrix(direction, first, count)
        return dynamic_quantize_matmul(x, matrix, own(self.scales), own(self.zero_points))


@lowering("DynamicQuantizeLSTM", domain=DOMAIN)
def dynamic_quantize_lstm(
    x: Tensor, w: Tensor, r: Tensor, *others: Any, recurrence: Recurrence, input_forget: int = 0
) -> list[Tensor]:
    *optional, w_scales, w_zero_points, r_scales, r_zero_points = others

    def weights(codes: Tensor, scales: Tensor, zero_points: Tensor) -> Weights:
        ir.require_equal(codes.rank, 3, "the rank of its weights and 3")
        shape = (codes.shape[0], codes.shape[2])[: scales.rank]
        with_shape(scales, shape, "scales")
        with_shape(zero_points, shape, "zero points")
        return _QuantizedWeights(ir.transpose(codes, [0, 2, 1]), codes, scales, zero_points)

    both = weights(w, w_scales, w_zero_points), weights(r, r_scales, r_zero_points)
    return lstm(x, *both, *optional, recurrence=recurrence, input_forget=input_forget)
