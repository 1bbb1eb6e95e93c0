"""TensorFlow as the reference for its own models."""

import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.pipeline.frontends.tensorflow import files
from graphkiln.pipeline.frontends.tensorflow.interface import read_model
from graphkiln.pipeline.frontends.tensorflow.nodes import definition_of
from graphkiln.pipeline.frontends.tensorflow.operators import load_tensorflow
from graphkiln.pipeline.frontends.tensorflow.protos import type_attributes
from graphkiln.pipeline.frontends.tensorflow.state import initialisers
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.options.model import Options
from graphkiln.pipeline.sources import Source
from graphkiln.pipeline.verify.data import Arrays
from graphkiln.pipeline.verify.reference import Noise, ReferenceFailure
from graphkiln.runtime.errors import ModelError
from graphkiln.store import Store

# Their results hold the values of their inputs. Keras wraps negative ids around with SelectV2.
_REARRANGING = frozenset(
    ["Cast", "ConcatV2", "ExpandDims", "Pack", "Reshape", "SelectV2", "Squeeze", "StridedSlice"]
) | {"Slice", "Split", "SplitV", "Tile", "Transpose", "Unpack"}


class TensorFlowReference:
    def __init__(self, source: Source, options: Options, store: Store, threads: int = 1) -> None:
        try:
            self._runtime = load_tensorflow("verification", options.custom_op_libraries)
        except ModelError:
            raise ReferenceFailure(
                "TensorFlow cannot be imported; pip install 'graphkiln[tensorflow]'"
            ) from None
        self._source, self._store, self._threads = source, store, threads
        self._override = options.override_shapes
        self._model = read_model(source, store, options)
        nodes = list(self._model.graph.all_nodes())
        kinds = {kind for node in nodes for kind in type_attributes(definition_of(node))}
        self.arithmetic = (
            "bf16" if "bfloat16" in kinds else "fp16" if "float16" in kinds else "fp32"
        )
        self.index_limits = _index_limits(self._model.graph)
        self._folder = tempfile.TemporaryDirectory(prefix="graphkiln-")
        self._sessions: dict[bool, Any] = {}

    def run(self, feeds: Arrays) -> Arrays:
        return self._run(self._session(optimise=False), feeds, {})

    def run_differently(self, feeds: Arrays, weights: Noise | None) -> Arrays:
        session = self._session(optimise=weights is None)
        if weights is None:
            return self._run(session, feeds, {})
        # Any tensor may be fed, so a frozen graph's weights can be shaken.
        constants = (op.outputs[0] for op in session.graph.get_operations() if op.type == "Const")
        matrices = [x for x in constants if x.dtype.name == "float32" and x.shape.rank > 1]
        if not matrices:
            raise ReferenceFailure("it has no constant weights to shake")
        return self._run(
            session, feeds, dict(zip(matrices, map(weights, session.run(matrices)), strict=True))
        )

    def _run(self, session: Any, feeds: Arrays, more: dict[Any, Any]) -> Arrays:
        given = {self._model.feeds[name]: feeds[name] for name in self._model.feeds}
        try:
            results = session.run(list(self._model.fetches.values()), given | more)
        except Exception as error:  # Its errors share no base class.
            raise ReferenceFailure(
                f"TensorFlow cannot run it: {self._runtime.gist(error)}"
            ) from None
        arrays = (np.array(self._runtime.as_array(result)) for result in results)
        return dict(zip(self._model.fetches, arrays, strict=True))

    def _session(self, optimise: bool) -> Any:
        if optimise not in self._sessions:
            session = self._runtime.open_session(self._threads, optimise)
            try:
                with session.graph.as_default():
                    self._load(session)
            except Exception as error:
                gist = self._runtime.gist(error)
                raise ReferenceFailure(f"TensorFlow cannot load it: {gist}") from None
            self._sessions[optimise] = session
        return self._sessions[optimise]

    def _load(self, session: Any) -> None:
        tf, source, meta = self._runtime.tf, self._source, self._model.meta
        whole = files.read_whole(source.format, source.model, self._store)
        for graph in files.graphs_of(whole):
            for node in graph.node if self._override else ():
                _forget_shapes(node)
        if source.format == files.FROZEN:
            definition = tf.compat.v1.GraphDef.FromString(whole.SerializeToString())
            tf.graph_util.import_graph_def(definition, name="")
            session.run(initialisers(meta.graph_def))
            return
        folder = Path(self._folder.name)
        (folder / "saved_model.pb").write_bytes(whole.SerializeToString())
        for name, key in source.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if not (folder / name).exists():
                (folder / name).symlink_to(self._store.path(key).resolve())
        self._runtime.load_saved_model(session, list(meta.meta_info_def.tags), folder)


def _forget_shapes(node: Any) -> None:
    for name in ("_output_shapes", *(["shape"] if node.op == "Placeholder" else [])):
        node.attr.pop(name, None)


def _index_limits(graph: Graph) -> dict[str, int]:
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.all_nodes():
        for value in node.reads:
            readers[value].append(node)
    limits: dict[str, int] = {}
    for port in graph.inputs:
        carriers = [port]
        for value in carriers:
            for node in readers[value]:
                if node.op in ("Gather", "GatherV2") and node.inputs[1] is value:
                    table, axis = node.input(0).constant, node.optional_input(2)
                    number = axis.constant.array().item() if axis and axis.constant else 0
                    if table and -len(table.shape) <= number < len(table.shape):
                        length = table.shape[number]
                        limits[port.name] = min(length, limits.get(port.name, length))
                elif node.op in _REARRANGING:
                    carriers += [result for result in node.results if result not in carriers]
    return limits
