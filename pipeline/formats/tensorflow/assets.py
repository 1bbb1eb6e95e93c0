"""A SavedModel's assets, as string constants that hold a file's content in place of its name."""

from graphkiln.pipeline.formats.format import Source
from graphkiln.pipeline.formats.tensorflow import protos
from graphkiln.pipeline.formats.tensorflow.nodes import definition_of
from graphkiln.pipeline.formats.tensorflow.protos import TYPE_CODES, Message, attribute
from graphkiln.pipeline.graph.model import Graph
from graphkiln.runtime.errors import ModelError
from graphkiln.runtime.frameworks import FILE_CONTENT
from graphkiln.store import Store

_ABSENT_FILE = FILE_CONTENT - 1


def read_asset(file: str, source: Source, store: Store) -> Message:
    """An absent file is only marked: many SavedModels name one that no output needs."""
    present = file in source.files
    content = store.get(source.files[file]) if present else file.encode()
    mark = FILE_CONTENT if present else _ABSENT_FILE
    return protos.Tensor(dtype=TYPE_CODES["string"], string_val=[content], version_number=mark)


def require_assets(graph: Graph) -> None:
    """Refuse a pruned graph that still reads an absent file."""
    for node in (node for node in graph.all_nodes() if node.op == "Const"):
        tensor = attribute(definition_of(node), "value")
        if tensor.version_number == _ABSENT_FILE:
            raise ModelError(
                f"The SavedModel's file {tensor.string_val[0].decode()} does not exist, and the "
                "outputs need it.",
                hint="Copy the SavedModel's whole folder again, or export the model again.",
            )
