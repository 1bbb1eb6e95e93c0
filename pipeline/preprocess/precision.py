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
    narrow = options.precision.removeprefix("mixed_")
    spared = set(_left_to_the_framework(graph, options))
    plan: dict[Node, str] = {}
    for node in graph.all_nodes():
        usual = narrow
        if options.precision != narrow and node.op not in _PRODUCTS:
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


def _left_to_the_framework(graph: Graph, options: Options) -> Iterator[Node]:
    """The framework gets the source's own nodes and weights, and with a node, its subgraphs."""
    for node in graph.all_nodes():
        # No pin covers the Casts that narrowing adds, so an exclusion spares every node.
        if barred := left_to_framework(node, options) or NATIVE in options.exclude_engines:
            yield node
        if barred or node.unsupported:
            yield from (inner for subgraph in node.subgraphs for inner in subgraph.all_nodes())


def narrowed(array: Array, precision: str, axis: int) -> tuple[Array, Array | None] | None:
    """Return the narrow elements and int8's scales, or None if the type cannot hold them."""
    others = tuple(a for a in range(array.ndim) if a != axis)
    largest = np.maximum(
        array.max(axis=others, keepdims=True), -array.min(axis=others, keepdims=True)
    )
    dtype = STORAGE[precision]
    if not largest.max() <= (FLOAT32 if dtype is INT8 else dtype).limits[1]:
        return None
    if dtype is not INT8:
        return array.astype(dtype.numpy, order="C"), None
    scales = np.where(largest > 1e-30, largest / np.float32(127), np.float32(1))
    elements, spread = np.empty(array.shape, np.int8), np.broadcast_to(scales, array.shape)
    height = max(_ROWS_AT_ONCE * len(array) // array.size, 1)
    for rows in (slice(start, start + height) for start in range(0, len(array), height)):
        elements[rows] = np.rint(array[rows] / spread[rows])
    return elements, scales


def can_quantize_input(use: Use) -> bool:
    """Whether the node is a plain product with a matrix, which integers can compute."""
    usual = {"alpha": 1, "beta": 1, "transA": 0}
    plain = all(use.node.attributes.get(name, value) == value for name, value in usual.items())
    return use.node.op in ("MatMul", "Gemm") and len(use.stored.shape) == 2 and plain


def input_quantization(bounds: tuple[float, float]) -> tuple[np.float32, np.uint8]:
    """Return the scale and the zero point that spread a range, and 0, over a byte."""
    low, high = min(bounds[0], 0), max(bounds[1], 0)
    scale = np.float32((high - low) / 255 or 1)
    return scale, np.uint8(round(-low / float(scale)))
