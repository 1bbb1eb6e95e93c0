"""Stores weights in fewer bits, by a plan for each node. They are widened as they are read."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from graphkiln.pipeline.graph import edit
from graphkiln.pipeline.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, Array
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.pipeline.options.model import Options
from graphkiln.store import Store

_STORAGE = {"fp16": FLOAT16, "bf16": BFLOAT16, "int8": INT8}
_OPSET = 13  # The first with bfloat16 and with scales along an axis.
_LEAST_ELEMENTS = 64
_ROWS_AT_ONCE = 1 << 22  # Elements, which bounds the temporaries.

# The mixed modes narrow the white list and spare the black one. Others follow their predecessor.
_WHITE_LIST = frozenset(["Conv", "ConvTranspose", "Gemm", "MatMul"])
_BLACK_LIST = frozenset(
    ["Exp", "LayerNormalization", "Log", "LogSoftmax", "Pow", "ReduceMean", "ReduceSum", "Softmax"]
)


@dataclass(frozen=True)
class Use:
    """A node's reading of a weight that can be narrowed."""

    node: Node
    position: int
    stored: Weight
    axis: int  # Of `stored`: int8 has one scale for each index on it.
    transposed: bool  # The node reads the matrix `stored` through a Transpose.

    @property
    def name(self) -> str:
        return (self.node.sources or [self.node.name])[0]


def weight_uses(graph: Graph) -> Iterator[Use]:
    """Yield the uses among a linked graph's own nodes."""
    for node in graph.nodes:
        place = None if node.domain or node.unsupported else _weight_place(node)
        value = place and node.optional_input(place[0])
        if not place or not value or value.dtype is not FLOAT32 or value.rank < 2:
            continue
        maker = value.producer
        flipped = maker and maker.op == "Transpose" and maker.attributes.get("perm") != [0, 1]
        stored = (
            maker.input(0).constant if maker and flipped and value.rank == 2 else value.constant
        )
        if stored and stored.size >= _LEAST_ELEMENTS:
            axis, transposed = place[1] % value.rank, value.constant is None
            yield Use(node, place[0], stored, 1 - axis if transposed else axis, transposed)


def _weight_place(node: Node) -> tuple[int, int] | None:
    match node.op:
        case "Conv":
            return 1, 0
        case "ConvTranspose":
            return 1, 1
        case "MatMul":
            return 1, -1
        case "Gemm":
            return 1, 0 if node.attributes.get("transB") else 1
        case "Gather" if node.attributes.get("axis", 0) == 0:
            return 0, 0
    return None


def plan_precisions(graph: Graph, options: Options) -> dict[Node, str]:
    """Choose by node name, then by op, then by the mode."""
    narrow = options.precision.removeprefix("mixed_")
    plan: dict[Node, str] = {}
    for node in graph.all_nodes():
        usual = narrow
        if options.precision != narrow and node.op not in _WHITE_LIST:
            usual = "fp32" if node.op in _BLACK_LIST else "follow"
        named = (options.node_precisions[s] for s in node.sources if s in options.node_precisions)
        plan[node] = next(named, options.op_precisions.get(node.op, usual))
        if plan[node] == "follow":
            makers = (value.producer for value in node.reads if not value.is_weight)
            plan[node] = next((plan.get(maker, "fp32") for maker in makers if maker), "fp32")
        pins = {options.pin.get(source) for source in node.sources}
        if "framework" in pins or "native" in options.exclude_engines:
            plan[node] = "fp32"  # The framework gets the source's own nodes and weights.
    return plan


def narrowed(array: Array, precision: str, axis: int) -> tuple[Array, Array | None] | None:
    """Return the narrow elements and int8's scales, or None if the type cannot hold them."""
    others = tuple(a for a in range(array.ndim) if a != axis)
    largest = np.maximum(
        array.max(axis=others, keepdims=True), -array.min(axis=others, keepdims=True)
    )
    dtype = _STORAGE[precision]
    if not largest.max() <= (FLOAT32 if dtype is INT8 else dtype).limits[1]:
        return None
    if dtype is not INT8:
        return array.astype(dtype.numpy, order="C"), None
    scales = np.where(largest > 1e-30, largest / np.float32(127), np.float32(1))
    elements, spread = np.empty(array.shape, np.int8), np.broadcast_to(scales, array.shape)
    step = max(_ROWS_AT_ONCE * len(array) // array.size, 1)
    for rows in (slice(start, start + step) for start in range(0, len(array), step)):
        elements[rows] = np.rint(array[rows] / spread[rows])
    return elements, scales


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

    def narrow(self, root: Graph) -> None:
        """Rewrite a swept graph. The new nodes have yet to be inferred, and must not be folded."""
        edit.link(root)
        plan = plan_precisions(root, self._options)
        for graph in root.all_graphs():
            replaced: dict[Node, list[Node]] = {}
            for use in list(weight_uses(graph)):
                self._outcomes[use.name] = precision = plan[use.node]
                if precision == "fp32":
                    continue
                if narrow := self._narrow_weight(use, precision):
                    replaced[use.node] = self._rewrite(use, narrow)
                else:
                    self._outcomes[use.name] = "unfit"
            graph.nodes = [new for node in graph.nodes for new in replaced.get(node, [node])]

    def notes(self) -> list[str]:
        counts = Counter(self._outcomes.values())
        done = ", ".join(
            f"{counts[kind]} in {kind}" for kind in (*_STORAGE, "fp32") if counts[kind]
        )
        notes = [f"Nodes with weights: {done}." if done else "No node has weights to narrow."]
        if products := len(self._options.activation_ranges.keys() & self._outcomes.keys()):
            notes.append(f"{products} matrix products are calibrated.")
        for outcome, why in {"fp32": "Kept in fp32", "unfit": "Too large to narrow"}.items():
            if names := [name for name, found in self._outcomes.items() if found == outcome]:
                notes.append(f"{why}: {', '.join(names)}.")
        asked = self._options.node_precisions.items()
        if idle := [name for name, kind in asked if kind != "fp32" and name not in self._outcomes]:
            notes.append(f"node_precisions has no effect without weights: {', '.join(idle)}.")
        return notes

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
            return _narrow_gather(node, narrow)
        bounds = self._options.activation_ranges.get(use.name)
        if bounds and narrow.scales and can_quantise_input(use):
            return _integer_product(use, narrow, bounds, self._store)
        wide = Value(f"{node.name}~wide")
        if narrow.scales:
            scales = replace(narrow.scales, shape=(narrow.scales.size,))
            operands: list[Value | None] = [
                narrow.elements,
                Value.holding(f"{node.name}~scales", scales),
            ]
            nodes = [standard_node("DequantizeLinear", operands, wide, axis=use.axis)]
        else:
            nodes = [standard_node("Cast", [narrow.elements], wide, to=FLOAT32.code)]
        if use.transposed:
            nodes.append(
                standard_node("Transpose", [wide], Value(f"{node.name}~turned"), perm=[1, 0])
            )
        node.inputs[use.position] = nodes[-1].output
        return [*nodes, node]


def _narrow_gather(node: Node, narrow: _Narrow) -> list[Node]:
    """Widen the rows that are picked, not the table."""
    result, rows = node.output, Value(f"{node.name}~rows")
    node.inputs[0], node.outputs, node.version = narrow.elements, [rows], max(node.version, _OPSET)
    if narrow.scales is None:
        return [node, standard_node("Cast", [rows], result, to=FLOAT32.code)]
    table = Value.holding(f"{node.name}~scales", narrow.scales)
    wide, scales = Value(f"{node.name}~wide"), Value(f"{node.name}~row_scales")
    return [
        node,
        standard_node("Gather", [table, node.input(1)], scales),
        standard_node("Cast", [rows], wide, to=FLOAT32.code),
        standard_node("Mul", [wide, scales], result),
    ]


def can_quantise_input(use: Use) -> bool:
    """Whether the node is a plain product with a matrix, which integers can compute."""
    usual = {"alpha": 1, "beta": 1, "transA": 0}
    plain = all(use.node.attributes.get(name, value) == value for name, value in usual.items())
    return use.node.op in ("MatMul", "Gemm") and len(use.stored.shape) == 2 and plain


def input_quantisation(bounds: tuple[float, float]) -> tuple[np.float32, np.uint8]:
    """Return the scale and the zero point that spread a range, and 0, over a byte."""
    low, high = min(bounds[0], 0), max(bounds[1], 0)
    scale = np.float32((high - low) / 255 or 1)
    return scale, np.uint8(round(-low / float(scale)))


def _integer_product(
    use: Use, narrow: _Narrow, bounds: tuple[float, float], store: Store
) -> list[Node]:
    node, (scale, zero) = use.node, input_quantisation(bounds)
    assert narrow.elements.constant and narrow.scales

    def value(role: str, array: object = None) -> Value:
        name = f"{node.name}~{role}"
        return (
            Value(name)
            if array is None
            else Value.holding(name, Weight.of(np.asarray(array), store))
        )

    matrix = narrow.elements if use.axis else value("matrix", narrow.elements.constant.array().T)
    bias = node.optional_input(2)
    point, small, sums, floats = value("zero", zero), value("bytes"), value("sums"), value("floats")
    scaled = value("scaled") if bias else node.output
    nodes = [
        standard_node("QuantizeLinear", [node.input(0), value("step", scale), point], small),
        standard_node("MatMulInteger", [small, matrix, point], sums),
        standard_node("Cast", [sums], floats, to=FLOAT32.code),
        standard_node(
            "Mul", [floats, value("factors", narrow.scales.array().ravel() * scale)], scaled
        ),
        *([standard_node("Add", [scaled, bias], node.output)] if bias else []),
    ]
    nodes[1].sources = node.sources
    return nodes


def standard_node(op: str, inputs: list[Value | None], result: Value, **attributes: object) -> Node:
    return Node(op, inputs, [result], attributes, f"{result.name}~{op}", "", _OPSET)
