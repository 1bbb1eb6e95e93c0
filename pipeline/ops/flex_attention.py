"""FlexAttention: attention whose scores and probabilities pass through the model's own graphs."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor
from graphkiln.pipeline.ops.casts import dtype_of
from graphkiln.pipeline.ops.matmul import matmul
from graphkiln.pipeline.ops.registry import Subgraph, lowering
from graphkiln.pipeline.ops.softmax import softmax


@lowering("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    softmax_precision: int = 0,
    score_mod: Subgraph | None = None,
    prob_mod: Subgraph | None = None,
) -> Tensor:
    if {q.rank, k.rank, v.rank} != {4}:
        raise Invalid("its inputs must be of rank 4")
    dtype = dtype_of(softmax_precision) if softmax_precision else q.dtype
    scores = matmul(q, ir.move_axis(_for_each_head(k, q), 2, 3))
    scores *= 1 / ir.sqrt(ir.full([], q.shape[3], q.dtype)) if scale is None else scale
    scores = _modified(scores.cast(dtype), score_mod)
    weights = _modified(softmax(scores.cast(dtype.wide)).cast(dtype), prob_mod)
    return matmul(weights.cast(v.dtype), _for_each_head(v, q))


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    batch, heads, *rest = x.shape
    ir.require_equal(batch, q.shape[0], "its inputs' batch sizes")
    shared = ir.broadcast_to(ir.unsqueeze(x, 2), [batch, heads, q.shape[1] // heads, *rest])
    return ir.reshape(shared, [*q.shape[:2], *rest])


def _modified(x: Tensor, modifier: Subgraph | None) -> Tensor:
    if modifier is None:
        return x
    results = modifier.run([x])
    if [y.dtype for y in results] != [x.dtype]:
        raise Invalid(f"a modifier must return one tensor of {x.dtype}")
    return ir.broadcast_to(results[0], x.shape)
