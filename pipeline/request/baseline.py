"""The model that a build would replace, and what comparing the two has found. Both are JSON."""

from typing import TypedDict

from graphkiln.store import Key


class Baseline(TypedDict):
    artefact: Key
    source: Key
    occasion: str  # Nothing that was timed on another is used again.
    max_slowdown: float | None  # What timing must tell it from. With None, nothing is timed.
    judges_error: bool
    judged_by: tuple[str, Key | None, str]  # The compiler, data and metric of its own verdict.


class Comparison(TypedDict, total=False):
    slowdown: float  # 0.3 if the new model takes 30% longer, and negative if it is faster.
    ms: float
    baseline_ms: float
    measurements: int
    untimed: str  # Why there is no `slowdown`.
    baseline_error: float  # Only if its own verdict was by another compiler, data or metric.
    unjudged: str  # Why that could not be found.
