"""The model build, from a fused program to the bytes of a .kiln file."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

from graphkiln import __version__
from graphkiln.pipeline.build.describe import describe_gear, describe_port
from graphkiln.pipeline.build.plan import Plan, plan_gear
from graphkiln.pipeline.build.units import offset_table, write_code
from graphkiln.pipeline.build.weights import WeightTable
from graphkiln.pipeline.codegen.ir.tensor import Constant
from graphkiln.pipeline.codegen.ir.trace import Settings
from graphkiln.pipeline.codegen.library import compile_model, compile_units
from graphkiln.pipeline.codegen.targets import find_target
from graphkiln.pipeline.codegen.toolchain import link
from graphkiln.pipeline.graph.codec import load_program
from graphkiln.pipeline.graph.dtypes import Array
from graphkiln.pipeline.graph.model import Node
from graphkiln.pipeline.options.model import Options
from graphkiln.runtime.container import write_model
from graphkiln.runtime.description import Description, FrameworkFunction
from graphkiln.store import Entry, Key, Store


def build(previous: Key, options: Options, store: Store) -> Entry:
    program = load_program(previous, store)
    settings = Settings(target := find_target(options.target), options)
    functions: list[Node] = []
    plans = [plan_gear(gear, settings, functions) for gear in program.gears]
    weights = WeightTable(dict(_constants(plans)))
    code = write_code(plans, weights.numbers)
    with ThreadPoolExecutor(1) as background:  # Clang works while the weights are packed.
        objects = background.submit(compile_model, code.units, code.kernels, target, store)

        def finish() -> tuple[Description, bytes, bytes]:
            table = compile_units([offset_table(weights.offsets.values())], target, store)
            described, serialised = _pack_functions(functions, program.framework, options)
            description = Description(
                target=target.name,
                cpu_features=target.cpu_features,
                compiler=__version__,
                source_sha256=program.source_sha256,
                options=options.recorded(),
                gears=tuple(map(describe_gear, plans, code.entries, repeat(weights.offsets))),
                functions=described,
                notes=tuple(program.notes),
            )
            return description, link([*objects.result(), *table], target), serialised

        return Entry(store.put_stream(write_model(weights.chunks(), finish)))


def _constants(plans: Sequence[Plan]) -> Iterator[tuple[Hashable, Callable[[], Array]]]:
    """Yield the constants in the order in which a run reads them."""
    for plan in plans:
        tensors = (buffer.tensor for task in plan.tasks for buffer in task.reads)
        yield from ((tensor, tensor.load) for tensor in tensors if isinstance(tensor, Constant))
        yield from ((v, v.default.array) for v in plan.gear.graph.inputs if v.default)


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
