"""Gears for runs in which axes of one name differ in size.

Exporters give one name to unrelated axes, and ONNX Runtime holds no run to it. Yet sizes that are
seen to be equal make better code. So a gear takes the names at their word, and a *loose* gear after
it, in which those axes have names of their own, serves the runs that the first does not fit.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import combinations

from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.model import GearGraph
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.shapes import GearShapes
from graphkiln.runtime.description import Size
from graphkiln.runtime.signature import repeated_name, source_name

# More inputs than this share a name only in a decoder's cache. Parting those would double the
# longest compilations, so such a model's axes keep one name where they are in the same position.
_MOST_SHARING_INPUTS = 8


def loosen(shapes: GearShapes, options: Options) -> GearShapes | None:
    """Give each use of a name its own dimension, unless the user wrote that name in a shape."""
    sharing = Counter(size for shape in shapes.inputs.values() for size in set(shape or ()))
    by_position = any(sharing[free.name] > _MOST_SHARING_INPUTS for free in shapes.dimensions)
    chosen = {size for shape in options.shapes.values() for size in shape}
    uses: dict[str, dict[object, str]] = defaultdict(dict)

    def part(size: Size, port: str, axis: int) -> Size:
        if isinstance(size, int) or size in chosen:
            return size
        name = repeated_name(size, len(uses[size]) + 1) if uses[size] else size
        return uses[size].setdefault(axis if by_position else (port, axis), name)

    inputs = {
        port: shape and tuple(part(size, port, axis) for axis, size in enumerate(shape))
        for port, shape in shapes.inputs.items()
    }
    dimensions = [
        replace(free, name=name)
        for free in shapes.dimensions
        for name in uses[free.name].values() or [free.name]
    ]
    return None if inputs == shapes.inputs else GearShapes(inputs, tuple(dimensions))


def is_worth_keeping(loose: GearGraph, tight: GearGraph) -> bool:
    """It must take sizes that the tight gear does not, and ask no more of the framework."""
    alike = loose.output_names == tight.output_names and _declined(loose) <= _declined(tight)
    return alike and not _needs_equal_sizes(loose)


def _declined(gear: GearGraph) -> set[str]:
    return {node.name for node in gear.graph.all_nodes() if node.unsupported}


def _needs_equal_sizes(gear: GearGraph) -> bool:
    checked = {check.condition for node in gear.graph.nodes for check in node.checks}
    groups = {symbol: {symbol} for symbol in gear.dimensions}
    for a, b in combinations(gear.dimensions, 2):
        if source_name(a.name) == source_name(b.name) and dims.equals(a, b) - 1 in checked:
            joined = groups[a] | groups[b]
            groups |= dict.fromkeys(joined, joined)
    names = {source_name(symbol.name) for symbol in gear.dimensions}
    return len(set(map(frozenset, groups.values()))) == len(names)
