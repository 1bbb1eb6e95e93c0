"""Rewrites a graph by its precision plan: weights are stored narrow, and widened when read."""

from collections import Counter
from dataclasses import dataclass, replace

from graphkiln.pipeline.graph import edit
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.graph.model import Arithmetic, Graph, Node, Value
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.pipeline.preprocess.building import OPSET, standard_node
from graphkiln.pipeline.preprocess.integer_convolutions import quantize_convolutions
from graphkiln.pipeline.preprocess.integer_products import with_one_scale, with_row_scales
from graphkiln.pipeline.preprocess.precision import (
    STORAGE,
    Use,
    can_quantize_input,
    fits,
    framework_nodes,
    mark_arithmetic,
    narrowed,
    plan_precisions,
    weight_uses,
)
from graphkiln.pipeline.preprocess.ranges import Range
from graphkiln.pipeline.request.options import ActivationRange, Options
from graphkiln.store import Store


@dataclass(frozen=True)
class _Narrow:
    elements: Value
    scales: Weight | None  # Of the same rank.


class Narrower:
    """Narrows the gears of one model, which share their narrow weights."""

    def __init__(self, options: Options, store: Store) -> None:
        self._options, self._store = options, store
        self._made: dict[tuple[Weight, int | None, str], _Narrow | None] = {}
        self._outcomes: dict[str, str] = {}  # By node name.
        self._calibrated: set[str] = set()
        self._marked: set[str] = set()

    def narrow(self, root: Graph) -> None:
        """Rewrite a swept graph. The new nodes have yet to be inferred, and must not be folded."""
        edit.link(root)
        plan = plan_precisions(root, self._options)
        mark_arithmetic(plan)
        self._marked.update(name for node in plan if node.arithmetic for name in node.sources)
        most = 63 if self._options.reduce_range else 127
        spared = set(framework_nodes(root, self._options))
        for graph in root.all_graphs():
            replaced: dict[Node, list[Node]] = {}
            convolutions: dict[Use, Range] = {}
            for use in list(weight_uses(graph)):
                self._outcomes[use.name] = precision = plan[use.node]
                if precision not in STORAGE:
                    continue
                if entry := self._range_entry(use, precision):
                    self._calibrated.add(use.name)
                    known = Range.read(entry, use.channels, use.name)
                    if use.node.op == "Conv":
                        convolutions[use] = known
                    elif entry[2:]:
                        replaced[use.node] = with_row_scales(use, known, most, self._store, spared)
                    else:
                        replaced[use.node] = with_one_scale(use, known, most, self._store)
                elif narrow := self._narrow_weight(use, precision):
                    replaced[use.node] = self._rewrite(use, narrow)
                else:
                    self._outcomes[use.name] = "unfit"
                    use.node.arithmetic = use.node.arithmetic and Arithmetic.FP32
            graph.nodes = [new for node in graph.nodes for new in replaced.get(node, [node])]
            if convolutions:
                edit.link(root)
                quantize_convolutions(graph, convolutions, most, self._store, spared)

    def notes(self) -> list[str]:
        counts = Counter(self._outcomes.values())
        kinds = (*STORAGE, "bf16x3", "fp32")
        done = ", ".join(f"{counts[kind]} in {kind}" for kind in kinds if counts[kind])
        notes = [f"Nodes with weights: {done}." if done else "No node has weights to narrow."]
        if self._calibrated:
            notes.append(f"Calibrated convolutions and matrix products: {len(self._calibrated)}.")
        elif self._options.reduce_range:
            notes.append("reduce_range has no effect: no node is calibrated.")
        unused = [name for name in self._options.activation_ranges if name not in self._calibrated]
        if unused and not (self._options.calibrate or self._options.calibration):
            listed = ", ".join(unused)
            notes.append(f"activation_ranges has no effect outside int8 products: {listed}.")
        for outcome, why in {"fp32": "Kept in fp32", "unfit": "Too large to narrow"}.items():
            if names := [name for name, found in self._outcomes.items() if found == outcome]:
                notes.append(f"{why}: {', '.join(names)}.")
        asked, served = self._options.node_precisions.items(), {*self._outcomes, *self._marked}
        if idle := [name for name, kind in asked if kind != "fp32" and name not in served]:
            notes.append(f"node_precisions has no effect without weights: {', '.join(idle)}.")
        return notes

    def _range_entry(self, use: Use, precision: str) -> ActivationRange | None:
        """Return the range of a node's input if it is to compute in integers."""
        entry = self._options.activation_ranges.get(use.name)
        wanted = entry and precision == "int8" and can_quantize_input(use)
        return entry if wanted and fits(use.stored.array(), precision) else None

    def _narrow_weight(self, use: Use, precision: str) -> _Narrow | None:
        key = use.stored, use.axis if precision == "int8" else None, precision
        if key not in self._made:
            self._made[key] = None
            if parts := narrowed(use.stored.array(), precision, use.axis):
                elements = Value.holding(
                    f"{use.name}~{precision}", Weight.of(parts[0], self._store)
                )
                scales = None if parts[1] is None else Weight.of(parts[1], self._store)
                self._made[key] = _Narrow(elements, scales)
        return self._made[key]

    def _rewrite(self, use: Use, narrow: _Narrow) -> list[Node]:
        node = use.node
        if node.op == "Gather":
            return _narrow_gather(use, narrow)
        wide = Value(f"{node.name}~wide")
        if narrow.scales:
            scales = replace(narrow.scales, shape=(narrow.scales.size,))
            factors = Value.holding(f"{node.name}~scales", scales)
            nodes = [
                standard_node("DequantizeLinear", [narrow.elements, factors], wide, axis=use.axis)
            ]
        else:
            nodes = [standard_node("Cast", [narrow.elements], wide, to=FLOAT32.code)]
        if use.transposed:
            nodes.append(_transposition(node, wide))
        node.inputs[use.position] = nodes[-1].output
        return [*nodes, node]


def _narrow_gather(use: Use, narrow: _Narrow) -> list[Node]:
    """Widen the rows that are picked, not the table."""
    node, table = use.node, narrow.elements
    nodes = [node]
    if use.transposed:
        nodes.insert(0, _transposition(node, table))
        table = nodes[0].output
    result, rows = node.output, Value(f"{node.name}~rows")
    node.inputs[0], node.outputs, node.version = table, [rows], max(node.version, OPSET)
    if narrow.scales is None:
        return [*nodes, standard_node("Cast", [rows], result, to=FLOAT32.code)]
    column = (narrow.scales.size, *[1] * (len(narrow.scales.shape) - 1))
    by_row = Value.holding(f"{node.name}~scales", replace(narrow.scales, shape=column))
    wide, scales = Value(f"{node.name}~wide"), Value(f"{node.name}~row_scales")
    return [
        *nodes,
        standard_node("Gather", [by_row, node.input(1)], scales),
        standard_node("Cast", [rows], wide, to=FLOAT32.code),
        standard_node("Mul", [wide, scales], result),
    ]


def _transposition(reader: Node, matrix: Value) -> Node:
    return standard_node("Transpose", [matrix], Value(f"{reader.name}~turned"), perm=[1, 0])
