"""Capturing a source model: its files go into the store, so that later edits cannot reach a job."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from itertools import chain

from graphkiln.pipeline import locations
from graphkiln.runtime.errors import ModelError
from graphkiln.store import Entry, Key, Store

_RECORD_VERSION = 1
_EXPORT = "Export the model to ONNX first"

# What people pass by mistake, by the bytes at an offset: (offset, bytes, what it is, remedy).
_LOOK_ALIKES = (
    (
        0,
        b"version https://git-lfs",
        "a Git LFS pointer, not the file itself",
        "Run `git lfs pull` in its repository",
    ),
    (0, b"PK\x03\x04", "a zip archive, as PyTorch and Keras save", f"Unpack it, or: {_EXPORT}"),
    (0, b"\x80\x02", "a Python pickle", f"{_EXPORT}, with torch.onnx.export"),
    (0, b"\x89HDF", "an HDF5 file", _EXPORT),
    (0, b"\x1f\x8b", "a gzip archive", "Unpack it first"),
    (0, b"GGUF", "a GGUF file", "Use the model's ONNX export"),
    (0, b"<", "a web page or XML", "Download the raw file, not the page that shows it"),
    (4, b"TFL3", "a TensorFlow Lite model", "Use the model that it was converted from"),
    (4, b"ORTM", "an ONNX Runtime .ort file", "Use the .onnx file that it was converted from"),
    (8, b'{"', "a safetensors file, which holds weights but no graph", _EXPORT),
)


@dataclass(frozen=True)
class Source:
    """A captured model. It holds no file name of the model's, so equal content is one source."""

    format: str
    model: Key
    files: Mapping[str, Key] = field(default_factory=dict)  # By the model's own names for them.


def capture(location: str, store: Store) -> Entry:
    """Store the model at a path or URL, with the files that it refers to."""
    # Imported here because the frontends import `Source`.
    from graphkiln.pipeline.frontends.onnx_file import external_files

    name = locations.shown(location)
    model = store.put_stream(_checked(locations.read(location, "The model"), name))
    files = {}
    for file in external_files(store.map(model), name):
        chunks = locations.read(locations.beside(location, file), "The model's external data")
        files[file] = store.put_stream(_checked(chunks, file, is_model=False))
    record = {"version": _RECORD_VERSION, **asdict(Source("onnx", model, files))}
    key = store.put(json.dumps(record, sort_keys=True).encode())
    return Entry(key, (model, *files.values()))


def load_source(key: Key, store: Store) -> Source:
    record = json.loads(store.get(key))
    return Source(record["format"], record["model"], record["files"])


def _checked(chunks: Iterator[bytes], name: str, is_model: bool = True) -> Iterator[bytes]:
    """Refuse a file by its first bytes, before any of it is stored."""
    head = next(chunks, b"")
    if is_model and not head:
        raise ModelError(f"{name} is empty.", "Download or export the model again.")
    for offset, magic, kind, remedy in _LOOK_ALIKES if is_model else _LOOK_ALIKES[:1]:
        # An ONNX file opens with its IR version, and then may spell anything.
        if head.startswith(magic, offset) and not head.startswith(b"\x08"):
            raise ModelError(f"{name} is {kind}.", f"{remedy}.")
    return chain([head], chunks)
