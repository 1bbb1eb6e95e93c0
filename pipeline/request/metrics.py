"""The ways to measure an error, and the check of a tolerance in one of them."""

import math
from typing import Literal, get_args

from graphkiln.runtime.errors import RequestError

Metric = Literal["max", "cosine", "top1"]
METRICS: tuple[Metric, ...] = get_args(Metric)
_MOST_PLAUSIBLE = 0.5  # Of a tolerance in cosine or top1.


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
    if known != "max" and tolerance is not None and tolerance > _MOST_PLAUSIBLE:
        meant = f"{1 - tolerance:.6g}" if tolerance <= 1 else "0.01, which is 1%"
        raise RequestError(
            f"A tolerance of {tolerance:g} in {known} would pass almost any model.",
            f"It is the error that you accept, not the agreement that you want. Try {meant}.",
        )
    return known


def accepted_error(
    recorded: tuple[float | None, str | None], tolerance: float | None, metric: str | None
) -> tuple[float | None, Metric]:
    """Complete what is given by what a file records. Its tolerance holds only in its own metric."""
    own_tolerance, own_metric = recorded[0], recorded[1] or "max"
    metric = own_metric if metric is None else metric
    if tolerance is None and metric == own_metric:
        tolerance = own_tolerance
    return tolerance, checked_metric(metric, tolerance)
