"""The model build, from a fused program to the bytes of a .kiln file."""

from graphkiln import __version__
from graphkiln.pipeline.build.describe import describe_gear
from graphkiln.pipeline.build.driver import Driver
from graphkiln.pipeline.build.plan import plan_gear, stream_notes
from graphkiln.pipeline.build.units import with_offsets, write_units
from graphkiln.pipeline.build.variants import LastVariant
from graphkiln.pipeline.build.weights import WeightTable
from graphkiln.pipeline.codegen.render.frame import Frame
from graphkiln.pipeline.engines.cpu.choice import Choose, cheapest
from graphkiln.pipeline.engines.cpu.engine import NativeEngine
from graphkiln.pipeline.engines.cpu.library import compiling
from graphkiln.pipeline.engines.cpu.toolchain import link
from graphkiln.pipeline.engines.framework.engine import FrameworkEngine
from graphkiln.pipeline.engines.table import Engines
from graphkiln.pipeline.formats.table import find_format
from graphkiln.pipeline.graph.codec import load_program
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.container import write_model
from graphkiln.runtime.description import Description
from graphkiln.store import Entry, Key, Store


def build(
    previous: Key,
    options: Options,
    store: Store,
    tolerance: float | None = None,
    choose: Choose = cheapest,
) -> Entry:
    program = load_program(previous, store)
    engines = Engines(find_format(program.format).open_framework(options), options, store)
    native, framework = engines[NativeEngine], engines[FrameworkEngine]
    target = native.target
    plans = [plan_gear(gear, engines, options, choose) for gear in program.gears]
    last = LastVariant(program.source_sha256, options, store)
    weights = WeightTable(plans, last)
    drivers = [
        Driver(plan, engines, Frame(f"kiln_run_{number}", weights.numbers))
        for number, plan in enumerate(plans)
    ]
    units = write_units(drivers, native, len(weights.numbers))
    # Clang works while the weights are packed.
    with compiling(units, target, store) as objects:

        def finish() -> tuple[Description, bytes, bytes]:
            description = Description(
                target=target.name,
                cpu_features=target.cpu_features,
                compiler=__version__,
                source_sha256=program.source_sha256,
                options=options.recorded(),
                gears=tuple(describe_gear(driver, weights.offsets) for driver in drivers),
                functions=tuple(framework.functions),
                notes=(*program.notes, *stream_notes(plans, options)),
                tolerance=tolerance,
                choices=tuple(dict.fromkeys(native.choices)),
            )
            driver, *others = objects()
            driver = with_offsets(driver, list(weights.offsets.values()))
            return description, link([driver, *others], target), bytes(framework.partition)

        artefact = store.put_stream(write_model(weights.chunks(), finish))
    last.replace(artefact, weights.packed)
    return Entry(artefact)
