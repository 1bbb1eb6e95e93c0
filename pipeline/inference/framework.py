"""What the sweep needs from the framework that a model comes from."""

from collections.abc import Callable, Mapping
from typing import Protocol

from onnx import TypeProto

from graphkiln.pipeline.graph.dims import MAX_SIZE, Symbol
from graphkiln.pipeline.graph.dtypes import BY_CODE
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.graph.onnx.export import size_name


class Inferrer(Protocol):
    keeps_float32: bool  # Between the nodes of a float16 model, where others round each result.

    def translate(
        self, node: Node, makers: Mapping[Value, Node], sweep: Callable[[Graph], None]
    ) -> list[Node] | None:
        """Return ONNX-level nodes to replace one of the framework's own, whose inputs are typed.

        `makers` has the nodes that precede it in its graph, and `sweep` types a subgraph.
        """

    def infer(self, node: Node) -> None:
        """Give a node's outputs their types. `declare_result` does so for one."""

    def objection(self, node: Node) -> str | None:
        """Return what is wrong with a node by the schemas that only the framework has."""


def declare_result(node: Node, value: Value, kind: TypeProto) -> None:
    """Give an output the type that a framework found. Unknown sizes become the node's symbols."""
    known = {size_name(s): s for v in node.reads for s in v.shape if not isinstance(s, int)}
    tensor = kind.tensor_type
    value.declared, value.elements, value.derived_from = kind.SerializeToString(), None, None
    value.dtype = BY_CODE.get(tensor.elem_type) if tensor.HasField("shape") else None
    value.shape = ()
    for size in tensor.shape.dim if value.dtype else ():
        if size.HasField("dim_value") and size.dim_value >= 0:
            value.shape += (size.dim_value,)
        elif size.dim_param in known:
            value.shape += (known[size.dim_param],)
        else:
            node.binds += (Symbol(f"{node.name}#size{len(node.binds)}", 0, MAX_SIZE),)
            value.shape += node.binds[-1:]
