"""A convolution of dequantized operands, run on their bytes."""

from collections.abc import Sequence
from dataclasses import replace

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.kernels.gemm.call import integer_linear
from graphkiln.pipeline.engines.cpu.kernels.integer_gemm.packing import Codes
from graphkiln.pipeline.engines.cpu.kernels.tiles.epilogue import Epilogue
from graphkiln.pipeline.graph.model import OWN_DOMAIN
from graphkiln.pipeline.ops.integer_convolution import as_product, is_product
from graphkiln.pipeline.ops.registry import lowering
from graphkiln.pipeline.ops.windows import Ints, Window


@lowering("QuantizedConv", domain=OWN_DOMAIN)
def quantized_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    *,
    epilogue: Sequence[float],
    factor: float = 1.0,
    codes: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """Conv of dequantised operands. Its result goes through an epilogue, or times `factor`
    is rounded to `codes`."""
    if not is_product(group, w, w_zero_point, w_scale):
        raise ir.Unsupported("it has groups, or its filters are not constant")
    window = Window.of_filters(x, w, kernel_shape, strides, dilations, pads, auto_pad)
    rows, part = as_product(x, x_zero_point, w, w_zero_point, window)
    shape = (rows.shape[0], w.shape[0], *rows.shape[1:-1])
    y = integer_linear(
        rows,
        [replace(part, scales=w_scale, bias=bias, alpha=factor, beta=factor)],
        scale=x_scale,
        zero_point=x_zero_point,
        residual=residual and ir.move_axis(ir.broadcast_to(residual, shape), 1, -1),
        epilogue=Epilogue.of(epilogue),
        codes=Codes(*codes) if codes else None,
    )
    return ir.move_axis(y, -1, 1)
