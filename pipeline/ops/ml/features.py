"""Operators that prepare features."""

import math
from collections.abc import Sequence

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor, Unsupported
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT64
from graphkiln.pipeline.ops.indexing import gather
from graphkiln.pipeline.ops.ml import DOMAIN
from graphkiln.pipeline.ops.operands import take
from graphkiln.pipeline.ops.registry import lowering, require_choice

_MOST_GAPS = 1 << 16


def _per_feature(values: Sequence[float], x: Tensor) -> Tensor:
    return ir.broadcast_to(ir.constant(values, x.dtype), x.shape)


@lowering("Scaler", domain=DOMAIN)
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    x = x if x.dtype.is_float else x.cast(FLOAT32)
    return ((x - _per_feature(offset, x)) * _per_feature(scale, x)).cast(FLOAT32)


@lowering("Normalizer", domain=DOMAIN)
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    x = x.cast(FLOAT32)
    norms = {
        "MAX": ir.reduce_max(x, -1, keepdims=True),
        "L1": ir.reduce_sum(abs(x), -1, keepdims=True),
        "L2": ir.sqrt(ir.reduce_sum(x * x, -1, keepdims=True)),
    }
    require_choice("norm", norm, norms)
    return ir.where(ir.equal(norms[norm], 0), x, x / norms[norm])


@lowering("Binarizer", domain=DOMAIN)
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return ((x if x.dtype.is_float else x.cast(FLOAT32)) > threshold).cast(x.dtype)


@lowering("Imputer", domain=DOMAIN)
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    replaced: float = replaced_value_float if x.dtype.is_float else replaced_value_int64
    missing = ir.is_nan(x) if math.isnan(replaced) else ir.equal(x, replaced)
    return ir.where(missing, _per_feature(imputed_value_floats or imputed_value_int64s, x), x)


@lowering("ArrayFeatureExtractor", domain=DOMAIN)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    ir.require_all(indices >= 0, "an index is negative")
    rows = ir.unsqueeze(x, 0) if x.rank == 1 else x
    return gather(rows, ir.reshape(indices, [indices.size]), axis=-1)


@lowering("FeatureVectorizer", domain=DOMAIN)
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    parts = []
    ir.require_equal(len(inputs), len(inputdimensions), "the numbers of its inputs and widths")
    for x, width in zip(inputs, inputdimensions, strict=True):
        ir.require(x.rank - 1, "an input is a scalar")
        shape = (1, x.size) if x.rank == 1 else (x.shape[0], dims.product(x.shape[1:]))
        kept = ir.narrow(ir.reshape(x, shape), 1, 0, dims.minimum(shape[1], width))
        parts.append(ir.pad(kept.cast(FLOAT32), [0, 0], [0, width - kept.shape[1]], 0))
    return ir.concat(parts, 1)


@lowering("OneHotEncoder", domain=DOMAIN)
def one_hot_encoder(x: Tensor, *, cats_int64s: Sequence[int] = (), zeros: int = 1) -> Tensor:
    if not 0 < len(cats_int64s) == len(set(cats_int64s)):
        raise Unsupported("its categories are not distinct integers")
    hits = ir.equal(ir.unsqueeze(x.cast(INT64), -1), ir.constant(cats_int64s, INT64))
    if not zeros:
        ir.require_all(ir.reduce_max(hits, -1), "a value is in none of its categories")
    return hits.cast(FLOAT32)


@lowering("LabelEncoder", domain=DOMAIN, since=2)
def label_encoder(
    x: Tensor,
    *,
    keys_int64s: Sequence[int],
    values_int64s: Sequence[int] = (),
    values_floats: Sequence[float] = (),
    default_int64: int = -1,
    default_float: float = -0.0,
) -> Tensor:
    values = values_int64s or values_floats
    if x.dtype is not INT64 or not len(values) == len(keys_int64s) == len(set(keys_int64s)):
        raise Unsupported("it does not map distinct integers to numbers")
    low, high = min(keys_int64s), max(keys_int64s)
    if (span := high - low + 1) > _MOST_GAPS + len(values):
        raise Unsupported("its keys are too far apart for a table")
    default, dtype = (default_int64, INT64) if values_int64s else (default_float, FLOAT32)
    table = np.full(span + 1, default, dtype.numpy)
    table[np.subtract(keys_int64s, low)] = values
    return take(ir.constant(table, dtype), 0, ir.where((x >= low) & (x <= high), x - low, span))
