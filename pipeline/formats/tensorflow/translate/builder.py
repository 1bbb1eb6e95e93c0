"""Makes the nodes of one translation, and types each at once.

Images are NHWC in TensorFlow and NCHW here. Each translation leaves a Transpose after its result,
and the next looks through it. Only those at the model's ends are still read, and they are views.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphkiln.pipeline.codegen.ir import Invalid, Unsupported
from graphkiln.pipeline.formats.tensorflow import protos
from graphkiln.pipeline.formats.tensorflow.nodes import DOMAIN, make_node
from graphkiln.pipeline.formats.tensorflow.tensors import dtype_of
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import INT64, DType
from graphkiln.pipeline.graph.model import OWN_DOMAIN, Graph, Node, Value
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.pipeline.inference.folding import note_knowledge
from graphkiln.pipeline.inference.lowering import adopt_type, try_lowering

OPSET = 21
LIST_MAKERS = ("TensorListFromTensor", "TensorListReserve")

Operand = Value | float | Sequence[int] | None
"""A number takes the type of the first value beside it, and a list is int64."""

_SMALL_BYTES = 1 << 16


class Builder:
    def __init__(
        self, node: Node, makers: Mapping[Value, Node], sweep: Callable[[Graph], None]
    ) -> None:
        self.node, self.sweep = node, sweep
        self.nodes: list[Node] = []
        self._own: dict[Value, Node] = {}
        self._makers = ChainMap(self._own, makers)  # type: ignore[arg-type]
        self._count = 0

    def op(self, op: str, *inputs: Operand, **attributes: Any) -> Value:
        return self.several(op, 1, *inputs, **attributes)[0]

    def own(self, op: str, *inputs: Operand, **attributes: Any) -> Value:
        """Add an operator of ops/tensorflow.py."""
        return self.several(op, 1, *inputs, domain=OWN_DOMAIN, **attributes)[0]

    def several(
        self, op: str, count: int, *inputs: Operand, domain: str = "", **attributes: Any
    ) -> list[Value]:
        like = next((x.dtype for x in inputs if isinstance(x, Value)), INT64)
        operands = [self._operand(x, like) for x in inputs]
        name = self.name()
        outputs = [Value(f"{name}:{n}") for n in range(count)]
        node = Node(op, operands, [*outputs], attributes, name, domain, OPSET, self.node.sources)
        try:
            lowered = try_lowering(node, self.sweep)
        except Invalid as reason:  # By ONNX's rules. TensorFlow has the last word.
            lowered = str(reason)
        if isinstance(lowered, str):
            raise Unsupported(lowered)
        for value, tensor in zip(outputs, lowered.outputs, strict=True):
            assert tensor is not None
            adopt_type(value, tensor)
            note_knowledge(node, lowered, value, tensor)
        self.add(node)
        return outputs

    def add(self, node: Node) -> None:
        self.nodes.append(node)
        self._own.update(dict.fromkeys(node.results, node))

    def name(self) -> str:
        self._count += 1
        return f"{self.node.name}#{self._count}"

    def untranslated(
        self, op: str, inputs: Sequence[Value], output: Value, **types: DType | None
    ) -> Node:
        """Return a node of TensorFlow's, which will be translated in its turn."""
        codes = {key: {"type": protos.TYPE_CODES[str(dtype)]} for key, dtype in types.items()}
        node = make_node(self.name(), protos.NodeDef(op=op, attr=codes), inputs, [output])
        node.sources = self.node.sources
        return node

    def copy(self, value: Value, result: Value) -> Node:
        if maker := self.list_maker(value):
            return replace(maker, outputs=[result], name=self.name(), sources=self.node.sources)
        if value.dtype is None:
            node = self.untranslated("Identity", [value], result)
            return replace(node, unsupported="it passes on what only TensorFlow can hold")
        return Node("Identity", [value], [result], {}, self.name(), "", OPSET, self.node.sources)

    def maker(self, value: Value | None, *ops: str, domain: str = "") -> Node | None:
        node = self._makers.get(value) if value else None
        return node if node and node.op in ops and node.domain == domain else None

    def list_maker(self, value: Value) -> Node | None:
        return self.maker(value, *LIST_MAKERS, domain=DOMAIN)

    def constant(self, values: Any, dtype: DType | None) -> Value:
        assert dtype is not None
        return Value.holding(self.name(), Weight.of(np.asarray(values).astype(dtype.numpy)))

    def cast(self, x: Value, to: DType | int | None = INT64) -> Value:
        """`to` may be TensorFlow's number for a type."""
        dtype = dtype_of(to) if isinstance(to, int) else to
        if dtype is None:
            raise Unsupported("it makes a tensor that is not numeric")
        if x.constant and x.constant.nbytes <= _SMALL_BYTES and dtype is INT64 and not is_float(x):
            return self.constant(x.constant.array(), dtype)
        return x if x.dtype is dtype else self.op("Cast", x, to=dtype.code)

    def sizes(self, sizes: Sequence[Dim], *sources: Value) -> Value:
        """Return sizes as a vector. They must follow from the shapes of the `sources`."""
        if (known := dims.static(sizes)) is not None:
            return self.constant(known, INT64)
        return self.own("Sizes", *sources, sizes=tuple(sizes))

    def reshape(self, x: Value, shape: Sequence[Dim], *sources: Value) -> Value:
        if tuple(shape) == x.shape:
            return x
        return self.op("Reshape", x, self.sizes(shape, x, *sources), allowzero=1)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if sorted(order) != list(range(x.rank)):
            raise Unsupported(f"{list(order)} is not an order of {x.rank} axes")
        if earlier := self.maker(x, "Transpose"):
            x, order = earlier.input(0), [earlier.attributes["perm"][axis] for axis in order]
        return x if list(order) == sorted(order) else self.op("Transpose", x, perm=list(order))

    def channels_first(self, x: Value) -> Value:
        return self.transpose(x, to_first(x.rank))

    def channels_last(self, x: Value) -> Value:
        return self.transpose(x, to_last(x.rank))

    def is_planar(self, x: Value) -> bool:
        """Tell whether a value is an image that has been made with its channels first."""
        maker = self.maker(x, "Transpose")
        return x.rank > 3 and maker is not None and maker.attributes["perm"] == to_last(x.rank)

    def all_channels_first(self, operands: Sequence[Value]) -> list[Value] | None:
        """Return operands that broadcast with their channels first, if one has been made so."""
        rank = max(x.rank for x in operands)
        if not any(x.rank == rank and self.is_planar(x) for x in operands):
            return None
        return [self._aligned(x, rank) for x in operands]

    def _aligned(self, x: Value, rank: int) -> Value:
        if x.rank < rank and all(size == 1 for size in x.shape):
            return x
        if x.constant and x.constant.nbytes <= _SMALL_BYTES:
            array = x.constant.array().reshape((1,) * (rank - x.rank) + x.constant.shape)
            return self.constant(array.transpose(to_first(rank)), x.dtype)
        return self.channels_first(self.reshape(x, (1,) * (rank - x.rank) + x.shape))

    def _operand(self, x: Operand, like: DType | None) -> Value | None:
        if x is None or isinstance(x, Value):
            return x
        return self.constant(x, INT64 if isinstance(x, Sequence) else like)


def to_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def is_float(x: Value) -> bool:
    return x.dtype is not None and x.dtype.is_float


def known_sizes(x: Value, what: str) -> list[Dim]:
    """Return the elements of a small integer tensor, which may be sizes of others."""
    if x.constant and not is_float(x):
        return [int(element) for element in x.constant.array().flat]
    if x.elements is None or None in x.elements:
        raise Unsupported(f"its {what} must be known at compile time")
    return [element for element in x.elements if element is not None]


def ints(x: Value, what: str) -> list[int]:
    if (numbers := dims.static(known_sizes(x, what))) is None:
        raise Unsupported(f"its {what} must be constant")
    return list(numbers)


def axis_of(axis: Value | int, rank: int) -> int:
    (number,) = [axis] if isinstance(axis, int) else ints(axis, "axis")
    if not -rank <= number < rank:
        raise Unsupported(f"axis {number} is outside a tensor of rank {rank}")
    return number % rank
