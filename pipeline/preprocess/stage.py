"""The preprocess stage, from a captured source to a typed and simplified graph for each gear."""

import re
from collections.abc import Callable

from graphkiln.pipeline.formats.sources import load_source
from graphkiln.pipeline.formats.table import find_format, read_signature
from graphkiln.pipeline.graph import edit
from graphkiln.pipeline.graph.codec import save_program
from graphkiln.pipeline.graph.model import GearGraph, Graph, Program, Value
from graphkiln.pipeline.graph.randomness import draws
from graphkiln.pipeline.inference.sweep import sweep
from graphkiln.pipeline.options.stage import random_faults
from graphkiln.pipeline.preprocess.boundary import apply_interface, convert_inputs, convert_outputs
from graphkiln.pipeline.preprocess.codes import code_maps, code_strings
from graphkiln.pipeline.preprocess.debugging import check_overflow, expose_dumps
from graphkiln.pipeline.preprocess.loose_gears import is_worth_keeping, loosen
from graphkiln.pipeline.preprocess.narrowing import Narrower
from graphkiln.pipeline.preprocess.unread_rows import skip_unread_rows
from graphkiln.pipeline.request.boundary import images_of, input_types_of, output_types_of
from graphkiln.pipeline.request.faults import refuse, suggest
from graphkiln.pipeline.request.names import chosen_outputs
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.shapes import GearShapes, resolve_gears
from graphkiln.store import Entry, Key, Store

_HEAVY_OPS = re.compile("MatMul|Gemm|Conv|Einsum|Attention")


def preprocess(
    previous: Key,
    options: Options,
    store: Store,
    amend: Callable[[GearGraph], None] = lambda gear: None,
) -> Entry:
    """`amend` may edit each gear once it is typed, and before it is narrowed."""
    source = load_source(previous, store)
    signature = read_signature(source, store, options)
    outputs = chosen_outputs(signature, options) if options.outputs else []
    imported = find_format(source.format).import_graph(source, store, options)
    program = Program(source.sha256, source.format, [], [*signature.notes], signature.metadata)
    framework = find_format(program.format).open_framework(options)
    narrower = Narrower(options, store)
    unfolding = options.model_copy(update={"constant_folding": False})
    ops: set[str] = set()

    def prepare(graph: Graph, shapes: GearShapes) -> GearGraph:
        gear = apply_interface(graph, shapes, outputs)
        convert_inputs(gear, images_of(signature, options), input_types_of(signature, options))
        convert_outputs(gear, output_types_of(signature, options))
        code_strings(gear, shapes, options)
        _mark_kernel_inputs(gear.graph)
        sweep(gear.graph, framework, options, store)
        code_maps(gear, options)
        ops.update(node.op for node in gear.graph.all_nodes())
        if options.deterministic:
            refuse(random_faults(node.name for node in gear.graph.all_nodes() if draws(node)))
        if options.dump:
            program.notes += expose_dumps(gear, options)
        if options.check_overflow:
            check_overflow(gear.graph)
        amend(gear)
        if options.narrow_storages:
            narrower.narrow(gear.graph)
        if options.check_overflow or options.narrow_storages:  # Folding would widen weights again.
            sweep(gear.graph, framework, unfolding, store)
        if options.dead_code_elimination and skip_unread_rows(gear.graph, store):
            sweep(gear.graph, framework, unfolding, store)
        return gear

    gears = resolve_gears(signature, options)
    loosened = [loosen(shapes, options) for shapes in gears]
    shared = len(gears) > 1 or any(loosened)
    tight = [prepare(edit.clone(imported) if shared else imported, shapes) for shapes in gears]
    program.notes += narrower.notes() if options.narrow_storages else []
    program.gears += tight
    for gear, shapes in zip(tight, loosened, strict=True):
        if shapes and is_worth_keeping(loose := prepare(edit.clone(imported), shapes), gear):
            program.gears.append(loose)
    program.notes += [_idle_precision(op, ops) for op in options.op_precisions if op not in ops]
    program.notes = list(dict.fromkeys(program.notes))
    return save_program(program, store)


def _mark_kernel_inputs(graph: Graph) -> None:
    """Set `feeds_kernel` in the main graph. Shapes that no kernel depends on need not be simple."""
    feeding: set[Value] = set()
    for node in reversed(graph.nodes):
        node.feeds_kernel = not feeding.isdisjoint(node.results)
        if node.feeds_kernel or node.subgraphs or _HEAVY_OPS.search(node.op):
            feeding.update(node.reads)


def _idle_precision(op: str, present: set[str]) -> str:
    """A note and no fault, since one list of operators serves many models."""
    note = f"op_precisions.{op} has no effect: the simplified model has no such operator."
    return f"{note} {suggest(op, present)}".rstrip()
