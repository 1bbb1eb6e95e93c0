"""The preprocess stage, from a captured source to a typed and simplified graph for each gear."""

from graphkiln.pipeline.frameworks import open_framework
from graphkiln.pipeline.frontends import FRONTENDS, import_graph, read_signature
from graphkiln.pipeline.graph import edit
from graphkiln.pipeline.graph.codec import save_program
from graphkiln.pipeline.graph.model import Program
from graphkiln.pipeline.options.model import Options
from graphkiln.pipeline.options.outputs import chosen_outputs
from graphkiln.pipeline.options.shapes import resolve_gears
from graphkiln.pipeline.preprocess.interface import apply_interface
from graphkiln.pipeline.preprocess.sweep import sweep
from graphkiln.pipeline.sources import load_source
from graphkiln.store import Entry, Key, Store


def preprocess(previous: Key, options: Options, store: Store) -> Entry:
    source = load_source(previous, store)
    signature = read_signature(source, store, options)
    outputs = chosen_outputs(signature, options) if options.outputs else []
    imported = import_graph(source, store, options)
    program = Program(source.model, FRONTENDS[source.format].framework, [], [*signature.notes])
    framework = open_framework(program.framework, options)
    gears = resolve_gears(signature, options)
    for shapes in gears:
        gear = apply_interface(edit.clone(imported) if gears[1:] else imported, shapes, outputs)
        sweep(gear.graph, framework, options, store)
        program.gears.append(gear)
    return save_program(program, store)
