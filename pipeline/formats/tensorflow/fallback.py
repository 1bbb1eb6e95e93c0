"""TensorFlow, for the nodes of its models that are not compiled."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx

from graphkiln.pipeline.engines.pins import left_to_framework
from graphkiln.pipeline.formats.extras import version_of
from graphkiln.pipeline.formats.tensorflow import export
from graphkiln.pipeline.formats.tensorflow.checks import CHECKS
from graphkiln.pipeline.formats.tensorflow.nodes import DOMAIN, data, definition_of, is_token
from graphkiln.pipeline.formats.tensorflow.operators import load_tensorflow
from graphkiln.pipeline.formats.tensorflow.protos import (
    TYPE_CODES,
    TYPE_NAMES,
    attribute,
    sizes_of,
)
from graphkiln.pipeline.formats.tensorflow.tensors import Sizes, declare, kind_of
from graphkiln.pipeline.formats.tensorflow.translate import translate_node
from graphkiln.pipeline.formats.tensorflow.translate.builder import LIST_MAKERS
from graphkiln.pipeline.graph.bugs import MISTAKES, CompilerBug
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.inference.framework import declare_result
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.errors import BuildError, ModelError
from graphkiln.runtime.frameworks import CALL_NODE

BLACK_LIST = frozenset(
    [
        *("TensorListPushBack", "TensorListPopBack", "ParseSingleExample"),
        *("EmbeddingFeatureMappingTableSize", "EmbeddingFeatureMappingFind"),
    ]
)
# Their kernels wait for another thread or process.
ASYNCHRONOUS = (
    *("IteratorGetNext", "OneShotIterator", "ReduceDataset", "DatasetToSingleElement"),
    *("QueueEnqueue", "QueueDequeue", "Barrier", "BatchFunction", "Unbatch", "Collective"),
    *("MutexLock", "ReaderRead", "RemoteCall", "Recv"),
)
_ABORTING = ("IteratorGetNext", "DynamicGetNext")
_CALLBACKS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_MAX_SHAPE_BYTES = 4096  # No shape depends on the elements of a larger constant.


class TensorFlow:
    name = "tensorflow"
    keeps_float32 = False

    def __init__(self, options: Options) -> None:
        self._options = options
        self._graph: Any = None  # TensorFlow's copy of the leftovers, in which it infers shapes.
        self._tensors: dict[Value, Any] = {}
        self._lists: dict[Value, Node] = {}

    def translate(
        self, node: Node, makers: Mapping[Value, Node], sweep: Callable[[Graph], None]
    ) -> list[Node] | None:
        if node.domain != DOMAIN or node.unsupported:
            return None
        if left_to_framework(node, self._options):
            node.unsupported = "the options leave it to TensorFlow"
            return None
        try:
            parts = translate_node(node, makers, sweep)
        except (CompilerBug, *MISTAKES):
            # Translations may count on a valid node. If TensorFlow takes this one, the bug is ours.
            if version_of("tensorflow") and not node.subgraphs:
                self.infer(node)
            raise
        node.unsupported = parts if isinstance(parts, str) else ""
        return None if isinstance(parts, str) else parts

    def infer(self, node: Node) -> None:
        if node.domain != DOMAIN:
            raise BuildError(
                f"{node.label} was translated, but cannot be compiled: {node.unsupported}.",
                hint=f"Leave it to TensorFlow: --option pin={node.sources[0]}:framework",
            )
        if node.op in LIST_MAKERS:  # Most are pruned, and must not call for TensorFlow.
            node.output.declared, self._lists[node.output] = declare("variant"), node
            return
        if node.op in CHECKS and (flag := node.outputs[-1]):
            _adopt(node, flag, "bool", ())
        tensors = [] if node.op == "Assert" else self._add(node)
        for value, tensor in zip(node.outputs, tensors, strict=False):
            if value is not None and not is_token(value):
                kind = TYPE_NAMES[tensor.dtype.base_dtype.as_datatype_enum]
                sizes = None if tensor.shape.rank is None else tuple(tensor.shape.as_list())
                _adopt(node, value, kind, sizes)

    def objection(self, node: Node) -> None:
        """TensorFlow's own nodes are checked as they are translated."""

    def refuse(self, node: Node) -> str | None:
        runtime = self._runtime(node)
        for inner in Graph([], [], [node]).all_nodes():
            if inner.op in _CALLBACKS:
                return f"{inner.op} calls Python code, which a saved model does not hold"
            if not runtime.has_kernel(inner.op):
                return f"TensorFlow has no kernel of {inner.op} for CPUs"
        return None

    def stands_alone(self, node: Node) -> bool:
        return node.op in BLACK_LIST or node.op.startswith(ASYNCHRONOUS)

    def marks(self, function: Graph) -> dict[str, bool | tuple[str, ...]]:
        ops = export.operator_types(function)
        values = (value for node in function.all_nodes() for value in (*node.reads, *node.results))
        strings = any(kind_of(value) == "string" for value in values)
        return {
            "op_types": ops,
            "aborts": any(op.startswith(_ABORTING) for op in ops),
            "unknown_shape": strings or any(node.binds for node in function.nodes),
        }

    def serialise(self, function: Graph) -> bytes:
        self._runtime(function.nodes[0])
        return export.write_function(function)

    def _runtime(self, node: Node) -> Any:
        need = f"{node.label} cannot be compiled, as {node.unsupported}. Running it"
        return load_tensorflow(need, self._options.custom_op_libraries)

    def _add(self, node: Node) -> list[Any]:
        """Add a node to TensorFlow's graph, and return its tensors."""
        runtime = self._runtime(node)
        tf, (serialised, inputs) = runtime.tf, export.write_node(node)
        self._graph = self._graph or tf.Graph()
        with self._graph.as_default():
            given = {f"{name}:0": self._tensor(tf, value) for name, value in inputs.items()}
            try:
                definition = tf.compat.v1.GraphDef.FromString(serialised)
                definition.versions.producer = self._graph.graph_def_versions.producer
                (operation,) = tf.graph_util.import_graph_def(definition, given, [CALL_NODE])
            except (ValueError, tf.errors.OpError) as error:
                raise ModelError(
                    f"{node.label} cannot run. TensorFlow says: {runtime.gist(error)}",
                    hint="Check the shapes given. If they are right, the model is invalid: "
                    "export it again.",
                ) from None
            tensors = list(operation.outputs)
            for n, sizes in enumerate(_ranks(node)[: len(tensors)]):
                if node.op == "While":  # TensorFlow takes its sizes to be those that went in.
                    tensors[n] = tf.compat.v1.placeholder(tensors[n].dtype, sizes)
                elif tensors[n].shape.rank is None:
                    tensors[n].set_shape(sizes)
        self._tensors.update(
            (v, x) for v, x in zip(node.outputs, tensors, strict=False) if v and not is_token(v)
        )
        return tensors

    def _tensor(self, tf: Any, value: Value) -> Any:
        """A leftover's own tensor also knows what a table or a list holds."""
        if value in self._lists:
            self._add(self._lists.pop(value))
        if value in self._tensors:
            return self._tensors[value]
        if value.constant and value.constant.nbytes <= _MAX_SHAPE_BYTES:
            return tf.constant(value.constant.array())
        code = TYPE_CODES["bool" if is_token(value) else kind_of(value)]
        return tf.compat.v1.placeholder(tf.as_dtype(code), _sizes(value))


def _sizes(value: Value) -> Sizes:
    if value.dtype is not None:
        return tuple(size if isinstance(size, int) else None for size in value.shape)
    tensor = onnx.TypeProto.FromString(value.declared).tensor_type
    sizes = (size.dim_value if size.HasField("dim_value") else None for size in tensor.shape.dim)
    return tuple(sizes) if tensor.HasField("shape") else None


def _ranks(node: Node) -> list[Sizes]:
    """Return the outputs' shapes as the model gives them, less the sizes: options change those."""
    if node.op == "While":
        shapes = [_sizes(value) for value in data(node.inputs)]
    else:
        shapes = [sizes_of(shape) for shape in attribute(definition_of(node), "_output_shapes", [])]
    return [shape and (None,) * len(shape) for shape in shapes]


def _adopt(node: Node, value: Value, kind: str, sizes: Sizes) -> None:
    if kind == "string":
        sizes = sizes and (None,) * len(sizes)
    declare_result(node, value, onnx.TypeProto.FromString(declare(kind, sizes)))
