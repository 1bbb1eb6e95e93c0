"""Recognising and capturing Keras's files, for which Keras itself is not needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphkiln.pipeline.formats.archives import ZIP_MAGIC, member_names
from graphkiln.pipeline.formats.converted import Converted
from graphkiln.pipeline.formats.format import PutBeside, Source
from graphkiln.pipeline.formats.keras import configuration
from graphkiln.pipeline.formats.original import Original
from graphkiln.pipeline.formats.rival import Rival
from graphkiln.pipeline.formats.tensorflow.format import SavedModel
from graphkiln.runtime.description import Description
from graphkiln.store import Key, Store

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


class _Keras(Converted):
    family = "keras"
    framework = "Keras"
    extra = "tensorflow"
    target = SavedModel()

    def load(self, path: Path) -> Original:
        configuration.check_file(path)
        from graphkiln.pipeline.formats.keras.model import KerasModel

        return KerasModel(path)

    @contextmanager
    def open_rival(
        self, source: Source, store: Store, location: str | None, built: Description, threads: int
    ) -> Iterator[Rival]:
        """Keras is served as a SavedModel. Called layer by layer, it would be an easy rival."""
        assert source.conversion
        with self.target.open_rival(source.conversion, store, None, built, threads) as rival:
            yield rival


class KerasArchive(_Keras):
    name = "keras"
    suffix = ".keras"
    file_name = "model.keras"
    magic = (ZIP_MAGIC,)

    def recognises(self, data: memoryview, name: str) -> bool:
        return {configuration.CONFIG, "metadata.json"} <= {*member_names(data)}

    def capture(self, model: Key, name: str, put_beside: PutBeside, store: Store) -> Source:
        configuration.check_archive(store.map(model), name)
        return Source(self.name, model)


class KerasHdf5(_Keras):
    name = "h5"
    suffix = ".h5"
    file_name = "model.h5"
    magic = (_HDF5_MAGIC,)

    def recognises(self, data: memoryview, name: str) -> bool:
        return data[: len(_HDF5_MAGIC)] == _HDF5_MAGIC

    def capture(self, model: Key, name: str, put_beside: PutBeside, store: Store) -> Source:
        return Source(self.name, model)  # Reading it takes h5py, so it is checked as it is loaded.
