"""Importers of source models, which meet in one graph."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from graphkiln.pipeline.graph.signature import Signature
from graphkiln.pipeline.options.model import Options
from graphkiln.pipeline.sources import Source
from graphkiln.runtime.errors import RequestError
from graphkiln.store import Store


@dataclass(frozen=True)
class Frontend:
    """A format's functions, by name: each is imported on first use."""

    read_signature: str  # (Source, Store) -> Signature
    import_graph: str  # (Source, Store) -> Graph
    open_reference: str  # (Source, Options, Store) -> verify.reference.Reference
    framework: str  # A name in `frameworks`.
    takes_options: bool = False  # Its first two functions also take Options, or None.


_TENSORFLOW = Frontend(
    "graphkiln.pipeline.frontends.tensorflow.interface:read_signature",
    "graphkiln.pipeline.frontends.tensorflow.interface:import_graph",
    "graphkiln.pipeline.verify.tensorflow_reference:TensorFlowReference",
    "tensorflow",
    takes_options=True,
)
FRONTENDS = {
    "onnx": Frontend(
        "graphkiln.pipeline.frontends.onnx_file:read_signature",
        "graphkiln.pipeline.frontends.onnx_file:import_graph",
        "graphkiln.pipeline.verify.onnx_reference:OnnxReference",
        "onnxruntime",
    ),
    "graphdef": _TENSORFLOW,
    "saved_model": _TENSORFLOW,
}


def read_signature(source: Source, store: Store, options: Options | None = None) -> Signature:
    """The options choose a TensorFlow model's signature and outputs, and so its inputs too."""
    signature: Signature = _call(FRONTENDS[source.format].read_signature, source, store, options)
    return signature


def import_graph(source: Source, store: Store, options: Options | None = None) -> Any:
    return _call(FRONTENDS[source.format].import_graph, source, store, options)


def _call(function: str, source: Source, store: Store, options: Options | None) -> Any:
    extra = [options] if FRONTENDS[source.format].takes_options else []
    if options and options.signature and not extra:
        raise RequestError("Only a SavedModel has signatures.", "Leave out the option signature.")
    return resolve_name(function)(source, store, *extra)
