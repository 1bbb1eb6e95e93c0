"""Capturing a source model: its files go into the store, so that later edits cannot reach a job."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace

from graphkiln.pipeline.readers import File, Reading, locations, read_alone
from graphkiln.runtime.container import MAGIC
from graphkiln.runtime.errors import ModelError
from graphkiln.store import Entry, Key, Store
from graphkiln.store.urls import Url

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

    @property
    def sha256(self) -> str:
        """The digest of all its files. For a single file, it is that file's."""
        listing = json.dumps([self.model, self.files], sort_keys=True)
        return hashlib.sha256(listing.encode()).hexdigest() if self.files else self.model

    def made(self, sha256: str) -> bool:
        """Say whether a .kiln file records this source. Those of 0.1.0 record only the graph."""
        return sha256 in (self.sha256, self.model)


def capture(location: str, store: Store) -> Entry:
    """Store one version of the model at a path or URL, with the files that it refers to."""
    return save_source(read_alone(lambda reading: put_model(location, store, reading)), store)


def put_model(location: str, store: Store, reading: Reading) -> Source:
    # Imported here because the frontends import `Source`.
    from graphkiln.pipeline.formats.onnx import files as onnx_file
    from graphkiln.pipeline.formats.tensorflow import checkpoint
    from graphkiln.pipeline.formats.tensorflow import files as tensorflow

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

    if locations.is_url(location):
        url = Url.parse(location)
        if url.path.endswith("/"):
            location = replace(url, path=f"{url.path}saved_model.pb").whole
    else:
        location = tensorflow.model_file(location)
    file = reading.open(location)
    model = _put(file, "The model", _LOOK_ALIKES, store)
    form = tensorflow.find_format(store.map(model), file.shown) or "onnx"
    if form == "onnx":
        names = onnx_file.external_files(store.map(model), file.shown)
        return Source(form, model, put_beside(names, "The external data"))
    role = "The SavedModel's file"
    files = put_beside(tensorflow.named_files(form, model, store, file.shown), role)
    if checkpoint.INDEX in files:
        files |= put_beside(checkpoint.data_files(store.map(files[checkpoint.INDEX])), role)
    # TensorFlow too loads a model that has lost an asset which no output needs.
    files |= put_beside(tensorflow.asset_files(form, model, store), role, optional=True)
    return Source(form, model, files, tensorflow.installed_version())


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
            # An ONNX file opens with its IR version, and then may spell anything.
            if head.startswith(magic, offset) and not head.startswith(b"\x08"):
                raise ModelError(f"{file.shown} is {kind}.", f"{remedy}.")

    return file.put(store, role, check_head=check)
