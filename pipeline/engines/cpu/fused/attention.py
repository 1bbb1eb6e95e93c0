"""Attention as one operator."""

from collections.abc import Sequence

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.kernels.attention.call import attend
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.model import OWN_DOMAIN
from graphkiln.pipeline.ops.registry import lowering


@lowering("TiledAttention", domain=OWN_DOMAIN)
def tiled_attention(
    query: Tensor,
    transposed_key: Tensor,
    value: Tensor,
    keep: Tensor | None,
    *biases: Tensor,
    scores: Sequence[Dim],
    regrouped: int,
    early_biases: int,
    scale: float,
    fill: float,
    keep_is_inverted: int,
    nan_weighs_nothing: int,
    group: int = 1,
) -> Tensor:
    """The masks broadcast to `scores`, and the first biases come before `keep`.

    If the scores are `regrouped`, the operands' batch axes are a reshape of theirs. Each `group`
    consecutive heads have equal keys and values, so only the first of them is read.
    """
    key = ir.move_axis(transposed_key, -1, -2)
    *batch, queries, keys = scores
    own_batch = ir.broadcast_shapes(query.shape[:-2], key.shape[:-2]) if regrouped else batch
    ir.require_equal(query.shape[-1], key.shape[-1], "the depths of its queries and keys")
    ir.require_equal(keys, value.shape[-2], "the numbers of its keys and values")
    keys = value.shape[-2]
    two_axes = (dims.product(batch[:-1]), batch[-1]) if len(batch) > 1 else (*batch, 1, 1)[:2]

    def by_head(x: Tensor, lead: Sequence[Dim], last: Sequence[Dim]) -> Tensor:
        return ir.reshape(ir.broadcast_to(x, (*lead, *last)), (*two_axes, *last))

    def distinct(x: Tensor) -> Tensor:
        return ir.narrow(x, 1, 0, x.shape[1] // group, group)

    terms = list(biases)
    if keep:
        kept = ~keep if keep_is_inverted else keep
        terms[:early_biases] = [ir.where(kept, bias, 0) for bias in biases[:early_biases]]
    output = attend(
        by_head(query, own_batch, (queries, query.shape[-1])),
        distinct(by_head(key, own_batch, (keys, key.shape[-1]))),
        distinct(by_head(value, own_batch, value.shape[-2:])),
        scale=scale,
        keep=keep and by_head(keep, batch, (queries, keys)),
        fill=fill,
        keep_is_inverted=bool(keep_is_inverted),
        bias=by_head(sum(terms[1:], terms[0]), batch, (queries, keys)) if terms else None,
        nan_weighs_nothing=bool(nan_weighs_nothing),
    )
    return ir.reshape(output, (*own_batch, *output.shape[-2:]))
