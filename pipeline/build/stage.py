"""The model build, from a fused program to the bytes of a .kiln file."""

import json
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate

from graphkiln import __version__
from graphkiln.pipeline.bank import by_problem, load_snapshot
from graphkiln.pipeline.build.driver import Driver, is_listed, with_offsets, write_units
from graphkiln.pipeline.build.plan import Plan, plan_gear, stream_notes
from graphkiln.pipeline.build.ports import describe_ports, offered_outputs
from graphkiln.pipeline.build.variants import LastVariant
from graphkiln.pipeline.build.weights import WeightTable
from graphkiln.pipeline.codegen.render.frame import Frame
from graphkiln.pipeline.engines.cpu.chooser import Chooser
from graphkiln.pipeline.engines.cpu.engine import NativeEngine
from graphkiln.pipeline.engines.cpu.extensions import bf16_notes, bf16x3_notes, least_target
from graphkiln.pipeline.engines.cpu.library import compiling
from graphkiln.pipeline.engines.cpu.toolchain import link
from graphkiln.pipeline.engines.framework.engine import FrameworkEngine
from graphkiln.pipeline.engines.table import Engines
from graphkiln.pipeline.fingerprint import cache_key, remember
from graphkiln.pipeline.formats.table import find_format
from graphkiln.pipeline.graph.codec import load_program
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime import description as d
from graphkiln.runtime.container import CODED_PORTS, write_model
from graphkiln.store import Entry, Key, Store
from graphkiln.store.streaming import Chunk


def build(
    previous: Key,
    options: Options,
    store: Store,
    tolerance: float | None = None,
    metric: str | None = None,
    bank: Key | None = None,
) -> Entry:
    model = Build(previous, options, store, tolerance, metric, bank)
    with model.chunks() as chunks:
        artefact = store.put_stream(chunks)
    model.last.replace(artefact, model.weights.packed)
    if choices := model.chooser.choices:  # So that a job can record them without its model.
        entry = Entry(store.put(json.dumps(choices).encode()))
        remember(cache_key("choices", artefact), entry, store)
    return Entry(artefact)


class Build:
    """A model whose kernels are chosen and whose tasks are planned, ready to be written."""

    def __init__(
        self,
        previous: Key,
        options: Options,
        store: Store,
        tolerance: float | None,
        metric: str | None,
        bank: Key | None,
    ) -> None:
        self._options, self._store = options, store
        self._tolerance, self._metric = tolerance, metric
        self._program = program = load_program(previous, store)
        self._engines = Engines(find_format(program.format).open_framework(options), options, store)
        self._native = self._engines[NativeEngine]
        self._native.target = least_target(program, self._native.target)
        banked = by_problem(load_snapshot(bank, store), ["", previous])
        is_strict = bool(tolerance is not None or options.narrow_storages or options.max_memory)
        self.chooser = Chooser(options.kernel_choices, banked, is_strict)
        self.plans = [plan_gear(g, self._engines, options, self.chooser) for g in program.gears]
        self.last = LastVariant(program.source_sha256, options, store)
        self.weights = WeightTable(self.plans, self.last)

    @contextmanager
    def chunks(self) -> Iterator[Iterable[Chunk]]:
        """Give the file's bytes. Clang works while the weights are packed."""
        gears, weights, target = self._program.gears, self.weights, self._native.target
        offered = offered_outputs(gears)
        drivers = [
            Driver(plan, self._engines, Frame(f"kiln_run_{number}", weights.numbers), offered)
            for number, plan in enumerate(self.plans)
        ]
        units = write_units(drivers, self._native, len(weights.numbers))
        with compiling(units, target, self._store) as objects:

            def finish() -> tuple[d.Description, bytes, bytes]:
                description, (driver, *others) = self._describe(drivers), objects()
                driver = with_offsets(driver, list(weights.offsets.values()))
                functions = bytes(self._engines[FrameworkEngine].partition)
                return description, link([driver, *others], target), functions

            features = CODED_PORTS if any(gear.coded for gear in gears) else 0
            yield write_model(weights.chunks(), finish, features)

    def _describe(self, drivers: Iterable[Driver]) -> d.Description:
        program, target = self._program, self._native.target
        options = self._options.model_copy(update={"kernel_choices": self.chooser.choices})
        choices = (d.KernelChoice(each.problem, each.chosen) for each in self.chooser.decisions)
        return d.Description(
            target=target.name,
            cpu_features=target.cpu_features,
            compiler=__version__,
            source_sha256=program.source_sha256,
            options=options.recorded(),
            gears=tuple(_describe_gear(driver, self.weights.offsets) for driver in drivers),
            functions=tuple(self._engines[FrameworkEngine].functions),
            notes=tuple(self._notes()),
            tolerance=self._tolerance,
            metadata=program.metadata,
            metric=self._metric,
            choices=tuple(dict.fromkeys(choices)),
        )

    def _notes(self) -> Iterator[str]:
        program, target, options = self._program, self._native.target, self._options
        yield from options.search_report.notes if options.search_report else ()
        yield from program.notes
        yield from bf16_notes(program, target)
        yield from bf16x3_notes(program, target, options)
        yield from stream_notes(self.plans, options)
        yield from self.chooser.notes()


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
