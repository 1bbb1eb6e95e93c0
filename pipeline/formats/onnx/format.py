"""ONNX files, with their external data. A format that converts to ONNX overrides `read_model`."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from graphkiln.pipeline.formats.format import Format, PutBeside, Source
from graphkiln.pipeline.formats.rival import Rival
from graphkiln.pipeline.graph.signature import Signature
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.description import Description
from graphkiln.runtime.errors import RequestError
from graphkiln.store import Key, Store

if TYPE_CHECKING:
    from onnx import ModelProto

    from graphkiln.pipeline.engines.framework.fallback import Framework
    from graphkiln.pipeline.formats.reference import Reference
    from graphkiln.pipeline.graph.model import Graph


class Onnx(Format):
    name = family = "onnx"
    suffix = ".onnx"
    magic = (b"\x08",)  # A file opens with its IR version, and then may spell anything.

    def recognises(self, data: memoryview, name: str) -> bool:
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

    def open_rival(
        self, source: Source, store: Store, location: str, built: Description, threads: int
    ) -> AbstractContextManager[Rival]:
        from graphkiln.pipeline.formats.onnx.rival import open_rival

        return open_rival(source, store, location, built, threads)
