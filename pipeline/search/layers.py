"""From whole models' profiles to the time of each layer in each precision."""

from collections.abc import Mapping, Sequence

from graphkiln.pipeline.search.planner import WIDE, Layer, Plan

Profile = Sequence[tuple[Sequence[str], float]]
"""A model's tasks in order, each with its source nodes and its milliseconds."""


def total_ms(profile: Profile) -> float:
    return sum(ms for _, ms in profile)


def group_layers(
    names: Sequence[str], plans: Mapping[str, Plan], profiles: Mapping[str, Profile]
) -> list[Layer]:
    """Nodes that one task computes in fp32, such as attention's two products, are one layer."""
    order = {name: number for number, name in enumerate(names)}
    together: dict[str, tuple[str, ...]] = {name: (name,) for name in names}
    for sources, _ in profiles[WIDE]:
        joined = {member for name in sources for member in together.get(name, ())}
        together |= dict.fromkeys(joined, tuple(sorted(joined, key=order.__getitem__)))
    layers = [Layer(nodes, {}) for nodes in dict.fromkeys(together.values())]
    for kind, profile in profiles.items():
        for layer, ms in zip(layers, _share_times(layers, profile), strict=True):
            if kind == WIDE or layer.precision_in(plans[kind]) == kind:
                layer.times[kind] = ms
    return layers


def _share_times(layers: Sequence[Layer], profile: Profile) -> list[float]:
    """A task of no layer counts for the next layer, since it may convert that one's input."""
    number_of = {name: number for number, layer in enumerate(layers) for name in layer.nodes}
    times, waiting = [0.0] * len(layers), 0.0
    for sources, ms in profile:
        waiting += ms
        owners = {number_of[name] for name in sources if name in number_of}
        sizes = {number: layers[number].times.get(WIDE) or 1 for number in sorted(owners)}
        for number, size in sizes.items():
            times[number] += waiting * size / sum(sizes.values())
        waiting = 0 if owners else waiting
    return times
