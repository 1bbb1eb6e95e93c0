"""Importers of source models, which meet in one graph."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from graphkiln.pipeline.graph.signature import Signature
from graphkiln.pipeline.sources import Source
from graphkiln.store import Store


@dataclass(frozen=True)
class Frontend:
    """A format's functions, by name: each is imported on first use."""

    read_signature: str  # (Source, Store) -> Signature
    import_graph: str  # (Source, Store) -> Graph
    open_reference: str  # (Source, Options, Store) -> verify.reference.Reference
    framework: str  # A name in `frameworks`.


FRONTENDS = {
    "onnx": Frontend(
        "graphkiln.pipeline.frontends.onnx_file:read_signature",
        "graphkiln.pipeline.frontends.onnx_file:import_graph",
        "graphkiln.pipeline.verify.onnx_reference:OnnxReference",
        "onnxruntime",
    ),
}


def read_signature(source: Source, store: Store) -> Signature:
    signature: Signature = resolve_name(FRONTENDS[source.format].read_signature)(source, store)
    return signature


def import_graph(source: Source, store: Store) -> Any:
    return resolve_name(FRONTENDS[source.format].import_graph)(source, store)
