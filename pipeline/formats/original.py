"""The model of a converted source, as its own framework has it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from graphkiln.pipeline.formats.rival import Feeds
from graphkiln.pipeline.graph.signature import Bounds


class Export(NamedTuple):
    path: Path  # Of the main file.
    ranges: Mapping[str, Bounds] | None = None  # The sizes outside which it may be wrong.


class Original(ABC):
    @abstractmethod
    def run(self, feeds: Feeds, threads: int) -> dict[str, Any]:
        """Inputs and outputs are arrays, with the names that the exported model gives them."""

    @abstractmethod
    def export(self, folder: Path) -> Export:
        """Write the model in the format that is compiled."""


def gist(error: BaseException) -> str:
    """Return the first line of the first cause. Exporters wrap it in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip() or type(error).__name__).partition("\n")[0][:400].rstrip(".")
