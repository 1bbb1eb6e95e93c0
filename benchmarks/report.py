"""A suite's result: a Markdown table that prints as it grows, and that the docs include."""

import os
import platform
import re
import statistics
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from graphkiln.pipeline.engines.cpu.targets import find_target

DOCS = Path(__file__).parents[1] / "docs"


class Report:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.speedups: dict[str, dict[str, float]] = {}  # To plot: by series, then by model.
        self._widths: list[int] = []

    def table(self, *columns: str, first_width: int = 20) -> None:
        self._widths = [first_width, *(max(len(column), 6) for column in columns[1:])]
        self.row(*columns)
        rules = ["-" * (width + 1) + ":" for width in self._widths[1:]]
        self._add("|".join(["", "-" * (first_width + 2), *rules, ""]))

    def row(self, label: str, *cells: object) -> None:
        padded = [str(cell).rjust(w) for cell, w in zip(cells, self._widths[1:], strict=True)]
        self._add(f"| {' | '.join([label.ljust(self._widths[0]), *padded])} |")

    def say(self, sentence: str) -> None:
        self._add(f"\n{sentence}")

    def write(self, suite: str) -> None:
        """Replace the suite's block, on the page of the manual that has it."""
        start, end = f"<!-- {suite} -->", f"<!-- /{suite} -->"
        (page,) = (page for page in DOCS.glob("*.md") if start in page.read_text())
        block = "\n".join([start, "\n".join(self.lines).strip(), end])
        page.write_text(re.sub(f"(?s){start}.*{end}", lambda _: block, page.read_text()))

    def _add(self, line: str) -> None:
        self.lines.append(line)
        print(line, flush=True)


def milliseconds(seconds: float) -> str:
    value = seconds * 1e3
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}x"


def count_threads(threads: int) -> str:
    return f"{threads} thread{'s' * (threads > 1)}"


def summarise(ratios: Sequence[float]) -> str:
    mean = statistics.geometric_mean(ratios)
    return f"geometric mean {times(mean)}, from {times(min(ratios))} to {times(max(ratios))}"


def describe_machine(peers: Sequence[str]) -> str:
    cpu = platform.machine()
    with suppress(OSError):
        text = Path("/proc/cpuinfo").read_text()
        facts = dict(re.findall(r"(?m)^(model name|cpu family|model)\s*: (.*)", text))
        if len(facts) == 3:
            cpu = f"{facts['model name']}, family {facts['cpu family']}, model {facts['model']}"
    versions = ", ".join(f"{peer} {metadata.version(peer)}" for peer in peers)
    system = f"{platform.system()}, Python {platform.python_version()}"
    target = find_target("host").name
    return f"Measured for {target} on {os.cpu_count()} CPUs ({cpu}), {system}, {versions}."
