"""ONNX Runtime as the reference for ONNX models."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto

from graphkiln.pipeline.formats.onnx.files import (
    INLINE_BYTES,
    all_nodes,
    external_tensors,
)
from graphkiln.pipeline.formats.onnx.reference.node_by_node import NodeByNode
from graphkiln.pipeline.formats.onnx.reference.saturation import make_weights_unsigned
from graphkiln.pipeline.formats.onnx.reference.survey import reads_of, survey_of
from graphkiln.pipeline.formats.onnx.sessions import Refusal, gist, open_session, run_session
from graphkiln.pipeline.formats.onnx.signature import signature_of
from graphkiln.pipeline.formats.reference import Arrays, Noise, Reference, ReferenceFailure
from graphkiln.pipeline.graph.onnx.tensors import external_bytes, read_tensor
from graphkiln.pipeline.graph.reach import reach
from graphkiln.pipeline.request.names import chosen_outputs
from graphkiln.pipeline.request.options import Options
from graphkiln.store import Store


class OnnxReference(Reference):
    def __init__(self, model: onnx.ModelProto, store: Store, options: Options) -> None:
        self._store = store
        self._libraries = options.custom_op_libraries
        self._model = model
        graph = self._model.graph
        if options.outputs:
            _cut(graph, chosen_outputs(signature_of(self._model), options))
        _sort_nodes(graph)
        if options.override_shapes:
            _forget_shapes(graph)
        self._inline_what_shapes_may_depend_on()
        self.survey = survey_of(self._model, self._read)
        make_weights_unsigned(graph)
        # A node that falls back leaves unsorted results in ONNX Runtime's order, as this does.
        self._as_written = copy.deepcopy(self._model)
        _sort_top_k(self._model)
        try:
            self._session = self._open()
        except ReferenceFailure:
            if "bf16" not in self.survey.arithmetic.values():
                raise
            self._session = None  # ONNX Runtime has hardly any arithmetic in bfloat16.

    def run(self, feeds: Arrays) -> Arrays:
        return _run(self._session, feeds) if self._session else self._rounded.run(feeds)

    def run_differently(self, feeds: Arrays, weights: Noise | None) -> Arrays:
        return _run(self._open(optimise=weights is None, noise=weights), feeds)

    def run_exactly(self, feeds: Arrays) -> Arrays:
        return self._exact.run_exactly(feeds)

    def run_rounded(self, feeds: Arrays, noise: Noise, checked: bool) -> Arrays:
        return self._rounded.run_rounded(feeds, noise, checked)

    @cached_property
    def _exact(self) -> NodeByNode:
        return NodeByNode(self._as_written, self._read, self._libraries)

    @cached_property
    def _rounded(self) -> NodeByNode:
        return NodeByNode(self._model, self._read, self._libraries)

    def _read(self, tensor: TensorProto) -> NDArray[Any]:
        return onnx.numpy_helper.to_array(read_tensor(tensor, self._store))

    def _inline_what_shapes_may_depend_on(self) -> None:
        """ONNX Runtime's shape inference does not read external data."""
        weights = {
            (tensor.name, str(tensor.external_data))
            for tensor in self._model.graph.initializer
            if tensor.data_location == TensorProto.EXTERNAL
            and int(tensor.external_data[2].value) > INLINE_BYTES
            and not (tensor.data_type == TensorProto.INT64 and len(tensor.dims) == 1)
        }
        for tensor in external_tensors(self._model):
            if (tensor.name, str(tensor.external_data)) not in weights:
                tensor.raw_data = bytes(external_bytes(tensor, self._store))
                tensor.data_location = TensorProto.DEFAULT
                del tensor.external_data[:]

    def _open(self, optimise: bool = False, noise: Noise | None = None) -> Any:
        model = copy.deepcopy(self._model)
        replaced = {}
        for tensor in model.graph.initializer:
            if not noise or tensor.data_type != TensorProto.FLOAT:
                continue
            if tensor.data_location == TensorProto.EXTERNAL:
                weight = np.frombuffer(external_bytes(tensor, self._store), np.float32)
                replaced[tensor.name] = noise(weight).reshape(tensor.dims)
            elif len(tensor.dims) > 1:
                shaken = noise(onnx.numpy_helper.to_array(tensor))
                tensor.CopyFrom(onnx.numpy_helper.from_array(shaken, tensor.name))
        try:
            return open_session(
                model, self._libraries, optimise, store=self._store, replaced=replaced
            )
        except Refusal as refusal:
            raise ReferenceFailure(f"ONNX Runtime cannot load it: {refusal}") from None


def _run(session: Any, feeds: Arrays) -> Arrays:
    names = [output.name for output in session.get_outputs()]
    known = {port.name for port in session.get_inputs() + session.get_overridable_initializers()}
    try:
        values = run_session(session, {name: feeds[name] for name in feeds if name in known})
    except Exception as error:
        raise ReferenceFailure(f"ONNX Runtime cannot run it: {gist(error)}") from None
    return dict(zip(names, values, strict=True))


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """Converters append nodes out of order, which ONNX Runtime allows and the surveys do not."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needs = {
        index: [producers[name] for name in reads_of(node) if name in producers]
        for index, node in enumerate(graph.node)
    }
    if any(need > index for index, needed in needs.items() for need in needed):
        with suppress(CycleError):  # ONNX Runtime will name it.
            nodes = [graph.node[index] for index in TopologicalSorter(needs).static_order()]
            graph.ClearField("node")
            graph.node.extend(nodes)


def _sort_top_k(model: onnx.ModelProto) -> None:
    """Where the order is left open, compiled code sorts."""
    for node in all_nodes(model):
        for item in node.attribute:
            if (node.op_type, item.name) == ("TopK", "sorted"):
                item.i = 1


def _cut(graph: onnx.GraphProto, outputs: Sequence[str]) -> None:
    """Keep only what these tensors need."""
    reads = {name: reads_of(node) for node in graph.node for name in node.output if name}
    needed = set(reach(outputs, lambda name: reads.get(name, ())))
    nodes = [node for node in graph.node if not needed.isdisjoint(node.output)]
    inputs = [value for value in graph.input if value.name in needed]
    for field in ("node", "input", "output"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    graph.input.extend(inputs)
    typed = {value.name: value for value in inputs}
    graph.output.extend(typed.get(name, onnx.ValueInfoProto(name=name)) for name in outputs)


def _forget_shapes(graph: onnx.GraphProto) -> None:
    graph.ClearField("value_info")
    for value in [*graph.input, *graph.output]:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
