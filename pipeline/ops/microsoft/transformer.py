"""The fused embeddings, normalisations, activations and products of optimised transformers."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT32
from graphkiln.pipeline.ops.activations import gelu
from graphkiln.pipeline.ops.indexing import rows_of
from graphkiln.pipeline.ops.matmul import matmul
from graphkiln.pipeline.ops.microsoft import DOMAIN
from graphkiln.pipeline.ops.normalisation import layer_normalization, root_mean_square, stashed
from graphkiln.pipeline.ops.operands import as_weight, with_shape
from graphkiln.pipeline.ops.registry import lowering


@lowering("Gelu", "BiasGelu", domain=DOMAIN)
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_biased(x, bias))


@lowering("FastGelu", domain=DOMAIN)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_biased(x, bias), approximate="tanh")


@lowering("QuickGelu", domain=DOMAIN)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * ir.sigmoid(x * alpha)


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x + with_shape(bias, x.shape[-1:], "bias").cast(x.dtype) if bias else x


# ONNX Runtime registers this one in ONNX's own domain.
@lowering("SimplifiedLayerNormalization", widen=False)
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    x = x.cast(x.dtype.wide)
    root = root_mean_square(x, axis, epsilon)
    y = x / root * ir.broadcast_to(scale.cast(x.dtype), x.shape)
    return [y.cast(scale.dtype), stashed(1 / root, stash_type)]


@lowering("SkipLayerNormalization", domain=DOMAIN, widen=False)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = _with_skip(x, skip, bias)
    y, mean, inverse = layer_normalization(total, scale, shift, epsilon=epsilon)
    return [y.cast(x.dtype), mean, inverse, total.cast(x.dtype)]


@lowering("SkipSimplifiedLayerNormalization", domain=DOMAIN, widen=False)
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    total = _with_skip(x, skip, bias)
    y, inverse = simplified_layer_normalization(total, scale, epsilon=epsilon)
    return [y, ir.full(inverse.shape, 0, FLOAT32), inverse, total.cast(x.dtype)]


def _with_skip(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    wide = x.dtype.wide
    return _biased(x.cast(wide) + ir.broadcast_to(skip.cast(wide), x.shape), bias)


@lowering("EmbedLayerNormalization", domain=DOMAIN, widen=False)
def embed_layer_normalization(
    ids: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # It says only whether the second output is used.
) -> list[Tensor]:
    (batch, length), dtype = ids.shape, word_table.dtype
    total = rows_of(word_table, ids).cast(dtype.wide)
    for table, rows in (position_table, positions or ir.arange(length)), (segment_table, segments):
        if table and rows:
            total += ir.broadcast_to(rows_of(table, rows), total.shape).cast(dtype.wide)
    y, _, _ = layer_normalization(total, scale, shift, epsilon=epsilon)
    flags = ir.equal(with_shape(mask, ids.shape, "mask"), 1) if mask else None
    counts = ir.reduce_sum(flags.cast(INT32), 1) if flags else ir.full([batch], 0, INT32)
    return [y.cast(dtype), counts, total.cast(dtype)]


@lowering("FusedMatMul", "TransposeMatMul", domain=DOMAIN, widen=False)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, transposed: int, rows_first: int) -> Tensor:
        x = ir.move_axis(x, 0, -2) if rows_first else x
        return ir.move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    y = matmul(arranged(a, transA, transBatchA), as_weight(arranged(b, transB, transBatchB), b))
    return y if alpha == 1 else (y.cast(y.dtype.wide) * alpha).cast(y.dtype)
