"""The call of bf16_attention.h."""

from collections.abc import Iterator
from functools import partial

from graphkiln.pipeline.engines.cpu.kernels.attention.call import call_attention
from graphkiln.pipeline.engines.cpu.kernels.bf16.call import computes_in_bf16
from graphkiln.pipeline.engines.cpu.kernels.candidates import (
    Accuracy,
    Candidate,
    Choice,
    Settings,
    favour,
)
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.ops.attention import Attention

_FEW_QUERIES = 2  # For so few, packing the keys and values takes longer than using them.


def bf16_attention(p: Attention, settings: Settings) -> Iterator[Candidate]:
    if computes_in_bf16(p.arithmetic, settings.target):
        cost = favour(dims.high(p.queries.shape[2]) > _FEW_QUERIES)
        yield Candidate(
            Choice("bf16"),
            partial(call_attention, "bf16_attention", p, {}, in_bf16=True),
            cost,
            accuracy=Accuracy.NARROW,
        )
