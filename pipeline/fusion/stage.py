"""The fusion stage: the rules, then loop chains, then framework functions."""

from collections.abc import Iterator

from graphkiln.pipeline.engines.cpu.rules import RULES
from graphkiln.pipeline.engines.framework.clusters import cluster_framework_nodes
from graphkiln.pipeline.engines.loop_chains import group_loop_chains
from graphkiln.pipeline.formats.table import find_format
from graphkiln.pipeline.fusion.driver import apply_rules
from graphkiln.pipeline.graph.codec import load_program, save_program
from graphkiln.pipeline.graph.model import Graph
from graphkiln.pipeline.request.options import Options
from graphkiln.store import Entry, Key, Store

FUSION_NAMES = ("loop_chains", "framework_clusters", *(rule.name for rule in RULES))


def fuse(previous: Key, options: Options, store: Store) -> Entry:
    program = load_program(previous, store)
    framework = find_format(program.format).open_framework(options)
    switches = options.fusions
    on = {name for name in FUSION_NAMES if switches.get(name, switches.get("all", True))}
    min_size = options.min_cluster_size if "framework_clusters" in on else None
    debugged = options.pin if options.debug_clusters else ()
    for gear in program.gears:
        for graph in list(_compiled_graphs(gear.graph)):
            gear.fusions += apply_rules(graph, [rule for rule in RULES if rule.name in on])
            if "loop_chains" in on:
                gear.fusions += group_loop_chains(graph)
            gear.fusions += cluster_framework_nodes(graph, framework, min_size, store, debugged)
    return save_program(program, store)


def _compiled_graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.nodes:
        for inner in node.subgraphs if node.engine != "framework" else ():
            yield from _compiled_graphs(inner)
