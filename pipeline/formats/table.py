"""The only table of source formats."""

from graphkiln.pipeline.formats.format import Format, Source
from graphkiln.pipeline.formats.keras.format import KerasArchive, KerasHdf5
from graphkiln.pipeline.formats.onnx.format import Onnx
from graphkiln.pipeline.formats.pytorch.format import ExportedProgram, Transformers
from graphkiln.pipeline.formats.tensorflow.format import FrozenGraph, SavedModel
from graphkiln.pipeline.graph.signature import Signature
from graphkiln.pipeline.request.options import Options
from graphkiln.store import Store

FORMATS: tuple[Format, ...] = (
    SavedModel(),
    ExportedProgram(),
    Transformers(),
    KerasArchive(),
    KerasHdf5(),
    FrozenGraph(),
    Onnx(),
)
"""A file is of the first that recognises it. ONNX takes all that are left."""


def find_format(name: str) -> Format:
    return {each.name: each for each in FORMATS}[name]


def read_signature(source: Source, store: Store, options: Options | None = None) -> Signature:
    return find_format(source.format).read_signature(source, store, options or Options())
