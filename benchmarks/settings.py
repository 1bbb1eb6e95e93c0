"""What the command line asked for, and how GraphKiln compiles under it."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import graphkiln
from benchmarks.corpus import EVERY_MODEL, MODELS, Model
from graphkiln.runtime import read_description


@dataclass(frozen=True)
class Settings:
    names: Sequence[str]
    threads: Sequence[int]
    seconds: float
    rounds: int
    peers: Sequence[str]
    options: Mapping[str, Any]
    batch: int | None
    sequence: int | None
    tasks: int
    iree: Path | None
    folder: Path  # Removed at the end.

    def models(self, *default: str) -> list[Model]:
        """Return the models asked for, or else a suite's own, or else the whole corpus."""
        models = [EVERY_MODEL[name] for name in self.names or default or MODELS]
        for axis, size in enumerate([self.batch, self.sequence]):
            models = [model.resized(axis, size) if size else model for model in models]
        return models

    def scratch(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def compile(
        self,
        source: Path,
        shapes: Mapping[str, list[int]] | None,
        verify: bool = False,
        **options: Any,
    ) -> Path:
        """Compile, by default unverified: the suites measure the error themselves."""
        path = self.scratch() / f"{source.stem}.kiln"
        graphkiln.compile(
            source, path, shapes=shapes, options={**self.options, **options}, verify=verify
        )
        return path


def framework_nodes(path: Path) -> int:
    placements = read_description(path).gears[0].placements
    return sum(placement.engine == "framework" for placement in placements)
