"""Fused attention. Where its documentation is silent, this follows ONNX Runtime on a CPU."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor, Unsupported
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import INT64, DType
from graphkiln.pipeline.ops.attention import (
    Scoring,
    all_of,
    join_heads,
    key_ages,
    per_item,
    rotate,
    split_heads,
)
from graphkiln.pipeline.ops.indexing import rows_of
from graphkiln.pipeline.ops.matmul import matmul
from graphkiln.pipeline.ops.microsoft import DOMAIN
from graphkiln.pipeline.ops.microsoft.quantized import matmul_integer_to_float
from graphkiln.pipeline.ops.operands import slice_at, with_shape
from graphkiln.pipeline.ops.registry import lowering


@dataclass(frozen=True)
class _Heads:
    num_heads: int
    mask_filter_value: float = -10000.0
    scale: float = 0.0
    unidirectional: int = 0


@lowering("Attention", domain=DOMAIN, widen=False)
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    heads: _Heads,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[Dim] = (),
) -> list[Tensor]:
    if do_rotary or past_present_share_buffer or past_length:
        raise Unsupported("it has a rotary embedding or shares its past's buffer")
    packed = matmul(x, weights).cast(x.dtype.wide)
    packed = packed + bias.cast(packed.dtype) if bias else packed
    return _attend_packed(packed, qkv_hidden_sizes, mask, score_bias, past, x.dtype, heads)


@lowering("QAttention", domain=DOMAIN, widen=False)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scales: Tensor,
    mask: Tensor | None = None,
    x_zero_point: Tensor | None = None,
    weight_zero_points: Tensor | None = None,
    past: Tensor | None = None,
    *,
    heads: _Heads,
) -> list[Tensor]:
    packed = matmul_integer_to_float(
        x, weights, x_scale, weight_scales, x_zero_point, weight_zero_points, bias
    )
    return _attend_packed(packed.cast(bias.dtype.wide), (), mask, None, past, bias.dtype, heads)


def _attend_packed(
    packed: Tensor,
    sizes: Sequence[Dim],
    mask: Tensor | None,
    score_bias: Tensor | None,
    past: Tensor | None,
    dtype: DType,
    heads: _Heads,
) -> list[Tensor]:
    """The queries, keys and values lie side by side. The past is keys on top of values."""
    query, key, value = _unpacked(packed, sizes or [packed.shape[-1] // 3] * 3)
    if past:
        past = with_shape(past, (2, *past.shape[1:]), "past").cast(packed.dtype)
    pasts = (past and slice_at(past, 0, n) for n in range(2))
    score_bias = score_bias and score_bias.cast(packed.dtype)
    y, keys, values = multi_head_attention(
        query, key, value, None, mask, score_bias, *pasts, heads=heads
    )
    if key.shape != value.shape:
        return [y.cast(dtype)]
    present = ir.concat([ir.unsqueeze(keys, 0), ir.unsqueeze(values, 0)], 0)
    return [y.cast(dtype), present.cast(dtype)]


def _unpacked(packed: Tensor, sizes: Sequence[Dim]) -> list[Tensor]:
    ir.require(packed.rank - 1, "a packed operand is a scalar")
    ir.require_equal(packed.shape[-1], dims.total(sizes), "its packed and its separate sizes")
    return [ir.narrow(packed, -1, dims.total(sizes[:n]), size) for n, size in enumerate(sizes)]


@lowering("MultiHeadAttention", domain=DOMAIN)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *others: Tensor | None,
    heads: _Heads,
) -> list[Tensor]:
    if key is None or value is None or others:
        raise Unsupported("its operands are packed together, or it shares its past's buffer")
    if (past_key is None) != (past_value is None):
        raise Invalid("it needs both pasts or neither")
    if bias:
        hidden = query.shape[2]
        parts = _unpacked(bias, [hidden, hidden, bias.size - 2 * hidden])
        query += parts[0]
        if key.rank == 3:  # Those that come in heads are from a cache, and have their biases.
            key, value = key + parts[1], value + parts[2]
    q, k, v = (split_heads(x, heads.num_heads) for x in (query, key, value))
    if past_key and past_value:
        k, v = ir.concat([past_key, k], 2), ir.concat([past_value, v], 2)
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    if mask:
        penalty = (~_unmasked(mask, batch, keys)).cast(q.dtype) * heads.mask_filter_value
        score_bias = score_bias + penalty if score_bias else penalty
    ages = key_ages(queries, keys, past_key.shape[2] if past_key else 0)
    is_last = ir.unsqueeze(ir.arange(queries), 1) >= queries - 1  # That one sees every key.
    visible = (ages >= 0) | is_last if heads.unidirectional else None
    y, _ = Scoring(heads.scale or None, visible=visible, bias=score_bias).apply(q, k, v)
    return [join_heads(y), k, v]


def _unmasked(mask: Tensor, batch: Dim, keys: Dim) -> Tensor:
    """Read a mask of flags, or a vector of each item's end and then perhaps of each one's start."""
    if mask.rank in (2, 3):
        return ir.unsqueeze(mask, *range(1, 5 - mask.rank)) > 0
    if mask.rank != 1:
        raise Unsupported(f"its mask has the rank {mask.rank}")
    ends_only, with_starts, long_form = (
        dims.equals(mask.size, n) for n in (batch, 2 * batch, 3 * batch + 2)
    )
    ir.require(ends_only + with_starts + long_form - 1, "its mask does not fit its batch size")
    ends, starts = (
        per_item(ir.narrow(mask, 0, first, batch), batch, "mask")
        for first in (0, batch * with_starts)
    )
    return (ir.arange(keys) < ends) & (ir.arange(keys) >= starts * with_starts)


@lowering("GroupQueryAttention", domain=DOMAIN)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    position_ids: Tensor | None = None,
    score_bias: Tensor | None = None,
    *others: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> list[Tensor]:
    if (
        position_ids
        or others
        or smooth_softmax == 1
        or (past_key or query).dtype is not query.dtype
    ):
        raise Unsupported("it has position ids, sinks, norms, padded chunks or a quantised cache")
    if key is None or value is None:
        depth = query.shape[2] // (num_heads + 2 * kv_num_heads)
        query, key, value = _unpacked(
            query, [n * depth for n in (num_heads, kv_num_heads, kv_num_heads)]
        )
    q = split_heads(query, num_heads)
    batch, _, queries, depth = q.shape
    new_shape = (batch, kv_num_heads, queries, depth)
    k, v = (
        with_shape(split_heads(x, kv_num_heads), new_shape, "keys and values") for x in (key, value)
    )
    total = ir.as_size(ir.read_ints(ir.reshape(total_length, []))[0], "its total length")
    ends = per_item(last_positions, batch, "seqlens_k") + 1
    starts = ir.maximum(ends - queries, 0)
    fits = (
        (ends > 0)
        & (starts + queries <= total)
        & (starts <= (past_key.shape[2] if past_key else 0))
    )
    ir.require_all(fits, "its seqlens_k do not fit its past and its total length")
    if do_rotary:
        if cosines is None or sines is None:
            raise Invalid("it needs tables of cosines and of sines")
        positions = ir.reshape(starts, [batch, 1]) + ir.arange(queries)
        angles = rows_of(cosines, positions), rows_of(sines, positions)
        q, k = (rotate(x, *angles, bool(rotary_interleaved)) for x in (q, k))
    k, v = _cached(past_key, k, starts, total), _cached(past_value, v, starts, total)
    ages = key_ages(queries, total, starts)
    visible = all_of(
        ir.arange(total) < ends,
        ages >= 0 if causal else None,
        ages < local_window_size if local_window_size >= 0 else None,
    )
    scoring = Scoring(scale or None, softcap, visible, score_bias)
    return [join_heads(scoring.apply(q, *(ir.narrow(x, 2, 0, total) for x in (k, v)))[0]), k, v]


def _cached(past: Tensor | None, new: Tensor, starts: Tensor, total: Dim) -> Tensor:
    """Return each item's past up to its start, then what is new, and then zeros."""
    ir.require_equal(past.rank if past else 4, 4, "the rank of its past and 4")
    held = past.shape[2] if past else 0
    room = dims.maximum(total, held)
    cache = ir.Assembly(new.dtype, ir.replaced(new.shape, 2, room))
    if past:
        past = with_shape(past, ir.replaced(new.shape, 2, held), "past")
        cache.place(ir.where(ir.unsqueeze(ir.arange(held), 1) < starts, past, 0))
    cache.place(ir.full(ir.replaced(new.shape, 2, room - held), 0, new.dtype), [0, 0, held, 0])
    cache.write(
        new.shape,
        lambda n, head, i, d: (
            (n, head, ir.lookup(starts[n, 0, 0, 0] + i, room), d),
            new[n, head, i, d],
        ),
    )
    return cache


@lowering("RotaryEmbedding", domain=DOMAIN)
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    ir.require_equal(cosines.rank, 2, "the rank of its tables and 2")
    span = rotary_embedding_dim or 2 * cosines.shape[1]
    if is_packed_batching or scale != 1 or not isinstance(span, int):
        raise Unsupported("it is scaled, or its batch is ragged, or its tables' width is free")
    count = num_heads or (x.shape[2] // max(span, 1) if x.rank == 3 else 0)
    if not isinstance(count, int):
        raise Unsupported("the number of its heads is not constant")
    heads = split_heads(x, count)
    if not rotary_embedding_dim:
        ir.require_equal(heads.shape[3], span, "the sizes of its heads and of its tables")
    ir.require(cosines.shape[1] - span // 2, "its tables are too narrow")
    if positions.rank < 2:  # It is that of the first token.
        positions = ir.reshape(positions.cast(INT64), []) + ir.arange(heads.shape[2])
    angles = (ir.narrow(rows_of(table, positions), -1, 0, span // 2) for table in (cosines, sines))
    y = rotate(heads, next(angles), next(angles), bool(interleaved))
    return join_heads(y) if x.rank == 3 else y
