"""The placement stage: asks the engines in cost order, and records every refusal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from graphkiln.pipeline.engines.framework.fallback import Framework
from graphkiln.pipeline.engines.host.placement import lacks_host_kernel, move_to_host
from graphkiln.pipeline.engines.table import Engine, engines_by_cost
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


def place(previous: Key, options: Options, store: Store) -> Entry:
    program = load_program(previous, store)
    framework = find_format(program.format).open_framework(options)
    for gear in program.gears:
        _release_to_framework(gear.graph, framework, options, store)
        _place_gear(gear, engines_by_cost(framework), options)
    placed = {placement.node for gear in program.gears for placement in gear.placements}
    program.notes += [
        f"The pin on {name!r} has no effect: that node was folded or pruned."
        for name in options.pin
        if name not in placed
    ]
    return save_program(program, store)


def _placed_nodes(graph: Graph) -> Iterator[Node]:
    """Yield the nodes that need engines. The framework runs a node's subgraphs with it."""
    for node in graph.nodes:
        yield node
        for inner in node.subgraphs if node.engine == "native" else ():
            yield from _placed_nodes(inner)


def _release_to_framework(
    graph: Graph, framework: Framework, options: Options, store: Store
) -> None:
    """Infer shapes again if the options move a node whose lowering would have found sizes."""
    moved = False
    for node in graph.all_nodes():
        reason = _pin(node, options) != "host" and _barred("native", node, options)
        if reason and (node.binds or node.subgraphs) and not node.unsupported:
            node.unsupported, moved = reason, True
    if moved:
        sweep(graph, framework, options, store)
        edit.link(graph)


def _place_gear(gear: GearGraph, engines: Sequence[Engine], options: Options) -> None:
    refusals: dict[Node, list[str]] = {}
    for node in _placed_nodes(gear.graph):
        refusals[node] = []
        for engine in engines:
            with working_on(node):
                reason = _barred(engine.name, node, options) or engine.refuse(node)
            if reason is None:
                node.engine = engine.name
                break
            refusals[node].append(f"{engine.name}: {reason}")
    if homeless := {node: reasons for node, reasons in refusals.items() if not node.engine}:
        raise _no_engine_error(homeless, options)
    if "host" not in options.exclude_engines:
        move_to_host(gear.graph, lacks_host_kernel, {n for n in refusals if _pin(n, options)})
    gear.placements = [
        Placement(source, node.op, node.engine, tuple(reasons))
        for node, reasons in refusals.items()
        for source in node.sources
    ]


def _pin(node: Node, options: Options) -> str | None:
    return next((options.pin[name] for name in node.sources if name in options.pin), None)


def _barred(engine: str, node: Node, options: Options) -> str | None:
    if pin := _pin(node, options):
        return None if pin == engine else f"the node is pinned to the {pin} engine"
    if engine in options.exclude_engines:
        return "the engine is excluded"
    return "fallback is off" if engine == "framework" and not options.fallback else None


def _no_engine_error(homeless: dict[Node, list[str]], options: Options) -> BuildError:
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node, reasons in homeless.items():
        telling = [r for r in reasons if _pin(node, options) == "host" or not r.startswith("host")]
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
