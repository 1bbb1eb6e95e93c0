"""Measures `activation_ranges`: the model runs in fp32, with its products' inputs as outputs."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

import numpy as np

from graphkiln.pipeline.formats.reference import Arrays
from graphkiln.pipeline.graph import edit
from graphkiln.pipeline.graph.dtypes import Array
from graphkiln.pipeline.graph.model import GearGraph, Program, Value
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.pipeline.preprocess.precision import Use, can_quantize_input, fits, weight_uses
from graphkiln.pipeline.request.options import ActivationRange
from graphkiln.pipeline.search.statistics import Statistics
from graphkiln.runtime.errors import RequestError

_NOTHING = Weight.of(np.empty(0, np.float32))


def calibrate(
    program: Program,
    names: Collection[str],
    build: Callable[[Program], Callable[[Arrays], Arrays]],
    feeds: Iterable[Arrays],
) -> dict[str, ActivationRange]:
    """Return an entry for each of these nodes that can compute in integers. It edits `program`.

    Where only zeros were seen, no scale can be chosen, so that node gets none.
    """
    uses = [_integer_uses(gear, names) for gear in program.gears]
    readers = _by_input(uses)
    if not readers:
        return {}
    for gear, own in zip(program.gears, uses, strict=True):
        for name in readers:  # Every gear must have the same outputs.
            absent = Value.holding(_output(name), _NOTHING)
            gear.graph.outputs.append(own[name].node.input(0) if name in own else absent)
            gear.output_names.append(_output(name))
    run = build(program)
    seen = {name: Statistics(first.channels) for name, [first, *_] in readers.items()}
    for outputs in map(run, feeds):
        for name, [first, *_] in readers.items():
            if (x := outputs[_output(name)]).size:
                seen[name].add(_by_channel(x, first))
    ranges: dict[str, ActivationRange] = {}
    for name, sharers in readers.items():
        if known := seen[name].range_for(sharers):
            ranges |= dict.fromkeys((use.name for use in sharers), known.entry())
    if not ranges:
        raise RequestError(
            "On the calibration data, no product gets a finite input other than zero.",
            "Give --data with samples such as the model will see.",
        )
    return dict(sorted(ranges.items()))


def _integer_uses(gear: GearGraph, names: Collection[str]) -> dict[str, Use]:
    edit.link(gear.graph)
    uses = (use for use in weight_uses(gear.graph) if use.name in names and can_quantize_input(use))
    # No kernel takes a product with one column, where rounding a row is most of the work.
    uses = (use for use in uses if use.node.op == "Conv" or use.stored.size > use.channels)
    return {use.name: use for use in uses if fits(use.stored.array(), "int8")}


def _by_input(gears: list[dict[str, Use]]) -> dict[str, list[Use]]:
    """Group the nodes that share an input, as Q, K and V do, under the name of the first."""
    groups: dict[tuple[Value, bool], list[Use]] = defaultdict(list)
    for use in {name: use for uses in gears for name, use in uses.items()}.values():
        groups[use.node.input(0), use.node.op == "Conv"].append(use)
    return {uses[0].name: uses for uses in groups.values()}


def _output(name: str) -> str:
    return f"{name}~input"


def _by_channel(x: Array, reader: Use) -> Array:
    """View an input as `[sample, channel, position]`."""
    if reader.node.op == "Conv":
        return x.reshape(*x.shape[:2], -1)
    return x.reshape(1, -1, x.shape[-1]).swapaxes(1, 2)
