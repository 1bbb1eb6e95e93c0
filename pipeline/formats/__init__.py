"""Importers of source models, which meet in one graph."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from graphkiln.pipeline.formats.sources import Source
from graphkiln.pipeline.graph.signature import Signature
from graphkiln.pipeline.request.options import Options
from graphkiln.store import Store

if TYPE_CHECKING:
    from graphkiln.pipeline.graph.model import Graph


@dataclass(frozen=True)
class Frontend:
    """A format's functions, by name: each is imported on first use."""

    read_signature: str  # (Source, Store, Options | None) -> Signature
    import_graph: str  # (Source, Store, Options | None) -> Graph
    open_reference: str  # (Source, Options, Store) -> verify.reference.Reference
    framework: str  # A name in `frameworks`.


_TENSORFLOW = Frontend(
    "graphkiln.pipeline.formats.tensorflow.interface:read_signature",
    "graphkiln.pipeline.formats.tensorflow.interface:import_graph",
    "graphkiln.pipeline.formats.tensorflow.reference:TensorFlowReference",
    "tensorflow",
)
FRONTENDS = {
    "onnx": Frontend(
        "graphkiln.pipeline.formats.onnx.signature:read_signature",
        "graphkiln.pipeline.formats.onnx.signature:import_graph",
        "graphkiln.pipeline.formats.onnx.reference.session:OnnxReference",
        "onnxruntime",
    ),
    "graphdef": _TENSORFLOW,
    "saved_model": _TENSORFLOW,
}


def read_signature(source: Source, store: Store, options: Options | None = None) -> Signature:
    """The options choose a TensorFlow model's signature and outputs, and so its inputs too."""
    read = resolve_name(FRONTENDS[source.format].read_signature)
    signature: Signature = read(source, store, options)
    return signature


def import_graph(source: Source, store: Store, options: Options | None = None) -> "Graph":
    graph: Graph = resolve_name(FRONTENDS[source.format].import_graph)(source, store, options)
    return graph
