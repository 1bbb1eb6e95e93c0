"""The model build, from a fused program to the bytes of a .kiln file."""

from collections.abc import Sequence
from itertools import repeat

from graphkiln import __version__
from graphkiln.pipeline.build.describe import describe_gear, describe_port
from graphkiln.pipeline.build.plan import plan_gear, stream_notes
from graphkiln.pipeline.build.units import with_offsets, write_code
from graphkiln.pipeline.build.variants import LastVariant
from graphkiln.pipeline.build.weights import WeightTable
from graphkiln.pipeline.engines.cpu.choice import Choose, Solver, cheapest
from graphkiln.pipeline.engines.cpu.kernels.candidates import Settings
from graphkiln.pipeline.engines.cpu.library import compiling
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.engines.cpu.toolchain import link
from graphkiln.pipeline.formats.table import find_format
from graphkiln.pipeline.graph.codec import load_program
from graphkiln.pipeline.graph.model import Node
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.container import write_model
from graphkiln.runtime.description import Description, FrameworkFunction
from graphkiln.store import Entry, Key, Store


def build(
    previous: Key,
    options: Options,
    store: Store,
    tolerance: float | None = None,
    choose: Choose = cheapest,
) -> Entry:
    program = load_program(previous, store)
    solver = Solver(Settings(target := find_target(options.target), options), choose)
    functions: list[Node] = []
    plans = [plan_gear(gear, solver, functions) for gear in program.gears]
    last = LastVariant(program.source_sha256, options, store)
    weights = WeightTable(plans, last)
    code = write_code(plans, weights.numbers)
    # Clang works while the weights are packed.
    with compiling(code.units, code.kernels, target, store) as objects:

        def finish() -> tuple[Description, bytes, bytes]:
            framework = find_format(program.format).open_framework(options)
            described, serialised = _pack_functions(functions, framework.name, options)
            description = Description(
                target=target.name,
                cpu_features=target.cpu_features,
                compiler=__version__,
                source_sha256=program.source_sha256,
                options=options.recorded(),
                gears=tuple(map(describe_gear, plans, code.entries, repeat(weights.offsets))),
                functions=described,
                notes=(*program.notes, *stream_notes(plans, options)),
                tolerance=tolerance,
                choices=tuple(dict.fromkeys(solver.choices)),
            )
            driver, *others = objects()
            driver = with_offsets(driver, list(weights.offsets.values()))
            return description, link([driver, *others], target), serialised

        artefact = store.put_stream(write_model(weights.chunks(), finish))
    last.replace(artefact, weights.packed_spans())
    return Entry(artefact)


def _pack_functions(
    nodes: Sequence[Node], framework: str, options: Options
) -> tuple[tuple[FrameworkFunction, ...], bytes]:
    offsets: dict[bytes, int] = {}
    described, end = [], 0
    for node in nodes:
        data = node.attributes["function"].array().tobytes()
        if data not in offsets:
            offsets[data], end = end, end + len(data)
        inputs = tuple(describe_port(value, value.name) for value in node.reads)
        outputs = tuple(describe_port(value, value.name) for value in node.results)
        libraries = tuple(options.custom_op_libraries)
        place, marks = (offsets[data], len(data)), node.attributes["marks"]
        described.append(
            FrameworkFunction(framework, *place, inputs, outputs, node.sources, libraries, **marks)
        )
    return tuple(described), b"".join(offsets)
