"""Which weights can be stored in fewer bits, the plan for each node, and how numbers round."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from graphkiln.pipeline.engines.pins import left_to_framework
from graphkiln.pipeline.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, Array
from graphkiln.pipeline.graph.model import Arithmetic, Graph, Node, Value
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.description import NATIVE

STORAGE = {"fp16": FLOAT16, "bf16": BFLOAT16, "int8": INT8}
ARITHMETIC = {"bf16x3": Arithmetic.BF16X3, "bf16": Arithmetic.BF16}  # The others multiply in fp32.
_LEAST_ELEMENTS = 64
_ROWS_AT_ONCE = 1 << 22  # Elements, which bounds the temporaries.

# The mixed modes narrow the products and spare the black one. Others follow their predecessor.
_PRODUCTS = frozenset(
    [
        *("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "FusedMatMul", "TransposeMatMul"),
        *("Attention", "MultiHeadAttention", "GroupQueryAttention"),
    ]
)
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

    @property
    def groups(self) -> int:
        groups: int = self.node.attributes.get("group", 1)
        return groups

    @property
    def channels(self) -> int:
        """Of the input of a product or a convolution."""
        return self.groups * self.stored.shape[1 - self.axis]

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.channels

    def matrix(self) -> Array:
        """Return a product's weights as `[depth, columns]`."""
        return self.stored.array() if self.axis else self.stored.array().T

    def by_channel(self) -> Array:
        """Return a product's or a convolution's weights as `[group, filter, channel, tap]`."""
        filters = np.moveaxis(self.stored.array(), self.axis, 0)
        return filters.reshape(self.groups, len(filters) // self.groups, filters.shape[1], -1)


def weight_uses(graph: Graph) -> Iterator[Use]:
    """Yield the uses among a linked graph's own nodes."""
    for node in graph.nodes:
        place = None if node.domain or node.unsupported else _weight_place(node)
        value = place and node.optional_input(place[0])
        if not place or not value or value.dtype is not FLOAT32 or value.rank < 2:
            continue
        stored = value.constant or _before_transposing(value)
        if stored and stored.size >= _LEAST_ELEMENTS:
            axis, transposed = place[1] % value.rank, value.constant is None
            yield Use(node, place[0], stored, 1 - axis if transposed else axis, transposed)


def _before_transposing(matrix: Value) -> Weight | None:
    maker = matrix.producer
    if maker is None or (maker.domain, maker.op, matrix.rank) != ("", "Transpose", 2):
        return None
    return maker.input(0).constant if maker.attributes.get("perm") != [0, 1] else None


def _weight_place(node: Node) -> tuple[int, int] | None:
    """Return which input is the weight, and the axis that its scales would go along."""
    if node.op == "Gemm":
        return 1, 0 if node.attributes.get("transB") else 1
    if node.op == "Gather" and node.attributes.get("axis", 0) == 0:
        return 0, 0
    return {"Conv": (1, 0), "ConvTranspose": (1, 1), "MatMul": (1, -1)}.get(node.op)


def plan_precisions(graph: Graph, options: Options) -> dict[Node, str]:
    """Choose by node name, then by op, then by the mode."""
    mode = "fp32" if options.precision == "auto" else options.precision  # Its plan names the nodes.
    narrow = mode.removeprefix("mixed_")
    spared = set(framework_nodes(graph, options))
    plan: dict[Node, str] = {}
    for node in graph.all_nodes():
        usual = narrow
        if mode != narrow and node.op not in _PRODUCTS:
            usual = "fp32" if node.op in _BLACK_LIST else "follow"
        named = (options.node_precisions[s] for s in node.sources if s in options.node_precisions)
        plan[node] = next(named, options.op_precisions.get(node.op, usual))
        if plan[node] == "follow":
            makers = (value.producer for value in node.reads if not value.is_weight)
            plan[node] = next((plan.get(maker, "fp32") for maker in makers if maker), "fp32")
        if node in spared:
            plan[node] = "fp32"
    return plan


def mark_arithmetic(plan: dict[Node, str]) -> None:
    """Give each product, with weights or without, the arithmetic that its precision permits."""
    for node, precision in plan.items():
        if node.op in _PRODUCTS:
            node.arithmetic = ARITHMETIC.get(precision, Arithmetic.FP32)


def framework_nodes(graph: Graph, options: Options) -> Iterator[Node]:
    """The framework gets the source's own nodes and weights, and with a node, its subgraphs."""
    for node in graph.all_nodes():
        # No pin covers the Casts that narrowing adds, so an exclusion spares every node.
        if barred := left_to_framework(node, options) or NATIVE in options.exclude_engines:
            yield node
        if barred or node.unsupported:
            yield from (inner for subgraph in node.subgraphs for inner in subgraph.all_nodes())


def fits(array: Array, precision: str) -> bool:
    """Whether a precision can hold the weights. With its scales, int8 holds any that are finite."""
    limit = (FLOAT32 if precision == "int8" else STORAGE[precision]).limits[1]
    return bool(np.maximum(array.max(), -array.min()) <= limit)


def narrowed(array: Array, precision: str, axis: int) -> tuple[Array, Array | None] | None:
    """Return the narrow elements and int8's scales, or None if the type cannot hold them."""
    if not fits(array, precision):
        return None
    if precision == "int8":
        return quantized(array, axis)
    return array.astype(STORAGE[precision].numpy, order="C"), None


def quantized(array: Array, axis: int, most: int = 127) -> tuple[Array, Array]:
    """Return codes up to `most`, and scales of the same rank, one for each index on an axis."""
    others = tuple(a for a in range(array.ndim) if a != axis)
    largest = np.maximum(
        array.max(axis=others, keepdims=True), -array.min(axis=others, keepdims=True)
    )
    scales = np.where(largest > 1e-30, largest / np.float32(most), np.float32(1))
    elements, spread = np.empty(array.shape, np.int8), np.broadcast_to(scales, array.shape)
    height = max(_ROWS_AT_ONCE * len(array) // array.size, 1)
    for rows in (slice(start, start + height) for start in range(0, len(array), height)):
        elements[rows] = np.rint(array[rows] / spread[rows])
    return elements, scales


def can_quantize_input(use: Use) -> bool:
    """Whether the node is a plain product with a matrix, or a convolution with a constant bias."""
    node = use.node
    if node.op == "Conv":
        return all(value.constant for value in node.reads[1:])
    usual = {"alpha": 1, "beta": 1, "transA": 0}
    plain = all(node.attributes.get(name, value) == value for name, value in usual.items())
    return node.op in ("MatMul", "Gemm") and len(use.stored.shape) == 2 and plain
