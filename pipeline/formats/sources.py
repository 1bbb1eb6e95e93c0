"""Capturing a source model: its files go into the store, so that later edits cannot reach a job."""

import json
from collections.abc import Iterable
from dataclasses import asdict, replace

from graphkiln.pipeline.formats.format import Source
from graphkiln.pipeline.formats.table import FORMATS
from graphkiln.pipeline.readers import File, Reading, read_alone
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


def capture(location: str, store: Store) -> Entry:
    """Store one version of the model at a path or URL, with the files that it refers to."""
    return save_source(read_alone(lambda reading: put_model(location, store, reading)), store)


def put_model(location: str, store: Store, reading: Reading) -> Source:
    def put_beside(names: Iterable[str], role: str, optional: bool = False) -> dict[str, Key]:
        keys = {}
        for name in names:
            other = reading.open_beside(file, name)
            try:
                keys[name] = _put(other, role, [_LFS_POINTER], store)
            except ModelError:
                if not (optional and other.is_missing):
                    raise
        return keys

    for each in FORMATS:
        location = each.locate(location)
    file = reading.open(location)
    model = _put(file, "The model", _LOOK_ALIKES, store)
    found = next(each for each in FORMATS if each.recognises(store.map(model), file.shown))
    return found.capture(model, file.shown, put_beside, store)


def save_source(source: Source, store: Store) -> Entry:
    record = json.dumps({"version": _RECORD_VERSION, **asdict(source)}, sort_keys=True)
    entry = Entry(store.put(record.encode()), (source.model, *source.files.values()))
    if source.files:  # Its digest is the key of no object, so `find_source` needs a way to it.
        store.remember(source.sha256, entry)
    return entry


def find_source(sha256: str, like: Source, store: Store) -> Key:
    """Return the source that a .kiln file records, or `like` if the store no longer has that."""
    if not like.made(sha256):
        if entry := store.lookup(sha256):
            return entry.key
        if store.check(sha256):
            like = replace(like, model=sha256)
    return save_source(like, store).key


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


def _put(file: File, role: str, mistakes: Iterable[_LookAlike], store: Store) -> Key:
    """Store a file, unless its first bytes show that it is something else."""

    def check(head: bytes) -> None:
        for offset, magic, kind, remedy in mistakes:
            if head.startswith(magic, offset) and not any(
                head.startswith(f.magic) for f in FORMATS
            ):
                raise ModelError(f"{file.shown} is {kind}.", f"{remedy}.")

    return file.put(store, role, check_head=check)
