"""Random operators.

The generator is SplitMix64, whose n-th number is a hash of a key and n. So it needs no state, fuses
with the loops around it and gives the same numbers on any count of threads. With a `seed`, the key
follows from it and from the number of the run. A kernel makes the key, so it is never folded.
"""

import math
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Scalar, Tensor
from graphkiln.pipeline.codegen.ir.control import enclosing_counters
from graphkiln.pipeline.codegen.ir.trace import current_trace
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from graphkiln.pipeline.ops.casts import dtype_of
from graphkiln.pipeline.ops.registry import lowering

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class RandomKey(ir.Problem):
    seed: int = field(repr=False)
    is_fresh: bool  # Whether the key differs from one loading of the model to the next.

    def results(self) -> list[ir.TensorType]:
        return [(UINT64, ())]


def _hashed(bits: Scalar) -> Scalar:
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ ir.apply("shift_right", bits, shift)) * factor
    return bits ^ ir.apply("shift_right", bits, 31)


def _uniform(shape: Sequence[Dim], dtype: DType, seed: float | None) -> Tensor:
    """Draw float32 or float64 numbers from [0, 1)."""
    identity = current_trace().node.name.encode() if seed is None else struct.pack("<f", seed)
    key = ir.solve(RandomKey(zlib.crc32(identity) << 31, is_fresh=seed is None))
    stream = _hashed(key[()])
    for counter in enclosing_counters():  # Each iteration of a Loop draws anew.
        stream = _hashed(stream + ir.scalar(counter, UINT64))
    digits, whole = (24, INT32) if dtype is FLOAT32 else (53, INT64)

    def element(*index: Dim) -> Scalar:
        number = ir.scalar(ir.flat_index(index, shape), UINT64)
        bits = _hashed(stream + (number + 1) * _GOLDEN_GAMMA)
        return ir.apply("shift_right", bits, 64 - digits).cast(whole).cast(dtype) * 0.5**digits

    return ir.Map(shape, element)


def _real_type(code: int) -> DType:
    dtype = dtype_of(code)
    if not dtype.is_float:
        raise Invalid(f"it cannot draw numbers of the type {dtype}")
    return dtype


@lowering("RandomUniform", widen=False)
def random_uniform(
    *,
    shape: Sequence[Dim],
    dtype: int = FLOAT32.code,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    real = _real_type(dtype)
    return (_uniform(shape, real.wide, seed) * (high - low) + low).cast(real)


@lowering("RandomUniformLike", widen=False)
def random_uniform_like(
    x: Tensor, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    return random_uniform(shape=x.shape, dtype=dtype or x.dtype.code, low=low, high=high, seed=seed)


@lowering("RandomNormal", widen=False)
def random_normal(
    *,
    shape: Sequence[Dim],
    dtype: int = FLOAT32.code,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    real = _real_type(dtype)
    pairs = _uniform([*shape, 2], real.wide, seed)

    def box_muller(*index: Dim) -> Scalar:
        radius = ir.sqrt(-2 * ir.log(1 - pairs[(*index, 0)]))
        return radius * ir.apply("cos", pairs[(*index, 1)] * math.tau)

    return (ir.Map(shape, box_muller) * scale + mean).cast(real)


@lowering("RandomNormalLike", widen=False)
def random_normal_like(
    x: Tensor, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    code = dtype or x.dtype.code
    return random_normal(shape=x.shape, dtype=code, mean=mean, scale=scale, seed=seed)


@lowering("Bernoulli", widen=False)
def bernoulli(chance: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    wide = chance.dtype.wide
    hits = _uniform(chance.shape, wide, seed) < chance.cast(wide)
    return hits.cast(dtype_of(dtype or chance.dtype.code))


@lowering("Multinomial")
def multinomial(
    logits: Tensor, *, dtype: int = INT32.code, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    rows, classes = logits.shape
    ir.require(classes - 1, "it has no classes to draw from")
    weights = ir.exp(logits - ir.reduce_max(logits, 1, keepdims=True))
    totals = ir.scan("add", weights.cast(FLOAT64), 1)
    marks = _uniform([rows, sample_size], FLOAT64, seed) * ir.narrow(totals, 1, classes - 1, 1)
    passed = ir.unsqueeze(ir.narrow(totals, 1, 0, classes - 1), 1) <= ir.unsqueeze(marks, 2)
    return ir.reduce_sum(passed.cast(INT64), 2).cast(dtype_of(dtype))


@lowering("Dropout", widen=False)
def dropout_by_attribute(x: Tensor, *, ratio: float = 0.5, is_test: int = 0) -> list[Tensor]:
    if is_test:
        return dropout_with_float_mask(x)
    y, mask = dropout(x, ir.constant(ratio, FLOAT32), ir.constant(True, BOOL))
    return [y, mask.cast(x.dtype)]


@lowering("Dropout", since=7, widen=False)
def dropout_with_float_mask(x: Tensor, *, ratio: float = 0.5) -> list[Tensor]:
    return [x, ir.full(x.shape, 1, x.dtype)]


@lowering("Dropout", since=10, widen=False)
def dropout_in_inference(x: Tensor, *, ratio: float = 0.5) -> list[Tensor]:
    return [x, ir.full(x.shape, True, BOOL)]


@lowering("Dropout", since=12, widen=False)
def dropout(
    x: Tensor,
    ratio: Tensor | None = None,
    training: Tensor | None = None,
    *,
    seed: int | None = None,
) -> list[Tensor]:
    if training is None or ((flag := ir.known(training)) is not None and not flag.any()):
        return dropout_in_inference(x)
    wide = x.dtype.wide
    share = ir.reshape(ratio, []).cast(wide) if ratio else ir.constant(0.5, wide)
    share = ir.where(ir.reshape(training, []), share, 0)
    ir.require_all((share >= 0) & (share < 1), "its ratio is outside [0, 1)")
    kept = _uniform(x.shape, wide, seed) >= share
    return [ir.where(kept, x.cast(wide) / (1 - share), 0).cast(x.dtype), kept]
