"""How far a channel's model has fallen behind its best release, in steps that each passed a gate.

A job's *drift* has a factor for "time" and one for "error". Each is a product of ratios that were
found side by side, so it outlasts a change of machine, data or metric. A promotion resets both.
"""

from typing import Literal

from graphkiln.pipeline.request.baseline import Comparison
from graphkiln.tasks.records.jobs import Job

# Smaller errors come and go with rounding. They are fp32's default tolerance, the cosine of a
# difference several times as large, and one changed position in fifty.
NEGLIGIBLE_ERRORS = {"max": 2e-4, "cosine": 1e-6, "top1": 0.02}

# So much of each slowdown is put down to noise, while a gain counts in full. Noise therefore wears
# a drift down, where a plain product would wander until it crossed any limit.
_NOISE = 1.03


def drift_of(old: Job, kind: Literal["time", "error"], share: float | None) -> float:
    """A drift beyond the gate's share was released under a looser one, which is as a promotion."""
    factor = (old.drift or {}).get(kind, 1.0)
    return factor if share is not None and factor <= 1 + share else 1.0


def slowdown_left(old: Job, share: float) -> float:
    """Return how much slower than this model its successor may be."""
    return min(share, _NOISE * (1 + share) / drift_of(old, "time", share) - 1)


def drift_after(
    old: Job, new: Job, max_slowdown: float | None, max_error_growth: float | None
) -> dict[str, float] | None:
    time, error = drift_of(old, "time", max_slowdown), drift_of(old, "error", max_error_growth)
    found = new.comparison or Comparison()
    ratio = 1 + found.get("slowdown", 0)
    time *= min(ratio, max(1, ratio / _NOISE))
    if old.artefact != new.artefact and old.verified and new.verified and "unjudged" not in found:
        least = NEGLIGIBLE_ERRORS[new.spec.metric]
        before = found.get("baseline_error", old.difference)
        error *= max(new.difference or 0, least) / max(before or 0, least)
    return {kind: by for kind, by in (("time", time), ("error", error)) if by > 1} or None
