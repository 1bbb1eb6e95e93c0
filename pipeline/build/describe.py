"""Fills in what a .kiln file says about each gear."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import accumulate

from graphkiln.pipeline.build.driver import Driver, is_listed
from graphkiln.pipeline.build.plan import Plan
from graphkiln.pipeline.graph.onnx.export import describe_port
from graphkiln.runtime import description as d


def describe_gear(driver: Driver, weights: Mapping[Hashable, int]) -> d.Gear:
    gear, graph = driver.plan.gear, driver.plan.gear.graph
    defaults = {v: d.Default(weights[v], v.default.shape) for v in graph.inputs if v.default}
    return d.Gear(
        entry=driver.name,
        inputs=tuple(describe_port(v, v.name, defaults.get(v)) for v in graph.inputs),
        outputs=tuple(map(describe_port, graph.outputs, gear.output_names)),
        dimensions=tuple(d.FreeDimension(s.name, s.low, s.high) for s in gear.dimensions),
        faults=tuple(driver.faults),
        tasks=tuple(driver.tasks),
        blocks=tuple(_describe_blocks(driver.plan)),
        placements=tuple(gear.placements),
        fusions=tuple(gear.fusions),
    )


def _describe_blocks(plan: Plan) -> Iterable[d.Block]:
    listed = list(accumulate(map(is_listed, plan.tasks), initial=0))
    for number, arena in enumerate(plan.arenas):
        for block in arena.blocks:
            node = block.buffer.tensor.node
            first, last = listed[block.life.first], listed[block.life.last + 1] - 1
            name = (node.sources or [node.name])[-1]
            yield d.Block(name, number, block.offset, block.size, first, max(first, last))
