"""The fusion stage: each engine's rules, and then its grouping of the nodes that are left."""

from collections.abc import Sequence

from graphkiln.pipeline.codegen.ir import Invalid
from graphkiln.pipeline.engines.loop_chains import list_loop_chains
from graphkiln.pipeline.engines.rule import Fuse, Refuse, Rewrite, Rule, is_op
from graphkiln.pipeline.engines.table import Engines
from graphkiln.pipeline.formats.table import find_format
from graphkiln.pipeline.graph import dims, edit
from graphkiln.pipeline.graph.bugs import working_on
from graphkiln.pipeline.graph.codec import load_program, save_program
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.graph.reach import reach
from graphkiln.pipeline.inference.lowering import try_lowering
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.description import Fusion
from graphkiln.store import Entry, Key, Store


def fuse(previous: Key, options: Options, store: Store) -> Entry:
    program = load_program(previous, store)
    engines = Engines(find_format(program.format).open_framework(options), options, store)
    for gear in program.gears:
        for graph in list(engines.compiled_graphs(gear.graph)):
            for engine in engines:
                rules = [rule for rule in engine.rules if engine.is_on(rule.name)]
                gear.fusions += _apply_rules(graph, rules)
            joined = [fusion for engine in engines for fusion in engine.group(graph)]
            gear.fusions += [*list_loop_chains(graph), *joined]
    return save_program(program, store)


def _apply_rules(graph: Graph, rules: Sequence[Rule]) -> list[Fusion]:
    """Apply each rule in turn to a whole linked graph. Return what fired and what did not."""
    log: list[Fusion] = []
    for rule in rules:
        editor = _Editor(graph)
        roots = [n for n in graph.nodes if is_op(n, *rule.roots)]
        for node in roots:
            with working_on(node):
                decision = rule.decide(node) if node not in editor.removed else None
                outcome = editor.apply(decision, node) if decision else None
            if isinstance(outcome, Refuse):
                log.append(Fusion(rule.name, node.sources, outcome.reason))
            elif outcome is not None:
                log.append(Fusion(rule.name, outcome.sources))
                if isinstance(decision, Rewrite):
                    roots += [n for n in decision.nodes if is_op(n, *rule.roots)]
        editor.commit()
    return log


class _Editor:
    """Checks each proposal, edits the graph, and carries provenance over."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._added: list[Node] = []
        self.removed: set[Node] = set()

    def apply(self, plan: Fuse | Rewrite | Refuse, root: Node) -> Node | Refuse:
        """Return the last of the new nodes."""
        if isinstance(plan, Refuse):
            return plan
        if isinstance(plan, Fuse):
            node = plan.operator.as_node(list(plan.outputs or plan.covers[-1].results))
            plan = Rewrite([node], plan.covers)
        outputs = [value for node in plan.nodes for value in node.results if value.producer]
        replaced = list(dict.fromkeys(value.producer for value in outputs if value.producer))
        sources = tuple(dict.fromkeys(name for old in plan.covers for name in old.sources))
        marks = [old.arithmetic for old in plan.covers if old.arithmetic is not None]
        for number, node in enumerate(plan.nodes):
            node.name = f"{replaced[-1].name}~{node.op}{number or ''}"
            node.engine, node.sources = root.engine, sources
            node.arithmetic = min(marks, default=None)
        if reason := self._objection(plan, outputs, replaced):
            return Refuse(reason)
        if reason := next(filter(None, map(_mismatch, plan.nodes)), None):
            return Refuse(reason)
        self._add(plan.nodes, max(self._positions[old] for old in replaced))
        gone = self._remove(replaced)
        # The new nodes' lowerings check what they read at run time themselves.
        checks = (check for old in gone for check in old.checks)
        last = plan.nodes[-1]
        last.checks = tuple(dict.fromkeys(c for c in checks if not _uses_binds(c[:1], replaced)))
        return last

    def _add(self, nodes: Sequence[Node], position: int) -> None:
        self._added += nodes
        for node in nodes:
            self._positions[node] = position
            for value in node.reads:
                value.readers.append(node)
            for value in node.results:
                value.producer = node

    def commit(self) -> None:
        if self._added:
            kept = (n for n in (*self._graph.nodes, *self._added) if n not in self.removed)
            self._graph.nodes = sorted(kept, key=self._positions.__getitem__)
            edit.sort(self._graph)

    def _objection(self, plan: Rewrite, outputs: list[Value], replaced: list[Node]) -> str | None:
        new, covers = plan.nodes[-1], plan.covers
        if any(node not in self._positions for node in covers):
            return "its nodes lie on both sides of a branch or a loop"
        if any(node.engine != new.engine for node in covers):
            return "its nodes are placed on different engines"
        sizes = [size for value in outputs for size in (*value.shape, *(value.elements or ()))]
        if _uses_binds(sizes, replaced):
            return "its result's shape is found at run time"
        others = (value for node in replaced for value in node.results if value not in outputs)
        if any(value.readers or value.is_output for value in others):
            return "another output of its nodes is needed"
        if len(replaced) > 1 and self._depends(new, replaced):
            return "one of its inputs depends on one of its outputs"
        return None

    def _depends(self, new: Node, nodes: list[Node]) -> bool:
        earliest = min(self._positions[node] for node in nodes)

        def makers(node: Node) -> list[Node]:
            producers = filter(None, (value.producer for value in node.reads))
            return [maker for maker in producers if self._positions.get(maker, -1) >= earliest]

        return not set(nodes).isdisjoint(reach([new], makers))

    def _remove(self, nodes: list[Node]) -> list[Node]:
        """Remove nodes, and those that only they needed. One that finds sizes must stay."""
        gone = list(nodes)
        self.removed.update(nodes)
        for node in gone:
            for value in node.reads:
                value.readers.remove(node)
                maker = value.producer
                if maker in self._positions and maker not in self.removed and _is_idle(maker):
                    self.removed.add(maker)
                    gone.append(maker)
        return gone


def _uses_binds(sizes: Sequence[object], nodes: Sequence[Node]) -> bool:
    bound = {symbol for node in nodes for symbol in node.binds}
    return bool(bound) and not bound.isdisjoint(dims.symbols_in(sizes))


def _is_idle(node: Node) -> bool:
    return not (node.binds or any(value.readers or value.is_output for value in node.results))


def _mismatch(node: Node) -> str | None:
    """Lower the new node, which may decline, and see that it makes what it replaces."""
    try:
        lowered = try_lowering(node, lambda graph: None)
    except Invalid as reason:
        return str(reason)
    if isinstance(lowered, str):
        return lowered
    for value, tensor in zip(node.results, lowered.outputs, strict=True):
        if tensor is None or (tensor.dtype, tensor.shape) != (value.dtype, value.shape):
            return f"it would make {tensor}, not {value.dtype}{list(value.shape)}"
    return None
