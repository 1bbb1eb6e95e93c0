"""The call of bf16_chain.h."""

from collections.abc import Iterator
from functools import partial

from graphkiln.pipeline.codegen.ir import Operand, Tensor
from graphkiln.pipeline.engines.cpu.kernels.bf16.call import computes_in_bf16
from graphkiln.pipeline.engines.cpu.kernels.bf16.gates import gate_table
from graphkiln.pipeline.engines.cpu.kernels.bf16.packing import packed_filters
from graphkiln.pipeline.engines.cpu.kernels.candidates import (
    PREFERRED,
    Accuracy,
    Candidate,
    Choice,
    Settings,
)
from graphkiln.pipeline.engines.cpu.kernels.chain.call import Chain, call_chain
from graphkiln.pipeline.engines.cpu.kernels.convolution import arguments
from graphkiln.pipeline.engines.cpu.kernels.convolution.arguments import Arguments
from graphkiln.pipeline.ops.operands import as_weight


def bf16_chain(p: Chain, settings: Settings) -> Iterator[Candidate]:
    constant = all(c.filters.constant for c in p.layers)
    if constant and computes_in_bf16(p.arithmetic, settings.target):
        yield Candidate(
            Choice("bf16"), partial(_call, p, settings), PREFERRED, accuracy=Accuracy.NARROW
        )


def _call(p: Chain, settings: Settings) -> Tensor:
    given = arguments.image(p.layers[0], "layers[0].a.", merge_taps=False)
    for n, c in enumerate(p.layers):
        name = f"layers[{n}]"
        if c.is_depthwise:
            given |= arguments.layer(c, settings.target, f"{name}.a.", depthwise=True)
            continue
        operands = [
            Operand(f"{name}.a.weights", packed_filters(c.filters.weights, settings.target))
        ]
        if c.filters.scales:
            operands.append(Operand(f"{name}.scales", as_weight(c.filters.scales)))
        if gate := gate_table(c.epilogue, settings.target):
            operands.append(Operand(f"{name}.gate", gate))
        flags = {"input_is_narrow": _is_narrow(p, n - 1), "output_is_narrow": _is_narrow(p, n)}
        given |= Arguments(operands, {f"{name}.{flag}": int(on) for flag, on in flags.items()})
        given |= arguments.without_weights(c, f"{name}.a.")
    return call_chain("bf16_chain", p, given)


def _is_narrow(p: Chain, number: int) -> bool:
    """Tell whether a layer's result passes to the next alone, and both are in bfloat16."""
    if not 0 <= number < len(p.layers) - 1:
        return False
    residuals = {n - distance for n, distance in enumerate(p.residual_distances) if distance}
    return number not in residuals and not any(c.is_depthwise for c in p.layers[number:][:2])
