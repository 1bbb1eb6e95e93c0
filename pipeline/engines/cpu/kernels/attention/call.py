"""The call of attention.h."""

from collections.abc import Iterator

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Field, Operand, Out, Tensor
from graphkiln.pipeline.engines.cpu.kernels.amx.splitting import split_fields
from graphkiln.pipeline.engines.cpu.kernels.candidates import (
    Accuracy,
    Candidate,
    Settings,
    Tuning,
    blockings,
    tuned,
)
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.ops.attention import Attention


def attention(problem: Attention, settings: Settings) -> Iterator[Candidate]:
    def lower(tuning: Tuning) -> Tensor:
        return call_attention("attention", problem, {**split_fields(problem, settings), **tuning})

    queries, keys = dims.high(problem.queries.shape[2]), dims.high(problem.keys.shape[2])
    tunings = blockings("rows", (256,), queries) + blockings("depth", (72, 96), keys)
    return tuned("attention", lower, tunings, accuracy=Accuracy.PLAIN)


def call_attention(
    kernel: str, problem: Attention, own: dict[str, Field], *, in_bf16: bool = False
) -> Tensor:
    """Call a kernel that takes `kiln_attention_arguments`, of which it sets `own` itself."""

    def flag(name: str) -> str:
        return f"{name}_is_narrow" if in_bf16 else ""

    batches, heads, queries, depth = problem.queries.shape
    _, shared, keys, value_depth = problem.values.shape
    dense = {"query": problem.queries, "key": problem.keys, "value": problem.values}
    operands = [
        Operand(name, x, _strides(name, "head", "row", None), flag(name), in_bf16)
        for name, x in dense.items()
    ]
    for name, mask in {"keep": problem.keep, "bias": problem.bias}.items():
        if mask:
            column = None if in_bf16 else "column"
            operands.append(Operand(name, mask, _strides(name, "head", "row", column)))
    fields: dict[str, Field] = {"batches": batches, "heads": heads, "queries": queries}
    fields |= {"keys": keys, "depth": depth, "value_depth": value_depth}
    fields |= {"group": 1 if shared == heads else heads // shared}
    fields |= {"scale": float(problem.scale), "fill": float(problem.fill)}
    fields["keep_is_inverted"] = int(problem.keep_is_inverted)
    fields["nan_weighs_nothing"] = int(problem.nan_weighs_nothing)
    # Nearly every model joins the heads next, so that is how they are stored.
    shape = (batches, queries, heads, value_depth)
    out = Out(
        "output",
        FLOAT32,
        shape,
        _strides("output", "row", "head", None),
        narrow_flag=flag("output"),
    )
    flops = 2 * batches * heads * queries * keys * (depth + value_depth)
    (output,) = ir.call(kernel, operands, [out], fields | own, flops=flops)
    return ir.transpose(output, (0, 2, 1, 3))


def _strides(name: str, *axes: str | None) -> tuple[str | None, ...]:
    return tuple(axis and f"{name}_strides.{axis}" for axis in ("batch", *axes))
