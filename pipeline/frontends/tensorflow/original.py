"""A captured model in TensorFlow itself, to compare with or to time."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from graphkiln.pipeline.frontends.tensorflow import files
from graphkiln.pipeline.frontends.tensorflow.interface import Model
from graphkiln.pipeline.frontends.tensorflow.operators import load_tensorflow
from graphkiln.pipeline.frontends.tensorflow.state import initialisers
from graphkiln.pipeline.options.model import Options
from graphkiln.pipeline.sources import Source
from graphkiln.store import Store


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
    """Raises TensorFlow's own errors, which share no base class."""

    def __init__(self, original: Original, threads: int, optimise: bool) -> None:
        self._original = original
        self._runtime = load_tensorflow("Running the source", original.options.custom_op_libraries)
        self.session = self._runtime.open_session(threads, optimise)
        whole = files.read_whole(original.format, original.path.read_bytes())
        for graph in files.graphs_of(whole) if original.options.override_shapes else ():
            for node in graph.node:
                node.attr.pop("_output_shapes", None)
                if node.op == "Placeholder":
                    node.attr.pop("shape", None)
        with self.session.graph.as_default():
            if original.format == files.FROZEN:
                self._runtime.load_graph(whole.SerializeToString())
                self.session.run(initialisers(whole))
            else:
                self._load_saved_model(whole.SerializeToString())

    def run(
        self, feeds: Mapping[str, Any], more: Mapping[Any, Any] | None = None
    ) -> dict[str, Any]:
        """`more` has values for any other of the session's tensors."""
        original = self._original
        given = {tensor: feeds[name] for name, tensor in original.feeds.items()}
        results = self.session.run(list(original.fetches.values()), {**given, **(more or {})})
        return dict(zip(original.fetches, map(self._runtime.as_array, results), strict=True))

    def _load_saved_model(self, graph: bytes) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="graphkiln-")  # A run may read assets.
        folder = Path(self._folder.name)
        (folder / "saved_model.pb").write_bytes(graph)
        for name, path in self._original.beside.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(path)
        self._runtime.load_saved_model(self.session, self._original.tags, folder)
