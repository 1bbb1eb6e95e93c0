"""A gear's inputs and outputs, as its file describes them."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.model import GearGraph, Value
from graphkiln.pipeline.graph.onnx.export import describe_port
from graphkiln.runtime.description import Coding, Default, Port


def offered_outputs(gears: Sequence[GearGraph]) -> set[int]:
    """Return the outputs of free sizes that the caller can provide, which saves a request.

    It must be so in every gear: an older runtime leaves one gear's pointers for the next to see.
    """

    def follows_inputs(value: Value, gear: GearGraph) -> bool:
        is_free = value.dtype is not None and dims.static(value.shape) is None
        return is_free and all(isinstance(n, int) or n in gear.dimensions for n in value.shape)

    return set.intersection(
        *({n for n, v in enumerate(g.graph.outputs) if follows_inputs(v, g)} for g in gears)
    )


def describe_ports(
    gear: GearGraph, defaults: Mapping[Value, Default], offered: Container[int]
) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    def declared(port: Port) -> Port:
        if port.name not in gear.coded:
            return port
        dtype, keys = gear.coded[port.name]
        coding = Coding(port.dtype, port.shape, keys)
        return Port(port.name, dtype, None if keys else port.shape, opaque=True, coding=coding)

    inputs = (declared(describe_port(v, v.name, defaults.get(v))) for v in gear.graph.inputs)
    outputs = map(declared, map(describe_port, gear.graph.outputs, gear.output_names))
    return tuple(inputs), tuple(replace(p, offered=n in offered) for n, p in enumerate(outputs))
