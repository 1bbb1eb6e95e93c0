"""The call of depthwise.h."""

from collections.abc import Iterator

from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.cpu.kernels.candidates import (
    PREFERRED,
    Accuracy,
    Candidate,
    Choice,
    Settings,
)
from graphkiln.pipeline.engines.cpu.kernels.convolution import arguments
from graphkiln.pipeline.ops.convolution import Convolution


def depthwise(c: Convolution, settings: Settings) -> Iterator[Candidate]:
    def lower() -> Tensor:
        layer = arguments.layer(c, settings.target, depthwise=True)
        return arguments.call("depthwise", c, layer | arguments.image(c))

    if c.is_depthwise:
        yield Candidate(Choice("depthwise"), lower, PREFERRED, accuracy=Accuracy.PLAIN)
