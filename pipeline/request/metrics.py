"""The ways to measure an error, and the check of a tolerance in one of them."""

import math
from typing import Literal, get_args

from graphkiln.runtime.errors import RequestError

Metric = Literal["max", "cosine", "top1"]
METRICS: tuple[Metric, ...] = get_args(Metric)


def check_tolerance(tolerance: object) -> None:
    if tolerance is not None and not (
        isinstance(tolerance, int | float) and 0 <= tolerance < math.inf
    ):
        raise RequestError(f"The tolerance is {tolerance!r}.", "Give a number such as 1e-3.")


def checked_metric(metric: object, tolerance: float | None) -> Metric:
    """Return the metric, or the default for None, if it can be used with this tolerance."""
    check_tolerance(tolerance)
    known = next((name for name in METRICS if name == ("max" if metric is None else metric)), None)
    if known is None:
        raise RequestError(f"The metric is {metric!r}.", f"Give one of {', '.join(METRICS)}.")
    if known != "max" and tolerance is None:
        raise RequestError(
            f"The metric {known} has no default tolerance.",
            "Say how much error you accept, as in --tolerance 0.005.",
        )
    return known
