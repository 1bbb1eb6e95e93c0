"""Formats that their makers' exporter turns into another, which is then compiled.

The conversion gives the graph. The original, in its own framework, gives the right answers.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, ClassVar

from graphkiln.pipeline.formats.extras import how_to_install
from graphkiln.pipeline.formats.format import Format, Source
from graphkiln.pipeline.formats.original import Original, gist
from graphkiln.pipeline.formats.rival import Rival, Run
from graphkiln.pipeline.graph.signature import Signature
from graphkiln.pipeline.request.names import chosen_outputs
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.description import Description
from graphkiln.runtime.errors import GraphKilnError, ModelError
from graphkiln.store import Key, Store

if TYPE_CHECKING:
    from graphkiln.pipeline.engines.engine import Framework
    from graphkiln.pipeline.formats.reference import Reference
    from graphkiln.pipeline.graph.model import Graph


class Converted(Format):
    framework: ClassVar[str]  # As messages name it.
    target: ClassVar[Format]
    file_name: ClassVar[str]  # What its loader wants the model's file to be called.

    @abstractmethod
    def load(self, path: Path) -> Original:
        """Load the model, but refuse before its framework sees it any that would run code."""

    def convert(self, source: Source, store: Store) -> Source:
        """Return the model as a source of the target format, whose files are in the store."""
        with TemporaryDirectory(prefix="graphkiln-") as folder:
            original = self.open_original(source, store)
            with self._explaining("export"):
                path, ranges = original.export(Path(folder))

            def put_beside(
                names: Iterable[str], role: str, optional: bool = False
            ) -> dict[str, Key]:
                return {name: store.put_file(path.parent / name) for name in names}

            made = self.target.capture(store.put_file(path), "The conversion", put_beside, store)
        return replace(made, ranges=ranges or None)

    def open_original(self, source: Source, store: Store) -> Original:
        with self._laid_out(source, store) as path, self._explaining("load"):
            return self.load(path)

    def read_signature(self, source: Source, store: Store, options: Options) -> Signature:
        conversion = _conversion_of(source)
        signature = self.target.read_signature(conversion, store, options)
        return replace(signature, ranges=conversion.ranges or {})

    def import_graph(self, source: Source, store: Store, options: Options) -> "Graph":
        return self.target.import_graph(_conversion_of(source), store, options)

    def open_framework(self, options: Options) -> "Framework":
        return self.target.open_framework(options)

    def open_reference(self, source: Source, store: Store, options: Options) -> "Reference":
        from graphkiln.pipeline.formats.original_reference import OriginalReference

        converted = self.target.open_reference(_conversion_of(source), store, options)
        signature = self.read_signature(source, store, Options())
        own = [port.name for port in signature.outputs]
        wanted = chosen_outputs(signature, options) or own
        if not {*wanted} <= {*own}:
            return converted  # Only the conversion has names for inner tensors.
        return OriginalReference(
            self.framework, lambda: self.open_original(source, store), converted, wanted
        )

    @contextmanager
    def open_rival(
        self, source: Source, store: Store, location: str | None, built: Description, threads: int
    ) -> Iterator[Rival]:
        with self._laid_out(source, store) as path:
            yield _OriginalRival(self.framework, self, path, threads)

    @contextmanager
    def _laid_out(self, source: Source, store: Store) -> Iterator[Path]:
        """Make a folder with the captured files and no others, for a loader to look around in."""
        with TemporaryDirectory(prefix="graphkiln-") as folder:
            for name, key in {**source.files, self.file_name: source.model}.items():
                Path(folder, name).symlink_to(store.path(key).absolute())
            yield Path(folder, self.file_name)

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except (GraphKilnError, MemoryError):
            raise
        except ImportError as error:
            message = f"This model needs {self.framework}, which cannot be imported: {gist(error)}."
            raise ModelError(message, f"Install it: {how_to_install(self.extra)}") from None
        except Exception as error:  # A framework's errors share no base class.
            if isinstance(error, OSError) and error.errno:  # The machine's fault, as a full disk.
                raise
            raise ModelError(
                f"{self.framework} cannot {action} the model: {gist(error)}.",
                "Try the release that saved it, or export it to ONNX yourself and give that file.",
            ) from None


@dataclass(frozen=True)
class _OriginalRival(Rival):
    obeys_outputs = False

    name: str
    form: Converted
    path: Path
    threads: int

    def _load(self) -> Run:
        original = self.form.load(self.path)
        return lambda feeds: original.run(feeds, self.threads)


def _conversion_of(source: Source) -> Source:
    assert source.conversion, "It must come from `conversions.convert`."
    return source.conversion
