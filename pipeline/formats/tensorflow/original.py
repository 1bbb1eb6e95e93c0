"""A captured model in TensorFlow itself, to compare with or to time."""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.formats.format import Source
from graphkiln.pipeline.formats.rival import Rival, Run
from graphkiln.pipeline.formats.tensorflow import files
from graphkiln.pipeline.formats.tensorflow.interface import Model
from graphkiln.pipeline.formats.tensorflow.operators import load_tensorflow
from graphkiln.pipeline.formats.tensorflow.protos import TYPE_CODES, Message
from graphkiln.pipeline.formats.tensorflow.recognition import FROZEN
from graphkiln.pipeline.formats.tensorflow.state import initialisers
from graphkiln.pipeline.request.options import Options
from graphkiln.store import Store

Change = Callable[[NDArray[np.floating]], NDArray[np.floating]]


@dataclass(frozen=True)
class Original:
    format: str
    path: Path
    beside: Mapping[str, Path]
    tags: tuple[str, ...]
    feeds: Mapping[str, str]
    fetches: Mapping[str, str]
    options: Options

    @classmethod
    def of(cls, model: Model, source: Source, options: Options, store: Store) -> Self:
        beside = {name: store.path(key).resolve() for name, key in source.files.items()}
        path, tags = store.path(source.model), tuple(model.meta.meta_info_def.tags)
        return cls(source.format, path, beside, tags, model.feeds, model.fetches, options)


class Loaded:
    """Raises TensorFlow's own errors, which share no base class.

    `change` is applied to each float32 weight, whether it is a constant or a variable.
    """

    def __init__(
        self, original: Original, threads: int, optimise: bool, change: Change | None = None
    ) -> None:
        self._original = original
        self._runtime = load_tensorflow("Running the source", original.options.custom_op_libraries)
        self.session = self._runtime.open_session(threads, optimise)
        whole = files.read_whole(original.format, original.path.read_bytes())
        for graph in files.graphs_of(whole) if original.options.override_shapes else ():
            for node in graph.node:
                node.attr.pop("_output_shapes", None)
                if node.op == "Placeholder":
                    node.attr.pop("shape", None)
        if change:
            for graph in files.graphs_of(whole):
                _change_constants(graph, change)
        with self.session.graph.as_default():
            if original.format == FROZEN:
                self._runtime.load_graph(whole.SerializeToString())
                self.session.run(initialisers(whole))
            else:
                self._load_saved_model(whole.SerializeToString())
            if change:
                self._change_variables(change)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        original = self._original
        given = {tensor: feeds[name] for name, tensor in original.feeds.items()}
        results = self.session.run(list(original.fetches.values()), given)
        return dict(zip(original.fetches, map(self._runtime.as_array, results), strict=True))

    def _change_variables(self, change: Change) -> None:
        tf = self._runtime.tf
        for op in self.session.graph.get_operations():
            if op.type not in ("VarHandleOp", "VariableV2") or op.get_attr("dtype") != tf.float32:
                continue
            (variable,) = op.outputs
            with suppress(tf.errors.FailedPreconditionError):  # Loading gave it no value.
                if op.type == "VarHandleOp":
                    read = tf.raw_ops.ReadVariableOp(resource=variable, dtype=tf.float32)
                    value = change(self.session.run(read))
                    self.session.run(tf.raw_ops.AssignVariableOp(resource=variable, value=value))
                else:
                    value = change(self.session.run(variable))
                    self.session.run(tf.raw_ops.Assign(ref=variable, value=value))

    def _load_saved_model(self, graph: bytes) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="graphkiln-")  # A run may read assets.
        folder = Path(self._folder.name)
        (folder / "saved_model.pb").write_bytes(graph)
        for name, path in self._original.beside.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(path)
        self._runtime.load_saved_model(self.session, self._original.tags, folder)


@dataclass(frozen=True)
class TensorFlowRival(Rival):
    """In a session, with its graph optimisations."""

    name = "TensorFlow"
    obeys_outputs = True

    original: Original
    threads: int

    def _load(self) -> Run:
        return Loaded(self.original, self.threads, optimise=True).run


def _change_constants(graph: Message, change: Change) -> None:
    """Scalars are stored in another field, and so stay as they are."""
    inner = (node for function in graph.library.function for node in function.node_def)
    for tensor in (n.attr["value"].tensor for n in (*graph.node, *inner) if n.op == "Const"):
        if tensor.dtype == TYPE_CODES["float32"] and tensor.tensor_content:
            weight = np.frombuffer(tensor.tensor_content, np.float32)
            tensor.tensor_content = change(weight).tobytes()
