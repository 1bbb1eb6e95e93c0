"""Attention as one operator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.fused import Fused, T
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim, Shape
from graphkiln.pipeline.ops import attention


@dataclass(frozen=True)
class Selection(Generic[T]):
    """A Where on the scores: those that are not kept become `fill`."""

    keep: T
    fill: float
    is_inverted: bool
    after_biases: int  # So many of the biases are added before it.


@dataclass(frozen=True)
class TiledAttention(Fused[T]):
    query: T
    transposed_key: T
    value: T
    selection: Selection[T] | None
    biases: Sequence[T]
    scores: Shape  # What the selection and the biases broadcast to.
    scale: float
    regrouped: bool  # The operands' batch axes are a reshape of those of the scores.
    nan_weighs_nothing: bool
    group: int  # So many consecutive heads have equal keys and values. Only the first is read.

    def lower(self: "TiledAttention[Tensor]") -> Tensor:
        query, key, value = self.query, ir.move_axis(self.transposed_key, -1, -2), self.value
        *batch, queries, keys = self.scores
        own = ir.broadcast_shapes(query.shape[:-2], key.shape[:-2]) if self.regrouped else batch
        ir.require_equal(query.shape[-1], key.shape[-1], "the depths of its queries and keys")
        ir.require_equal(keys, value.shape[-2], "the numbers of its keys and values")
        keys = value.shape[-2]
        two_axes = (dims.product(batch[:-1]), batch[-1]) if len(batch) > 1 else (*batch, 1, 1)[:2]

        def by_head(x: Tensor, lead: Sequence[Dim], last: Sequence[Dim]) -> Tensor:
            return ir.reshape(ir.broadcast_to(x, (*lead, *last)), (*two_axes, *last))

        def distinct(x: Tensor) -> Tensor:
            return ir.narrow(x, 1, 0, x.shape[1] // self.group, self.group)

        terms, selection = list(self.biases), self.selection
        if selection:
            kept = ~selection.keep if selection.is_inverted else selection.keep
            early = slice(selection.after_biases)
            terms[early] = [ir.where(kept, bias, 0) for bias in terms[early]]
        problem = attention.Attention(
            by_head(query, own, (queries, query.shape[-1])),
            distinct(by_head(key, own, (keys, key.shape[-1]))),
            distinct(by_head(value, own, value.shape[-2:])),
            scale=self.scale,
            keep=by_head(selection.keep, batch, (queries, keys)) if selection else None,
            fill=selection.fill if selection else 0.0,
            keep_is_inverted=bool(selection and selection.is_inverted),
            bias=by_head(sum(terms[1:], terms[0]), batch, (queries, keys)) if terms else None,
            nan_weighs_nothing=self.nan_weighs_nothing,
        )
        output = ir.solve(problem)
        return ir.reshape(output, (*own, *output.shape[-2:]))
