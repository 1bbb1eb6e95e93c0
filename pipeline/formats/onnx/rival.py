"""ONNX Runtime as the rival of a model built from ONNX."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from graphkiln.pipeline.formats.format import Source
from graphkiln.pipeline.formats.onnx.files import read_model
from graphkiln.pipeline.formats.onnx.sessions import point_at_files, restated
from graphkiln.pipeline.formats.rival import Rival, Run
from graphkiln.pipeline.readers import locations
from graphkiln.runtime.description import Description
from graphkiln.store import Store


@dataclass(frozen=True)
class OnnxRival(Rival):
    name = "ONNX Runtime"
    obeys_outputs = False

    model: Path | bytes
    threads: int
    libraries: tuple[str, ...]
    entries: Mapping[str, str] = field(default_factory=dict)

    def _load(self) -> Run:
        from graphkiln.runtime.frameworks.onnx_runtime import load_session  # Which is timed too.

        session = load_session(self.model, self.libraries, self.threads, self.entries, True)
        return partial(session.run, None)


@contextmanager
def open_rival(
    source: Source, store: Store, location: str, built: Description, threads: int
) -> Iterator[Rival]:
    """ONNX Runtime gets the source as local files, unless it cannot read their opsets."""
    libraries = tuple(json.loads(built.options).get("custom_op_libraries", ()))
    written = read_model(source, store)
    if (readable := restated(written)).opset_import != written.opset_import:
        entries = point_at_files(readable, store)
        yield OnnxRival(readable.SerializeToString(), threads, libraries, entries)
    elif not locations.is_url(location):
        yield OnnxRival(Path(location).expanduser(), threads, libraries)
    else:
        with tempfile.TemporaryDirectory(prefix="graphkiln-") as folder:
            for name, key in {source.model: source.model, **source.files}.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                store.export(key, Path(folder, name))
            yield OnnxRival(Path(folder, source.model), threads, libraries)
