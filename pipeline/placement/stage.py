"""The placement stage: asks the engines in cost order, and records every refusal."""

from collections import defaultdict
from collections.abc import Iterator

from graphkiln.pipeline.engines.engine import Engine, Framework
from graphkiln.pipeline.engines.pins import left_to_framework, pin_of
from graphkiln.pipeline.engines.table import Engines
from graphkiln.pipeline.formats.table import find_format
from graphkiln.pipeline.graph import edit
from graphkiln.pipeline.graph.bugs import working_on
from graphkiln.pipeline.graph.codec import load_program, save_program
from graphkiln.pipeline.graph.model import GearGraph, Graph, Node
from graphkiln.pipeline.inference.sweep import sweep
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.description import Placement
from graphkiln.runtime.errors import BuildError
from graphkiln.store import Entry, Key, Store

_Refusals = dict[Engine, str]


def place(previous: Key, options: Options, store: Store) -> Entry:
    program = load_program(previous, store)
    framework = find_format(program.format).open_framework(options)
    for gear in program.gears:
        _release_to_framework(gear.graph, framework, options, store)
        _place_gear(gear, Engines(framework, options, store), options)
    placed = {placement.node for gear in program.gears for placement in gear.placements}
    program.notes += [
        f"The pin on {name!r} has no effect: that node was folded or pruned."
        for name in options.pin
        if name not in placed
    ]
    return save_program(program, store)


def _release_to_framework(
    graph: Graph, framework: Framework, options: Options, store: Store
) -> None:
    """Infer shapes again if the options move a node whose lowering would have found sizes."""
    moved = False
    for node in graph.all_nodes():
        reason = left_to_framework(node, options)
        if reason and (node.binds or node.subgraphs) and not node.unsupported:
            node.unsupported, moved = reason, True
    if moved:
        sweep(graph, framework, options, store)
        edit.link(graph)


def _place_gear(gear: GearGraph, engines: Engines, options: Options) -> None:
    refusals = dict(_place_nodes(gear.graph, engines))
    if homeless := {node: reasons for node, reasons in refusals.items() if not node.engine}:
        raise _no_engine_error(homeless, options)
    for engine in engines:
        engine.attract(gear.graph)
    gear.placements = [
        Placement(source, node.op, node.engine, tuple(reasons.values()))
        for node, reasons in refusals.items()
        for source in node.sources
    ]


def _place_nodes(graph: Graph, engines: Engines) -> Iterator[tuple[Node, _Refusals]]:
    for node in graph.nodes:
        refusals: _Refusals = {}
        for engine in engines:
            with working_on(node):
                reason = engine.refuse(node)
            if reason is None:
                node.engine = engine.name
                break
            refusals[engine] = f"{engine.name}: {reason}"
        yield node, refusals
        for inner in engines.compiled_subgraphs(node):
            yield from _place_nodes(inner, engines)


def _no_engine_error(homeless: dict[Node, _Refusals], options: Options) -> BuildError:
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node, reasons in homeless.items():
        pin = pin_of(node, options)
        telling = [why for by, why in reasons.items() if by.is_general or by.name == pin]
        alike[node.op, "; ".join(telling)] += map(repr, node.sources)
    lines = [f"No engine can run {len(homeless)} of the model's nodes:"]
    for (op, why), names in alike.items():
        lines += [f"  {op} {name} ({why})" for name in names]
    if not options.fallback:
        hint = "Leave out --no-fallback to let the source framework run them."
    elif options.pin or options.exclude_engines:
        hint = "Check the options pin and exclude_engines."
    else:
        hint = "For custom operators, name their library: --option custom_op_libraries=PATH."
    return BuildError("\n".join(lines), hint)
