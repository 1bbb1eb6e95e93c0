"""Recognising and capturing PyTorch's models, for which PyTorch itself is not needed."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath

from graphkiln.pipeline.formats.archives import ZIP_MAGIC, member_names
from graphkiln.pipeline.formats.converted import Converted
from graphkiln.pipeline.formats.format import PutBeside, Source
from graphkiln.pipeline.formats.onnx.format import Onnx
from graphkiln.pipeline.formats.original import Original
from graphkiln.pipeline.formats.pytorch import program_file, repository
from graphkiln.pipeline.readers import locations
from graphkiln.store import Key, Store
from graphkiln.store.urls import Url


class _PyTorch(Converted):
    family = "pytorch"
    extra = "torch"
    target = Onnx()


class ExportedProgram(_PyTorch):
    name = "pt2"
    framework = "PyTorch"
    suffix = ".pt2"
    file_name = "model.pt2"
    magic = (ZIP_MAGIC,)

    def recognises(self, data: memoryview, name: str) -> bool:
        return any(map(program_file.MARK.fullmatch, member_names(data)))

    def capture(self, model: Key, name: str, put_beside: PutBeside, store: Store) -> Source:
        program_file.check(store.map(model), name)
        return Source(self.name, model)

    def load(self, path: Path) -> Original:
        from graphkiln.pipeline.formats.pytorch.program import Program

        return Program(path)


class Transformers(_PyTorch):
    """Its configuration stands for the model, and the weights are files beside that."""

    name = framework = "transformers"
    suffix = ".json"
    file_name = repository.CONFIG

    def locate(self, location: str) -> str:
        if locations.repository_name(location):
            url = Url.parse(location)
            return replace(url, path=f"{url.path}/{self.file_name}").whole
        file = locations.local(location) / self.file_name
        return str(file) if not locations.is_url(location) and file.is_file() else location

    def recognises(self, data: memoryview, name: str) -> bool:
        is_named = PurePosixPath(name).name == self.file_name
        return is_named and re.match(rb"\s*\{", bytes(data[:256])) is not None

    def capture(self, model: Key, name: str, put_beside: PutBeside, store: Store) -> Source:
        return Source(self.name, model, repository.capture_files(model, name, put_beside, store))

    def saved_path(self, source: Source, named: Path) -> Path:
        return named.with_name(named.stem) / self.file_name

    def load(self, path: Path) -> Original:
        from graphkiln.pipeline.formats.pytorch.pretrained import Pretrained

        return Pretrained(path)
