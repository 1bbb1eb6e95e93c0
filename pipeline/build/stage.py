"""The model build, from a fused program to the bytes of a .kiln file."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from graphkiln import __version__
from graphkiln.pipeline.build.describe import describe_gear, describe_port
from graphkiln.pipeline.build.driver import Driver
from graphkiln.pipeline.build.plan import Plan, plan_gear
from graphkiln.pipeline.build.weights import WeightTable
from graphkiln.pipeline.codegen.ir.tensor import Constant
from graphkiln.pipeline.codegen.ir.trace import Settings
from graphkiln.pipeline.codegen.library import link_model
from graphkiln.pipeline.codegen.targets import find_target
from graphkiln.pipeline.graph.codec import load_program
from graphkiln.pipeline.graph.dtypes import Array
from graphkiln.pipeline.graph.model import Node, Program
from graphkiln.pipeline.options.model import Options
from graphkiln.runtime.container import write_model
from graphkiln.runtime.description import Description, FrameworkFunction
from graphkiln.store import Entry, Key, Store

_LOOPS_PER_UNIT = 24  # Units compile side by side; starting clang costs about two loops' time.


def build(previous: Key, options: Options, store: Store) -> Entry:
    program = load_program(previous, store)
    settings = Settings(find_target(options.target), options)
    functions: list[Node] = []
    plans = [plan_gear(gear, settings, functions) for gear in program.gears]
    weights = WeightTable(dict(_constants(plans)))

    def finish() -> tuple[Description, bytes, bytes]:
        return _finish(program, plans, functions, weights, settings, store)

    return Entry(store.put_stream(write_model(weights.chunks(), finish)))


def _constants(plans: Sequence[Plan]) -> Iterator[tuple[Hashable, Callable[[], Array]]]:
    """Yield the constants in the order in which a run reads them."""
    for plan in plans:
        tensors = (buffer.tensor for task in plan.tasks for buffer in task.reads)
        yield from ((tensor, tensor.load) for tensor in tensors if isinstance(tensor, Constant))
        yield from ((v, v.default.array) for v in plan.gear.graph.inputs if v.default)


def _finish(
    program: Program,
    plans: Sequence[Plan],
    functions: Sequence[Node],
    weights: WeightTable,
    settings: Settings,
    store: Store,
) -> tuple[Description, bytes, bytes]:
    loops: dict[str, str] = {}
    kernels: set[str] = set()
    drivers, gears = [], []
    for number, plan in enumerate(plans):
        driver = Driver(entry := f"kiln_run_{number}", weights.offsets, loops, kernels)
        drivers.append(driver.write(plan))
        gears.append(describe_gear(plan, entry, driver.faults, weights.offsets))
    described, serialised = _pack_functions(functions, program.framework, settings.options)
    description = Description(
        target=settings.target.name,
        cpu_features=settings.target.cpu_features,
        compiler=__version__,
        source_sha256=program.source_sha256,
        options=settings.options.recorded(),
        gears=tuple(gears),
        functions=described,
        notes=tuple(program.notes),
    )
    code = link_model(_units(drivers, loops, kernels), kernels, settings.target, store)
    return description, code, serialised


def _units(drivers: Sequence[str], loops: dict[str, str], kernels: set[str]) -> list[str]:
    headers = [f'#include "{name}.h"' for name in ("driver", "scalar", *sorted(kernels))]
    declarations = [f"kiln_loop {name};" for name in loops.values()]
    # The driver only makes calls, and compiles several times faster unoptimised.
    units = [[*headers, *declarations, "#pragma clang optimize off", *drivers]]
    texts = [text.replace("NAME", name) for text, name in loops.items()]
    for start in range(0, len(texts), _LOOPS_PER_UNIT):
        units.append(['#include "scalar.h"', *texts[start : start + _LOOPS_PER_UNIT]])
    return ["\n".join(unit) + "\n" for unit in units]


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
