"""Each variant's time over a schedule's history."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from graphkiln.tasks.reports.documents import Document

_MARGIN = 4  # Percent of the width, at each side.
_HEIGHT = 75  # Percent. The axis' label has the rest.


@dataclass(frozen=True)
class Point:
    run: Document
    speed: Document
    x: str  # As SVG takes them.
    y: str


@dataclass(frozen=True)
class SpeedPlot:
    label: str
    points: list[Point]  # Oldest first.
    most_ms: float  # Time runs from 0.

    @property
    def lines(self) -> list[tuple[Point, Point]]:
        """Times on two kinds of CPU say nothing about each other, so no line joins them."""
        return [(a, b) for a, b in pairwise(self.points) if a.speed["cpu"] == b.speed["cpu"]]


def plot_speeds(runs: Sequence[Document]) -> list[SpeedPlot]:
    """Plot the variants of the newest run that measured any. `runs` are newest first."""
    measured = [run for run in reversed(runs) if run["speeds"]]
    series: dict[str, list[tuple[Document, Document]]] = defaultdict(list)
    for run in measured:
        for label, speed in run["speeds"].items():
            series[label].append((run, speed))
    return [_plot(label, series[label]) for run in measured[-1:] for label in run["speeds"]]


def _plot(label: str, series: Sequence[tuple[Document, Document]]) -> SpeedPlot:
    most_ms, steps = max(speed["ms"] for _, speed in series), len(series) - 1
    points = []
    for number, (run, speed) in enumerate(series):
        x = _MARGIN + (100 - 2 * _MARGIN) * (number / steps if steps else 1)
        y = 100 - _HEIGHT * speed["ms"] / most_ms
        points.append(Point(run, speed, f"{x:.1f}%", f"{y:.1f}%"))
    return SpeedPlot(label, points, most_ms)
