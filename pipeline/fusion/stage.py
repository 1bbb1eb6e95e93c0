"""The fusion stage: each engine's rules, and then its grouping of the nodes that are left."""

from graphkiln.pipeline.engines.loop_chains import list_loop_chains
from graphkiln.pipeline.engines.table import Engines
from graphkiln.pipeline.formats.table import find_format
from graphkiln.pipeline.fusion.driver import apply_rules
from graphkiln.pipeline.graph.codec import load_program, save_program
from graphkiln.pipeline.request.options import Options
from graphkiln.store import Entry, Key, Store


def fuse(previous: Key, options: Options, store: Store) -> Entry:
    program = load_program(previous, store)
    engines = Engines(find_format(program.format).open_framework(options), options, store)
    for gear in program.gears:
        for graph in list(engines.compiled_graphs(gear.graph)):
            for engine in engines:
                rules = [rule for rule in engine.rules if engine.is_on(rule.name)]
                gear.fusions += apply_rules(graph, rules)
            joined = [fusion for engine in engines for fusion in engine.group(graph)]
            gear.fusions += [*list_loop_chains(graph), *joined]
    return save_program(program, store)
