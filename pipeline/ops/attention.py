"""ONNX's Attention and RotaryEmbedding, and the parts that other forms of attention share.

Queries, keys and values are `[batch, head, position, depth]`.
"""

import math
from dataclasses import dataclass, field
from functools import reduce

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Scalar, Tensor, Unsupported
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from graphkiln.pipeline.ops.indexing import gather
from graphkiln.pipeline.ops.matmul import matmul
from graphkiln.pipeline.ops.operands import with_shape
from graphkiln.pipeline.ops.registry import lowering, require_choice
from graphkiln.pipeline.ops.softmax import softmax

_SWAP_HEADS = (0, 2, 1, 3)


@dataclass(frozen=True)
class Attention(ir.FloatProducts):
    """`softmax(where(keep, scale * queries @ keys.T, fill) + bias) @ values`, in float32.

    The heads of `keys` and `values` may each serve several consecutive heads of `queries`.
    """

    queries: Tensor
    keys: Tensor
    values: Tensor
    scale: float = field(repr=False)
    keep: Tensor | None = None  # Like the bias, it has the shape of the scores.
    fill: float = field(default=0.0, repr=False)
    keep_is_inverted: bool = False
    bias: Tensor | None = None
    nan_weighs_nothing: bool = field(default=False, repr=False)  # It changes no speed.

    def results(self) -> list[ir.TensorType]:
        return [(FLOAT32, (*self.queries.shape[:3], self.values.shape[3]))]


@dataclass(frozen=True)
class Scoring:
    """How the products of queries and keys become scores. The masks broadcast to them."""

    scale: float | None = None
    softcap: float = 0.0
    visible: Tensor | None = None
    bias: Tensor | None = None

    def masked(self, scores: Tensor) -> Tensor:
        scores = scores + self.bias if self.bias else scores
        return ir.where(self.visible, scores, -math.inf) if self.visible else scores

    def apply(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the result, and the scores: plain, capped, masked and as weights.

        The scores cost nothing unless they are read.
        """
        (batch, heads, queries, depth), (_, shared, keys, _) = query.shape, value.shape
        ir.require(dims.minimum(shared - 1, -(heads % shared)), "its heads do not form even groups")
        key = with_shape(key, (batch, shared, keys, depth), "keys")
        value = with_shape(value, (batch, *value.shape[1:]), "values").cast(query.dtype)
        scale = self.scale
        if scale is None and isinstance(depth, int):
            scale = max(depth, 1) ** -0.5
        if scale is None:
            query, scale = query / ir.sqrt(ir.full([], depth, query.dtype)), 1.0

        def times(left: Tensor, right: Tensor) -> Tensor:
            grouped = ir.reshape(left, (batch, shared, heads // shared, *left.shape[2:]))
            product = matmul(grouped, ir.unsqueeze(right, 2))
            return ir.reshape(product, (batch, heads, queries, right.shape[-1]))

        plain = times(query, ir.move_axis(key, -1, -2)) * scale
        capped = ir.tanh(plain / self.softcap) * self.softcap if self.softcap > 0 else plain
        masked = ir.broadcast_to(self.masked(capped), plain.shape)
        scores = [plain, capped, masked, softmax(masked)]
        if self.softcap > 0 or query.dtype is not FLOAT32:
            return times(scores[-1], value), scores
        keep, bias = (x and ir.broadcast_to(x, plain.shape) for x in (self.visible, self.bias))
        return ir.solve(Attention(query, key, value, scale, keep, -math.inf, bias=bias)), scores


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Turn `[batch, position, hidden]` into heads. A tensor of rank 4 has them already."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads < 1:
        raise Invalid(f"the shape {list(x.shape)} cannot be split into {heads} heads")
    return ir.transpose(ir.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), _SWAP_HEADS)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, positions, depth = x.shape
    return ir.reshape(ir.transpose(x, _SWAP_HEADS), (batch, positions, heads * depth))


def per_item(vector: Tensor, batch: Dim, name: str) -> Tensor:
    """Shape one integer for each batch item so that it broadcasts to the scores."""
    flat = with_shape(ir.reshape(vector, [vector.size]), [batch], name)
    return ir.reshape(flat.cast(INT64), (batch, 1, 1, 1))


def key_ages(queries: Dim, keys: Dim, offset: Tensor | Dim) -> Tensor:
    """Return how far each key lies behind each query, of which the first is at `offset`."""
    return ir.unsqueeze(ir.arange(queries), 1) + offset - ir.arange(keys)


def all_of(*flags: Tensor | None) -> Tensor | None:
    given = [flag for flag in flags if flag]
    return reduce(Tensor.__and__, given) if given else None


@lowering("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,  # A floor: it is never below float32 here.
) -> list[Tensor]:
    if (past_key is None) != (past_value is None) or (past_key and lengths):
        raise Invalid("it needs both pasts or neither, and no nonpad_kv_seqlen beside them")
    require_choice("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    if mask and mask.dtype.is_integer:
        raise Unsupported("its mask is of integers")
    q = split_heads(query, q_num_heads)
    k, v = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    if past_key and past_value:
        k, v = ir.concat([past_key, k], 2), ir.concat([past_value, v], 2)
    queries, keys = q.shape[2], k.shape[2]
    ends = lengths and per_item(lengths, q.shape[0], "nonpad_kv_seqlen")
    ages = key_ages(queries, keys, ends - queries if ends else past_key.shape[2] if past_key else 0)
    mask = mask and _lengthened(mask, keys)
    visible = all_of(
        mask if mask and mask.dtype is BOOL else None,
        ages >= 0 if is_causal else None,
        ages <= left_window_size if left_window_size >= 0 else None,
        ages >= -right_window_size if right_window_size >= 0 else None,
        ends and ir.arange(keys) < ends,
    )
    working = FLOAT64 if softmax_precision == FLOAT64.code else q.dtype
    bias = mask.cast(working) if mask and mask.dtype.is_float else None
    scoring = Scoring(scale, softcap, visible, bias)
    y, scores = scoring.apply(q.cast(working), k.cast(working), v)
    if mask or ends or left_window_size >= 0:  # A query that sees no key gives zeros, not NaN.
        best = ir.reduce_max(scoring.masked(ir.full([keys], 0, working)), -1, keepdims=True)
        y, scores[3] = (ir.where(ir.equal(best, -math.inf), 0, x) for x in (y, scores[3]))
    y = join_heads(y) if query.rank == 3 else y
    return [y.cast(q.dtype), k, v, scores[qk_matmul_output_mode].cast(q.dtype)]


def _lengthened(mask: Tensor, keys: Dim) -> Tensor:
    """A mask hides the keys that it is too short for."""
    ir.require(mask.rank - 1, "its mask is a scalar")
    missing = ir.as_size(keys - mask.shape[-1], "the number of keys beyond its mask")
    hidden = False if mask.dtype is BOOL else -math.inf
    padded = ir.pad(mask, [0] * mask.rank, [*[0] * (mask.rank - 1), missing], hidden)
    return with_shape(padded, (*mask.shape[:-1], keys), "mask")


@lowering("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads)
    span = rotary_embedding_dim or heads.shape[3]
    ir.require(cosines.rank - 2, "its tables are not matrices")
    ir.require_equal(2 * cosines.shape[-1], span, "the sizes of its tables and of what it rotates")
    if positions:
        cosines, sines = gather(cosines, positions), gather(sines, positions)
    y = rotate(heads, cosines, sines, bool(interleaved))
    return join_heads(y) if x.rank == 3 else y


def rotate(x: Tensor, cosines: Tensor, sines: Tensor, interleaved: bool) -> Tensor:
    """Turn the first pairs of each head through angles of `[batch, position, pair]`."""
    (batch, _, positions, depth), pairs = x.shape, cosines.shape[-1]
    cosines, sines = (ir.broadcast_to(t, (batch, positions, pairs)) for t in (cosines, sines))
    rest = ir.as_size(depth - 2 * pairs, "what its rotation leaves of a head")

    def element(n: Dim, head: Dim, at: Dim, outer: Dim, inner: Dim) -> Scalar:
        pair, side = (outer, inner) if interleaved else (inner, outer)
        own, other = (
            x[n, head, at, 2 * pair + s if interleaved else s * pairs + pair]
            for s in (side, 1 - side)
        )
        return own * cosines[n, at, pair] + other * sines[n, at, pair] * (2 * side - 1)

    turned = ir.Map((*x.shape[:3], *((pairs, 2) if interleaved else (2, pairs))), element)
    parts = [ir.reshape(turned, (*x.shape[:3], 2 * pairs)), ir.narrow(x, 3, 2 * pairs, rest)]
    return with_shape(ir.concat(parts, 3), x.shape, "result")
