"""TensorFlow's two formats, which differ in little but the message that their file holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from graphkiln.pipeline.formats.extras import version_of
from graphkiln.pipeline.formats.format import Format, PutBeside, Source
from graphkiln.pipeline.formats.rival import Rival
from graphkiln.pipeline.formats.tensorflow import recognition
from graphkiln.pipeline.graph.signature import Signature
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.description import Description
from graphkiln.store import Key, Store

if TYPE_CHECKING:
    from graphkiln.pipeline.engines.engine import Framework
    from graphkiln.pipeline.formats.reference import Reference
    from graphkiln.pipeline.graph.model import Graph


class FrozenGraph(Format):
    name = recognition.FROZEN
    family = "tensorflow"
    suffix = ".pb"

    def recognises(self, data: memoryview, name: str) -> bool:
        return recognition.format_of(data, name) == self.name

    def capture(self, model: Key, name: str, put_beside: PutBeside, store: Store) -> Source:
        from graphkiln.pipeline.formats.tensorflow.files import capture_files

        files = capture_files(self.name, model, name, put_beside, store)
        return Source(self.name, model, files, version_of("tensorflow"))

    def read_signature(self, source: Source, store: Store, options: Options) -> Signature:
        from graphkiln.pipeline.formats.tensorflow.interface import read_model

        return read_model(source, store, options).signature

    def import_graph(self, source: Source, store: Store, options: Options) -> "Graph":
        from graphkiln.pipeline.formats.tensorflow.interface import read_model

        return read_model(source, store, options).graph

    def open_framework(self, options: Options) -> "Framework":
        from graphkiln.pipeline.formats.tensorflow.fallback import TensorFlow

        return TensorFlow(options)

    def open_reference(self, source: Source, store: Store, options: Options) -> "Reference":
        from graphkiln.pipeline.formats.tensorflow.reference import TensorFlowReference

        return TensorFlowReference(source, store, options)

    @contextmanager
    def open_rival(
        self, source: Source, store: Store, location: str | None, built: Description, threads: int
    ) -> Iterator[Rival]:
        from graphkiln.pipeline.formats.tensorflow.interface import read_model
        from graphkiln.pipeline.formats.tensorflow.original import Original, TensorFlowRival

        options = Options.from_record(built.options)
        model = read_model(source, store, options)
        yield TensorFlowRival(Original.of(model, source, options, store), threads)


class SavedModel(FrozenGraph):
    name = recognition.SAVED_MODEL

    def locate(self, location: str) -> str:
        return recognition.model_file(location)

    def saved_path(self, source: Source, named: Path) -> Path:
        return named.with_name(named.stem) / "saved_model.pb"
