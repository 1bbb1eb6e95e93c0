"""Recognising TensorFlow's files without parsing or importing anything."""

import re
from dataclasses import replace
from pathlib import PurePosixPath

from graphkiln.pipeline.readers import locations
from graphkiln.runtime.errors import ModelError
from graphkiln.store.urls import Url

FROZEN, SAVED_MODEL = "graphdef", "saved_model"

FREEZE = (
    "Give a SavedModel (model.export in Keras, or tf.saved_model.save), or freeze the graph with "
    "convert_variables_to_constants_v2, or in TensorFlow 1 with "
    "tf.graph_util.convert_variables_to_constants."
)

TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
"""What a checkpoint's index ends with."""

_HEAD_BYTES = 1 << 16
_TEXT = re.compile(
    rb"(?:\s|#[^\n]*\n)*(?:(node|library|versions)\s*:?\s*[{<]|saved_model_schema_version|meta_graphs)"
)
_CHECKPOINT_NAME = re.compile(r"^checkpoint$|\.(ckpt(-\d+)?|meta|index|data-\d{5}-of-\d{5})$")


def model_file(location: str) -> str:
    """Return the file that a SavedModel's folder stands for, and any other location as it is."""
    if locations.is_url(location):
        url = Url.parse(location)
        is_folder = url.path.endswith("/")
        return replace(url, path=f"{url.path}saved_model.pb").whole if is_folder else location
    path = locations.local(location)
    for file in (path / "saved_model.pb", path / "saved_model.pbtxt"):
        if file.is_file():
            return str(file)
    index = path.parent / f"{path.name}.index"
    if (path / "checkpoint").is_file() or (index.is_file() and not path.exists()):
        raise _checkpoint_error(location)
    return location


def format_of(data: memoryview, name: str) -> str | None:
    """Return which of TensorFlow's formats a file is in, if any."""
    head = bytes(data[:_HEAD_BYTES])
    if text := _TEXT.match(head):
        return FROZEN if text[1] else SAVED_MODEL
    if head.startswith(b"\x08\x01\x12"):  # An ONNX file opens with an IR version above 1.
        return SAVED_MODEL
    named = _CHECKPOINT_NAME.search(PurePosixPath(name).name)
    known = data[-8:] == TABLE_MAGIC or head.startswith(b"model_checkpoint_path")
    if known or (named and not head.startswith(b"\x08")):
        raise _checkpoint_error(name)
    # A node, with its name first; or the library or the versions, as some writers order them.
    return FROZEN if re.match(rb"[\x0a\x12][\x80-\xff]{0,4}[\0-\x7f]\x0a|\x22.\x08", head) else None


def is_text(data: bytes | memoryview) -> bool:
    return _TEXT.match(bytes(data[:_HEAD_BYTES])) is not None


def _checkpoint_error(name: str) -> ModelError:
    return ModelError(
        f"{name} is a TensorFlow checkpoint, or part of one: a state of training, not a model.",
        f"Restore it in TensorFlow first. {FREEZE}",
    )
