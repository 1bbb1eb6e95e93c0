"""ONNX files, with their external data."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphkiln.pipeline.formats.foreign import refuse_archive
from graphkiln.pipeline.formats.format import Format, PutBeside, Source
from graphkiln.pipeline.formats.rival import Rival, Run
from graphkiln.pipeline.graph.signature import Signature
from graphkiln.pipeline.readers import locations
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.description import Description
from graphkiln.runtime.errors import RequestError
from graphkiln.store import Key, Store

if TYPE_CHECKING:
    from onnx import ModelProto

    from graphkiln.pipeline.engines.engine import Framework
    from graphkiln.pipeline.formats.reference import Reference
    from graphkiln.pipeline.graph.model import Graph


class Onnx(Format):
    name = family = "onnx"
    suffix = ".onnx"
    magic = (b"\x08",)  # A file opens with its IR version, and then may spell anything.

    def recognises(self, data: memoryview, name: str) -> bool:
        refuse_archive(data, name)
        return True  # Capturing it says what is wrong with a file that is no model at all.

    def capture(self, model: Key, name: str, put_beside: PutBeside, store: Store) -> Source:
        from graphkiln.pipeline.formats.onnx.files import external_files

        names = external_files(store.map(model), name)
        return Source(self.name, model, put_beside(names, "The external data"))

    def read_model(self, source: Source, store: Store) -> "ModelProto":
        """Return a model of the caller's own, whose external data are keys in the store."""
        from graphkiln.pipeline.formats.onnx.files import read_model

        return read_model(source, store)

    def read_signature(self, source: Source, store: Store, options: Options) -> Signature:
        from graphkiln.pipeline.formats.onnx.signature import signature_of

        if options.signature:
            hint = "Leave out the option signature."
            raise RequestError("Only a SavedModel has signatures.", hint)
        return signature_of(self.read_model(source, store))

    def describe(self, source: Source, store: Store, with_shapes: bool) -> dict[str, Any]:
        from google.protobuf.json_format import MessageToDict
        from onnx.shape_inference import infer_shapes

        model = self.read_model(source, store)
        for tensor in model.graph.initializer:
            del tensor.external_data[:]
        model = infer_shapes(model) if with_shapes else model
        return MessageToDict(model, preserving_proto_field_name=True)

    def import_graph(self, source: Source, store: Store, options: Options) -> "Graph":
        from graphkiln.pipeline.formats.onnx.opsets import upgrade
        from graphkiln.pipeline.graph.onnx.importer import import_model

        upgrade(model := self.read_model(source, store))
        return import_model(model, store)

    def open_framework(self, options: Options) -> "Framework":
        from graphkiln.pipeline.formats.onnx.fallback import OnnxRuntime

        return OnnxRuntime(options)

    def open_reference(self, source: Source, store: Store, options: Options) -> "Reference":
        from graphkiln.pipeline.formats.onnx.reference.session import OnnxReference

        return OnnxReference(self.read_model(source, store), store, options)

    @contextmanager
    def open_rival(
        self, source: Source, store: Store, location: str | None, built: Description, threads: int
    ) -> Iterator[Rival]:
        """ONNX Runtime gets the source as local files, unless it cannot read their opsets."""
        from graphkiln.pipeline.formats.onnx.sessions import point_at_files, restated

        libraries = tuple(json.loads(built.options).get("custom_op_libraries", ()))
        written = self.read_model(source, store)
        if (readable := restated(written)).opset_import != written.opset_import:
            entries = point_at_files(readable, store)
            yield OnnxRival(readable.SerializeToString(), threads, libraries, entries)
        elif location and not locations.is_url(location):
            yield OnnxRival(Path(location).expanduser(), threads, libraries, {})
        else:
            with tempfile.TemporaryDirectory(prefix="graphkiln-") as folder:
                for name, key in {source.model: source.model, **source.files}.items():
                    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    store.export(key, Path(folder, name))
                yield OnnxRival(Path(folder, source.model), threads, libraries, {})


@dataclass(frozen=True)
class OnnxRival(Rival):
    name = "ONNX Runtime"
    obeys_outputs = False

    model: Path | bytes
    threads: int
    libraries: tuple[str, ...]
    entries: Mapping[str, str]  # Of the session's configuration.

    def _load(self) -> Run:
        from graphkiln.runtime.frameworks.onnx_runtime import load_session

        session = load_session(self.model, self.libraries, self.threads, self.entries, True)
        return partial(session.run, None)
