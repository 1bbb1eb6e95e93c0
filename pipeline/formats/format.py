"""A captured source model, and all that GraphKiln asks of its format."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from graphkiln.pipeline.formats.rival import Rival
from graphkiln.pipeline.graph.signature import Bounds, Signature
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.description import Description
from graphkiln.store import Key, Store

if TYPE_CHECKING:
    from graphkiln.pipeline.engines.engine import Framework
    from graphkiln.pipeline.formats.reference import Reference
    from graphkiln.pipeline.graph.model import Graph


@dataclass(frozen=True)
class Source:
    """A captured model. It holds no file name of the model's, so equal content is one source."""

    format: str
    model: Key
    files: Mapping[str, Key] = field(default_factory=dict)  # By the model's own names for them.
    # TensorFlow's or the exporter's, as cached results depend on it. ONNX Runtime's is in the
    # compiler's fingerprint.
    framework_version: str = ""
    conversion: "Source | None" = None  # What the convert stage has made of it.
    ranges: Mapping[str, Bounds] | None = None  # Of a conversion: the sizes that it holds for.

    @property
    def keys(self) -> tuple[Key, ...]:
        """The objects that it needs in the store."""
        return self.model, *self.files.values(), *(self.conversion.keys if self.conversion else ())

    @property
    def sha256(self) -> str:
        """The digest of all its files. For a single file, it is that file's."""
        listing = json.dumps([self.model, self.files], sort_keys=True)
        return hashlib.sha256(listing.encode()).hexdigest() if self.files else self.model

    def made(self, sha256: str) -> bool:
        """Say whether a .kiln file records this source. Those of 0.1.0 record only the graph."""
        return sha256 in (self.sha256, self.model)


class PutBeside(Protocol):
    """Stores files that a model names. `role` opens the message if one cannot be read."""

    def __call__(
        self, names: Iterable[str], role: str, optional: bool = False
    ) -> dict[str, Key]: ...


class Format(ABC):
    """Every capture loads every format's module, even if the cache then answers.

    So a method imports what it needs itself: above all its framework, and the compiler.
    """

    name: ClassVar[str]  # As a stored source records it.
    family: ClassVar[str]  # As the option `source_format` names it.
    suffix: ClassVar[str]
    magic: ClassVar[tuple[bytes, ...]] = ()  # A file that starts so is none of foreign.py's.
    extra: ClassVar[str] = ""  # That of extras.py which converts it, if it must be converted.

    def locate(self, location: str) -> str:
        """Return the file that a folder of this format stands for, and anything else as it is."""
        return location

    @abstractmethod
    def recognises(self, data: memoryview, name: str) -> bool:
        """Say whether a file is of this format, or raise ModelError to explain a near miss."""

    @abstractmethod
    def capture(self, model: Key, name: str, put_beside: PutBeside, store: Store) -> Source:
        """Check a model's file, which is in the store, and add the files that it refers to."""

    def saved_path(self, source: Source, named: Path) -> Path:
        """Say where a copy so named goes. One of several files gets a folder of its own."""
        return named.with_name(named.stem) / named.name if source.files else named

    @abstractmethod
    def read_signature(self, source: Source, store: Store, options: Options) -> Signature:
        """The options choose a TensorFlow model's signature and outputs, and so its inputs too."""

    def describe(self, source: Source, store: Store, with_shapes: bool) -> dict[str, Any]:
        """Describe a model without its weights, for JSON."""
        signature = self.read_signature(source, store, Options())
        return {
            "input": list(map(asdict, signature.inputs)),
            "output": list(map(asdict, signature.outputs)),
            "node": [{"name": name, "op_type": op} for name, op in signature.ops.items()],
        }

    @abstractmethod
    def import_graph(self, source: Source, store: Store, options: Options) -> "Graph": ...

    @abstractmethod
    def open_framework(self, options: Options) -> "Framework":
        """Return what runs the imported nodes that are not compiled."""

    @abstractmethod
    def open_reference(self, source: Source, store: Store, options: Options) -> "Reference":
        """Return what a build is verified against, or raise ReferenceFailure."""

    @abstractmethod
    def open_rival(
        self, source: Source, store: Store, location: str | None, built: Description, threads: int
    ) -> AbstractContextManager[Rival]:
        """Return what a build is timed against. The source's files may be at `location` too."""
