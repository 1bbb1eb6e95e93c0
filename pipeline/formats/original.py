"""The model of a converted source, as its own framework has it."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from graphkiln.pipeline.formats.rival import Feeds


class Original(ABC):
    @abstractmethod
    def run(self, feeds: Feeds, threads: int) -> dict[str, Any]:
        """Inputs and outputs are arrays, with the names that the exported model gives them."""

    @abstractmethod
    def export(self, folder: Path) -> Path:
        """Write the model in the format that is compiled, and return its main file."""


def gist(error: BaseException) -> str:
    """Return the first line of the first cause. Exporters wrap it in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip() or type(error).__name__).partition("\n")[0][:400].rstrip(".")
