"""Capturing a source model: its files go into the store, so that later edits cannot reach a job."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from itertools import chain

from graphkiln.pipeline import locations
from graphkiln.runtime.container import MAGIC
from graphkiln.runtime.errors import ModelError
from graphkiln.store import Entry, Key, Store

_RECORD_VERSION = 1
_EXPORT = "Export the model to ONNX first"
_FROM_KERAS = "Load it in Keras, and give the folder that model.export writes"

_LookAlike = tuple[int, bytes, str, str]
"""What people pass by mistake: an offset, the bytes there, what the file is, and the remedy."""

_LFS_POINTER = (
    0,
    b"version https://git-lfs",
    "a Git LFS pointer, not the file itself",
    "Run `git lfs pull` in its repository",
)
_LOOK_ALIKES = (
    _LFS_POINTER,
    (
        0,
        b"PK\x03\x04",
        "a zip archive, as PyTorch, Keras and NumPy (.npz) save",
        "From PyTorch, export ONNX; from Keras, use model.export. Unpack any other archive",
    ),
    (0, b"\x80\x02", "a Python pickle", f"{_EXPORT}, with torch.onnx.export"),
    (0, b"\x93NUMPY", "a NumPy array, not a model", "Give the .onnx file or the SavedModel"),
    (0, b"\x89HDF", "an HDF5 file", _FROM_KERAS),
    (0, b"\x1f\x8b", "a gzip archive", "Unpack it first"),
    (0, MAGIC, "a .kiln file, which is compiled already", "Give its source model"),
    (0, b"GGUF", "a GGUF file", "Use the model's ONNX export"),
    (0, b"<", "a web page or XML", "Download the raw file, not the page that shows it"),
    (4, b"TFL3", "a TensorFlow Lite model", "Give the SavedModel that it was converted from"),
    (4, b"ORTM", "an ONNX Runtime .ort file", "Use the .onnx file that it was converted from"),
    (8, b'{"', "a safetensors file, which holds weights but no graph", _EXPORT),
)


@dataclass(frozen=True)
class Source:
    """A captured model. It holds no file name of the model's, so equal content is one source."""

    format: str
    model: Key
    files: Mapping[str, Key] = field(default_factory=dict)  # By the model's own names for them.
    # TensorFlow's, as cached results depend on it. ONNX Runtime's is in the compiler's fingerprint.
    framework_version: str = ""


def capture(location: str, store: Store) -> Entry:
    """Store the model at a path or URL, with the files that it refers to."""
    # Imported here because the frontends import `Source`.
    from graphkiln.pipeline.frontends import onnx_file
    from graphkiln.pipeline.frontends.tensorflow import checkpoint
    from graphkiln.pipeline.frontends.tensorflow import files as tensorflow

    def put_beside(names: Iterable[str], role: str) -> dict[str, Key]:
        return {n: _put(locations.beside(location, n), role, [_LFS_POINTER], store) for n in names}

    location = tensorflow.model_file(location)
    name = locations.shown(location)
    model = _put(location, "The model", _LOOK_ALIKES, store)
    form = tensorflow.find_format(store.map(model), name) or "onnx"
    if form == "onnx":
        files = put_beside(onnx_file.external_files(store.map(model), name), "The external data")
        return save_source(Source(form, model, files), store)
    role = "The SavedModel's file"
    files = put_beside(tensorflow.named_files(form, model, store, name), role)
    if checkpoint.INDEX in files:
        files |= put_beside(checkpoint.data_files(store.map(files[checkpoint.INDEX])), role)
    return save_source(Source(form, model, files, tensorflow.installed_version()), store)


def save_source(source: Source, store: Store) -> Entry:
    record = json.dumps({"version": _RECORD_VERSION, **asdict(source)}, sort_keys=True)
    return Entry(store.put(record.encode()), (source.model, *source.files.values()))


def load_source(key: Key, store: Store) -> Source:
    record = json.loads(store.get(key))
    if record["version"] != _RECORD_VERSION:
        raise ModelError(
            f"The model was captured by a newer GraphKiln, in version {record['version']} of the "
            f"format. This one reads version {_RECORD_VERSION}.",
            "Upgrade GraphKiln here, or submit the model again from this release.",
        )
    return Source(
        record["format"], record["model"], record["files"], record.get("framework_version", "")
    )


def _put(location: str, role: str, mistakes: Iterable[_LookAlike], store: Store) -> Key:
    """Store a file, unless its first bytes show that it is something else."""
    chunks = locations.read(location, role)
    head = next(chunks, b"")
    for offset, magic, kind, remedy in mistakes:
        # An ONNX file opens with its IR version, and then may spell anything.
        if head.startswith(magic, offset) and not head.startswith(b"\x08"):
            raise ModelError(f"{locations.shown(location)} is {kind}.", f"{remedy}.")
    if not locations.is_url(location) and (path := locations.local(location)).is_file():
        return store.put_file(path)
    return store.put_stream(chain([head], chunks))
