"""One pass over the nodes that infers shapes and simplifies, as each helps the other.

It folds constants, drops no-ops and repeated work, and replaces an If whose condition is constant.
"""

from collections import Counter
from collections.abc import Hashable

from graphkiln.pipeline.codegen.ir import Invalid
from graphkiln.pipeline.graph import edit
from graphkiln.pipeline.graph.bugs import CompilerBug, working_on
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.graph.randomness import RANDOM_OPS
from graphkiln.pipeline.inference.folding import fold, note_knowledge, unchanged_input
from graphkiln.pipeline.inference.framework import Inferrer
from graphkiln.pipeline.inference.lowering import Lowered, adopt_type, invalid_node, try_lowering
from graphkiln.pipeline.inference.sequences import Sequences
from graphkiln.pipeline.inference.widening import Widening
from graphkiln.pipeline.request.options import Options
from graphkiln.store import Store

_CONVOLUTIONS = ("Conv", "ConvTranspose")


def sweep(graph: Graph, framework: Inferrer, options: Options, store: Store) -> None:
    """Type every value of a graph whose inputs have their types, and prune it."""
    _Sweep(graph, framework, options, store).run()


class _Sweep:
    def __init__(self, graph: Graph, framework: Inferrer, options: Options, store: Store) -> None:
        self._graph, self._framework, self._options, self._store = graph, framework, options, store
        self._replacements: dict[Value, Value] = {}
        self._seen: dict[Hashable, Node] = {}
        self._readings: Counter[Value] = Counter()
        self._sequences = Sequences()
        self._widening = Widening()
        self._makers: dict[Value, Node] = {}
        self._filters: set[Value | None] = set()

    def run(self) -> None:
        graph = self._graph
        edit.prune(graph)
        self._readings.update([*(v for node in graph.nodes for v in node.reads), *graph.outputs])
        self._filters = {n.optional_input(1) for n in graph.nodes if n.op in _CONVOLUTIONS}
        waiting, graph.nodes = graph.nodes[::-1], []
        while waiting:
            node = waiting.pop()
            edit.replace_reads(node, self._replacements)
            with working_on(node):
                try:
                    waiting += self._visit(node)[::-1]
                except CompilerBug:  # Lowerings may count on what a framework's schema demands.
                    if reason := self._framework.objection(node):
                        raise invalid_node(node, reason) from None
                    raise
        graph.outputs = [self._replacements.get(value, value) for value in graph.outputs]
        edit.prune(graph)

    def _visit(self, node: Node) -> list[Node]:
        """Add a node to the graph or drop it, or else return plainer ones to take its place."""
        for rewrite in (self._taken_branch, self._sequences.rewrite, self._translated):
            if (parts := rewrite(node)) is not None:
                return parts
        if not self._repeats_earlier(node):
            self._infer(node)
            self._makers.update(dict.fromkeys(node.results, node))
            self._graph.nodes.append(node)
        return []

    def _translated(self, node: Node) -> list[Node] | None:
        parts = self._framework.translate(node, self._makers, self._sweep_subgraph)
        if parts is None and self._framework.keeps_float32:
            parts = self._widening.rewrite(node)
        if parts is not None:
            self._readings.subtract(node.reads)
            self._readings.update(value for part in parts for value in part.reads)
        return parts

    def _infer(self, node: Node) -> None:
        try:
            lowered = node.unsupported or try_lowering(node, self._sweep_subgraph)
        except Invalid as reason:
            raise invalid_node(node, reason) from None
        if isinstance(lowered, str):
            node.unsupported, node.checks, node.binds, node.only_loops = lowered, (), (), False
            self._framework.infer(node)
        else:
            self._simplify(node, lowered)

    def _simplify(self, node: Node, lowered: Lowered) -> None:
        freed = sum(v.constant.nbytes for v in node.reads if v.constant and self._readings[v] == 1)
        # However few they are, filters stay quantized, so that their convolution can run on bytes.
        keeps_codes = node.op == "DequantizeLinear" and not self._filters.isdisjoint(node.results)
        folding = self._options.constant_folding and not keeps_codes
        for value, result in zip(node.outputs, lowered.outputs, strict=True):
            if value is None or result is None:
                continue
            adopt_type(value, result)
            if not node.checks and (same := unchanged_input(node, lowered, result)):
                self._readings[same] -= 1
                self._replace(value, same)
            elif folding and (weight := fold(node, result, freed, self._store)):
                self._replace(value, Value.holding(value.name, weight))
            else:
                note_knowledge(node, lowered, value, result)

    def _replace(self, old: Value, new: Value) -> None:
        self._replacements[old] = new
        self._readings[new] += self._readings[old]
        self._widening.note_replacement(old, new)

    def _sweep_subgraph(self, graph: Graph) -> None:
        sweep(graph, self._framework, self._options, self._store)

    def _taken_branch(self, node: Node) -> list[Node] | None:
        if (node.domain, node.op) != ("", "If") or not self._options.dead_code_elimination:
            return None
        condition = next((value.constant for value in node.inputs if value), None)
        if not condition or condition.size != 1:
            return None
        branch = node.attributes.get("then_branch" if condition.array().item() else "else_branch")
        if not isinstance(branch, Graph) or len(branch.outputs) != len(node.outputs):
            return None
        return branch.nodes + [
            Node(
                "Identity", [inner], [outer], {}, f"{node.name}~{n}", "", node.version, node.sources
            )
            for n, (inner, outer) in enumerate(zip(branch.outputs, node.outputs, strict=True))
            if outer is not None
        ]

    def _repeats_earlier(self, node: Node) -> bool:
        if node.op in RANDOM_OPS or node.subgraphs or self._widening.is_rounding(node):
            return False
        inputs = tuple(value and (value.constant or value) for value in node.inputs)
        attributes = tuple(sorted((k, _frozen(v)) for k, v in node.attributes.items()))
        wanted = tuple(value is not None for value in node.outputs)
        key = (node.domain, node.op, node.version, inputs, attributes, wanted)
        earlier = self._seen.setdefault(key, node)
        # What a framework runs may be random or have state, and its results pass by name.
        if earlier is node or earlier.unsupported or node.unsupported:
            return False
        for old, new in zip(node.results, earlier.results, strict=True):
            self._replace(old, self._replacements.get(new, new))
        earlier.sources += node.sources
        return True


def _frozen(attribute: Hashable | list[Hashable]) -> Hashable:
    # As text, 0.0 and -0.0 differ.
    return repr(attribute) if isinstance(attribute, list | float) else attribute
