"""The model build, from a fused program to the bytes of a .kiln file."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import accumulate

from graphkiln import __version__
from graphkiln.pipeline.build.driver import Driver, is_listed, with_offsets, write_units
from graphkiln.pipeline.build.plan import Plan, plan_gear, stream_notes
from graphkiln.pipeline.build.ports import describe_ports, offered_outputs
from graphkiln.pipeline.build.variants import LastVariant
from graphkiln.pipeline.build.weights import WeightTable
from graphkiln.pipeline.codegen.render.frame import Frame
from graphkiln.pipeline.engines.cpu.choice import Choose, cheapest
from graphkiln.pipeline.engines.cpu.engine import NativeEngine
from graphkiln.pipeline.engines.cpu.extensions import bf16_notes, bf16x3_notes, least_target
from graphkiln.pipeline.engines.cpu.library import compiling
from graphkiln.pipeline.engines.cpu.toolchain import link
from graphkiln.pipeline.engines.framework.engine import FrameworkEngine
from graphkiln.pipeline.engines.table import Engines
from graphkiln.pipeline.formats.table import find_format
from graphkiln.pipeline.graph.codec import load_program
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime import description as d
from graphkiln.runtime.container import CODED_PORTS, write_model
from graphkiln.store import Entry, Key, Store


def build(
    previous: Key,
    options: Options,
    store: Store,
    tolerance: float | None = None,
    metric: str | None = None,
    choose: Choose = cheapest,
) -> Entry:
    program = load_program(previous, store)
    engines = Engines(find_format(program.format).open_framework(options), options, store)
    native, framework = engines[NativeEngine], engines[FrameworkEngine]
    target = native.target = least_target(program, native.target)
    notes = (*program.notes, *bf16_notes(program, target), *bf16x3_notes(program, target, options))
    plans = [plan_gear(gear, engines, options, choose) for gear in program.gears]
    last = LastVariant(program.source_sha256, options, store)
    weights = WeightTable(plans, last)
    offered = offered_outputs(program.gears)
    drivers = [
        Driver(plan, engines, Frame(f"kiln_run_{number}", weights.numbers), offered)
        for number, plan in enumerate(plans)
    ]
    searched = options.search_report.notes if options.search_report else []
    units = write_units(drivers, native, len(weights.numbers))
    # Clang works while the weights are packed.
    with compiling(units, target, store) as objects:

        def finish() -> tuple[d.Description, bytes, bytes]:
            description = d.Description(
                target=target.name,
                cpu_features=target.cpu_features,
                compiler=__version__,
                source_sha256=program.source_sha256,
                options=options.recorded(),
                gears=tuple(_describe_gear(driver, weights.offsets) for driver in drivers),
                functions=tuple(framework.functions),
                notes=(*searched, *notes, *stream_notes(plans, options)),
                tolerance=tolerance,
                metadata=program.metadata,
                metric=metric,
                choices=tuple(dict.fromkeys(native.choices)),
            )
            driver, *others = objects()
            driver = with_offsets(driver, list(weights.offsets.values()))
            return description, link([driver, *others], target), bytes(framework.partition)

        features = CODED_PORTS if any(gear.coded for gear in program.gears) else 0
        artefact = store.put_stream(write_model(weights.chunks(), finish, features))
    last.replace(artefact, weights.packed)
    return Entry(artefact)


def _describe_gear(driver: Driver, weights: Mapping[Hashable, int]) -> d.Gear:
    gear, graph = driver.plan.gear, driver.plan.gear.graph
    defaults = {v: d.Default(weights[v], v.default.shape) for v in graph.inputs if v.default}
    inputs, outputs = describe_ports(gear, defaults, driver.offered)
    return d.Gear(
        entry=driver.name,
        inputs=inputs,
        outputs=outputs,
        dimensions=tuple(d.FreeDimension(s.name, s.low, s.high) for s in gear.dimensions),
        faults=tuple(driver.faults),
        tasks=tuple(driver.tasks),
        blocks=tuple(_describe_blocks(driver.plan)),
        placements=tuple(gear.placements),
        fusions=tuple(gear.fusions),
        strings=tuple(gear.strings),
    )


def _describe_blocks(plan: Plan) -> Iterable[d.Block]:
    listed = list(accumulate(map(is_listed, plan.tasks), initial=0))
    for number, arena in enumerate(plan.arenas):
        for block in arena.blocks:
            node = block.buffer.tensor.node
            first, last = listed[block.life.first], listed[block.life.last + 1] - 1
            name = (node.sources or [node.name])[-1]
            yield d.Block(name, number, block.offset, block.size, first, max(first, last))
