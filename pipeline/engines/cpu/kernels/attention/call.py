"""The fused form of attention."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Field, Operand, Tensor
from graphkiln.pipeline.graph.dtypes import FLOAT32

_HEADS_LAST = (0, 2, 1, 3)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    keep: Tensor | None = None,
    fill: float = 0.0,
    keep_is_inverted: bool = False,
    bias: Tensor | None = None,
    nan_weighs_nothing: bool = False,
) -> Tensor:
    """Return `softmax(where(keep, scale * query @ key.T, fill) + bias) @ value`.

    The operands are float32 `[batch, head, row, column]`, and the masks broadcast to the scores.
    The heads of `key` and `value` may each serve several consecutive heads of `query`.
    """
    batches, heads, queries, depth = query.shape
    _, shared, keys, value_depth = value.shape
    operands = [
        Operand(name, tensor, _strides(name, "batch", "head", "row", None))
        for name, tensor in {"query": query, "key": key, "value": value}.items()
    ]
    for name, mask in {"keep": keep, "bias": bias}.items():
        if mask:
            whole = ir.broadcast_to(mask, (batches, heads, queries, keys))
            operands.append(Operand(name, whole, _strides(name, "batch", "head", "row", "column")))
    fields: dict[str, Field] = {"batches": batches, "heads": heads, "queries": queries}
    fields |= {"keys": keys, "depth": depth, "value_depth": value_depth}
    fields |= {"group": 1 if shared == heads else heads // shared}
    fields |= {
        "scale": float(scale),
        "fill": float(fill),
        "keep_is_inverted": int(keep_is_inverted),
    }
    # Nearly every model joins the heads next, so that is how they are stored.
    shape = (batches, queries, heads, value_depth)
    (output,) = ir.call(
        "attention",
        operands,
        [ir.Out("output", FLOAT32, shape, _strides("output", "batch", "row", "head", None))],
        fields | {"nan_weighs_nothing": int(nan_weighs_nothing)},
        flops=2 * batches * heads * queries * keys * (depth + value_depth),
    )
    return ir.transpose(output, _HEADS_LAST)


def _strides(name: str, *axes: str | None) -> tuple[str | None, ...]:
    return tuple(axis and f"{name}_strides.{axis}" for axis in axes)
