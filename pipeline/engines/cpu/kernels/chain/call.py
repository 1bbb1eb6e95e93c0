"""The call of chain.h."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.kernels.candidates import (
    AVOIDED,
    Accuracy,
    Candidate,
    Choice,
    Settings,
)
from graphkiln.pipeline.engines.cpu.kernels.convolution import arguments
from graphkiln.pipeline.ops.convolution import Convolution


@dataclass(frozen=True)
class Chain(ir.FloatProducts):
    """Each layer reads the one before, so only the shape of its own input counts."""

    layers: Sequence[Convolution]
    residual_distances: Sequence[int]  # If not 0, it adds the result of the layer so many before.

    def results(self) -> list[ir.TensorType]:
        return self.layers[-1].results()


def chain(p: Chain, settings: Settings) -> Iterator[Candidate]:
    yield Candidate(Choice("chain"), partial(_call, p, settings), accuracy=Accuracy.PLAIN)
    yield Candidate(Choice("apart"), partial(_solve_apart, p), AVOIDED, accuracy=Accuracy.GUARDED)


def _solve_apart(p: Chain) -> Tensor:
    images = [p.layers[0].x]
    for c, distance in zip(p.layers, p.residual_distances, strict=True):
        residual = images[-distance] if distance else c.residual
        images.append(ir.solve(replace(c, x=images[-1], residual=residual)))
    return images[-1]


def _call(p: Chain, settings: Settings) -> Tensor:
    given = arguments.Arguments([], {})
    for n, c in enumerate(p.layers):
        given |= arguments.layer(c, settings.target, f"layers[{n}].a.", depthwise=c.is_depthwise)
    return call_chain("chain", p, given | arguments.image(p.layers[0], "layers[0].a."))


def call_chain(kernel: str, p: Chain, given: arguments.Arguments) -> Tensor:
    """Add to the input and the layers how those are linked, and call the kernel."""
    given.fields["count"] = len(p.layers)
    for n, (c, distance) in enumerate(zip(p.layers, p.residual_distances, strict=True)):
        given.fields[f"layers[{n}].is_depthwise"] = int(c.is_depthwise)
        given.fields[f"layers[{n}].residual_distance"] = distance
    out = arguments.result(p.layers[-1], f"layers[{len(p.layers) - 1}].a.")
    flops = sum(c.flops for c in p.layers)
    (y,) = ir.call(kernel, given.operands, [out], given.fields, flops=flops)
    return ir.move_axis(y, -1, 1)
