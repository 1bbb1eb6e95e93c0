"""ONNX Runtime, one node at a time, so that the arithmetic between the nodes can be changed.

In float64 that gives the exact result. With each rounding exaggerated, it shows how far two sound
implementations may drift apart on given inputs.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper

from graphkiln.pipeline.formats.onnx.opsets import upgrade
from graphkiln.pipeline.formats.onnx.reference.float64 import in_numpy
from graphkiln.pipeline.formats.onnx.reference.rounding import Rounding, check_domain
from graphkiln.pipeline.formats.onnx.reference.survey import reads_of
from graphkiln.pipeline.formats.onnx.sessions import Refusal, gist, open_session, run_session
from graphkiln.pipeline.formats.reference import Arrays, Noise, ReferenceFailure

_FLOATS = ("bfloat16", "float16", "float32", "float64")

_Runner = Callable[[Arrays], Sequence[Any]]


class NodeByNode:
    def __init__(
        self,
        model: onnx.ModelProto,
        read: Callable[[TensorProto], NDArray[Any]],
        libraries: Sequence[str],
    ) -> None:
        upgrade(model := copy.deepcopy(model))  # One node alone may not be convertible.
        _name_narrow_targets(model)
        self._model, self._read, self._libraries = model, read, libraries
        graph = model.graph
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._declared = {port.name: port.type for port in graph.input}
        self._nodes = list(graph.node)
        self._reads = [reads_of(node) for node in self._nodes]
        self._last_use = {name: index for index, names in enumerate(self._reads) for name in names}
        self._last_use |= {port.name: -1 for port in graph.output}
        self._runners: dict[tuple[int, str], _Runner | None] = {}  # By node and operand types.

    def run(self, feeds: Arrays) -> Arrays:
        """Run with float32 between the nodes, and round the outputs to their declared types."""
        results = self._run(feeds, np.float32, self._run_node)
        for port in self._model.graph.output:
            if not (code := port.type.tensor_type.elem_type):
                raise ReferenceFailure(f"its output {port.name!r} has no declared element type")
            dtype = helper.tensor_dtype_to_np_dtype(code)
            with np.errstate(over="ignore"):
                results[port.name] = results[port.name].astype(dtype)
        return results

    def run_exactly(self, feeds: Arrays) -> Arrays:
        """Run in float64, but for the nodes that no library has in it."""
        return self._run(feeds, np.float64, self._run_node)

    def run_rounded(self, feeds: Arrays, noise: Noise, checked: bool) -> Arrays:
        """Run with noise for each rounding. If `checked`, undefined results are refused."""
        rounding = Rounding(self._model.graph, noise)

        def run_shaken(index: int, node: NodeProto, operands: Arrays) -> Arrays:
            shaken = rounding.shake_operands(node, operands)
            results = self._run_node(index, rounding.shake_node(node), shaken)
            if checked:
                check_domain(node, shaken, results)
            return rounding.shake_results(node, results)

        # ONNX Runtime keeps float32 between the nodes of a model in half precision.
        return self._run(feeds, np.float32, run_shaken)

    def _run(
        self, feeds: Arrays, least: type, run_node: Callable[[int, NodeProto, Arrays], Arrays]
    ) -> Arrays:
        values = dict(feeds)

        def fetch(name: str) -> Any:
            value = values[name] if name in values else self._read(self._weights[name])
            return _retyped(value, least, keep_wider=True)

        with np.errstate(all="ignore"):
            for index, node in enumerate(self._nodes):
                names = [n for n in self._reads[index] if n in values or n in self._weights]
                values |= run_node(index, node, {name: fetch(name) for name in names})
                for name in names:
                    if self._last_use[name] == index:
                        values.pop(name, None)
        return {port.name: fetch(port.name) for port in self._model.graph.output}

    def _run_node(self, index: int, node: NodeProto, operands: Arrays) -> Arrays:
        """Run in the operands' types, or in the widest narrower one that the node takes."""
        is_original = node is self._nodes[index]
        for narrower in (None, np.float32, np.float16):  # None leaves them as they are.
            feeds = {name: _retyped(x, narrower) for name, x in operands.items()}
            types = {name: self._type_of(name, value) for name, value in feeds.items()}
            runners = self._runners if is_original else {}
            if (key := (index, str(list(types.values())))) not in runners:
                runners[key] = self._open(node, types, feeds)
            if runner := runners[key]:
                try:
                    results = runner({name: feeds[name] for name in types if types[name]})
                except Exception as error:  # Neither library's errors share a base class.
                    raise ReferenceFailure(f"{node.op_type} fails alone: {gist(error)}") from None
                return dict(zip(filter(None, node.output), results, strict=True))
        raise ReferenceFailure(f"ONNX Runtime cannot run {node.op_type} alone")

    def _type_of(self, name: str, value: Any) -> onnx.TypeProto | None:
        """Return None for a weight whose type NumPy cannot pass to ONNX Runtime."""
        tensor = value[0] if isinstance(value, list) and value else value
        if not isinstance(tensor, np.ndarray):
            return self._declared.get(name, onnx.TypeProto())
        if tensor.dtype.isbuiltin == 2 and name in self._weights:
            return None
        kind = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype), None)
        return kind if tensor is value else helper.make_sequence_type_proto(kind)

    def _open(
        self, node: NodeProto, types: Mapping[str, onnx.TypeProto | None], feeds: Arrays
    ) -> _Runner | None:
        graph = helper.make_graph(
            [node],
            "node",
            [helper.make_value_info(name, kind) for name, kind in types.items() if kind],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
            [onnx.numpy_helper.from_array(feeds[n], n) for n, kind in types.items() if not kind],
        )
        whole = self._model
        model = onnx.ModelProto(
            ir_version=max(whole.ir_version, 4),
            opset_import=whole.opset_import,
            functions=whole.functions,
            graph=graph,
        )
        try:
            return partial(run_session, open_session(model, self._libraries))
        except Refusal:
            return in_numpy(model)


def _name_narrow_targets(model: onnx.ModelProto) -> None:
    """A CastLike must round to half precision, although the run widens its second operand."""
    if not (casts := [node for node in model.graph.node if node.op_type == "CastLike"]):
        return
    graph = onnx.shape_inference.infer_shapes(model).graph
    typed = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in typed}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in casts:
        if (to := types.get(node.input[1])) in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
            node.op_type = "Cast"
            node.attribute.append(helper.make_attribute("to", to))
            del node.input[1]


def _retyped(value: Any, dtype: type | None, keep_wider: bool = False) -> Any:
    """Convert a tensor of floats, or those of a sequence."""
    if isinstance(value, list):
        return [_retyped(item, dtype, keep_wider) for item in value]
    if not (dtype and isinstance(value, np.ndarray) and value.dtype.name in _FLOATS):
        return value
    return value if keep_wider and value.dtype == np.float64 else value.astype(dtype, copy=False)
