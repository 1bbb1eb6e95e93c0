"""The metrics `cosine` and `top1`, which judge the vectors along an output's last axis."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.request.metrics import Metric
from graphkiln.pipeline.verify.compare import Difference, Gauge, gaps, is_float

Counts = Mapping[tuple[str, Hashable], tuple[int, int]]
"""By output and row: the positions whose largest element is another one, and all positions."""


class _VectorGauge(Gauge):
    """Has one error for each position, which is an index on all axes but the last."""

    def errors(self, got: NDArray[Any] | None, truth: NDArray[Any] | None = None) -> NDArray[Any]:
        truth = self.expected if truth is None else truth
        if got is None or not got.shape == truth.shape == self.expected.shape:
            return np.full((self.rows, 1), np.inf)
        real = self._real()
        errors = self._vector_errors(got.astype(np.float64), truth.astype(np.float64), real)
        errors[(np.isinf(gaps(got, truth)) & real).any(-1)] = np.inf  # A misplaced NaN or infinity.
        return errors.reshape(self.rows, -1)

    def difference(
        self, got: NDArray[Any] | None, row: int = 0, numbers: Sequence[int] = ()
    ) -> Difference:
        errors = self.errors(got)[row]
        if self.misfit(got) or (error := float(errors.max())) == math.inf:
            return Gauge(self.expected, self.rows, self.counted).difference(got, row, numbers)
        index = np.unravel_index(row * errors.size + int(errors.argmax()), self.expected.shape[:-1])
        return Difference(error, f"is off by {error:.2g} in cosine at {self.place(index, numbers)}")

    def _real(self) -> NDArray[np.bool_]:
        return np.broadcast_to(True if self.counted is None else self.counted, self.expected.shape)

    def _vector_errors(self, got: Any, truth: Any, real: NDArray[np.bool_]) -> NDArray[Any]:
        raise NotImplementedError


class CosineGauge(_VectorGauge):
    def _vector_errors(self, got: Any, truth: Any, real: NDArray[np.bool_]) -> NDArray[Any]:
        ours, theirs = (_direction(np.where(real & np.isfinite(x), x, 0)) for x in (got, truth))
        # For unit vectors this is 1 - cosine, without the cancellation.
        errors = np.square(ours - theirs).sum(-1) / 2
        return np.where(ours.any(-1) == theirs.any(-1), errors, 1.0)


class Top1Gauge(_VectorGauge):
    """A position's error is 1 if its largest element is another one, unless the two are tied."""

    def counts(self, got: NDArray[Any] | None) -> list[tuple[int, int]]:
        """Return for each row how many positions have changed, and how many there are."""
        changed = np.count_nonzero(self.errors(got), axis=1)
        return list(zip(changed.tolist(), self._positions().sum(1).tolist(), strict=True))

    def _positions(self) -> NDArray[np.bool_]:
        return np.asarray(self._real().any(-1)).reshape(self.rows, -1)

    def _vector_errors(self, got: Any, truth: Any, real: NDArray[np.bool_]) -> NDArray[Any]:
        ours, theirs = (np.where(real & ~np.isnan(x), x, -np.inf) for x in (got, truth))
        picked = np.take_along_axis(theirs, ours.argmax(-1, keepdims=True), -1)[..., 0]
        return np.asarray(picked < theirs.max(-1), np.float64)


class LabelGauge(Top1Gauge):
    """For `top1` on integers or strings, each of which is a position's label already."""

    def errors(self, got: NDArray[Any] | None, truth: NDArray[Any] | None = None) -> NDArray[Any]:
        errors = Gauge.errors(self, got, truth)
        return errors if self.misfit(got) else np.minimum(errors, 1)

    def _positions(self) -> NDArray[np.bool_]:
        return self._real().reshape(self.rows, -1)


def gauge_by(metric: Metric, gauge: Gauge, rows: int, is_output: bool) -> Gauge:
    """Return the metric's gauge, or the one of `max` if the tensor has no vectors to judge.

    `rows` counts those of the inputs. `is_output` is false for a part of a sequence or a map.
    """
    tensor, parts = gauge.expected, (gauge.expected, gauge.rows, gauge.counted)
    if metric == "max" or not tensor.size:
        return gauge
    if not is_float(tensor):
        return LabelGauge(*parts) if metric == "top1" and is_output else gauge
    if tensor.dtype.kind == "c" or tensor.shape[-1:] in [(), (1,)] or tensor.shape == (rows,):
        return gauge
    return CosineGauge(*parts) if metric == "cosine" else Top1Gauge(*parts)


@dataclass
class Shares:
    """Adds up `top1` over many runs. A row that is run twice counts once, at its worst."""

    _counts: dict[tuple[str, Hashable], tuple[int, int]] = field(default_factory=dict)

    def add(self, counts: Counts) -> None:
        for key, count in counts.items():
            self._counts[key] = max(count, self._counts.get(key, count))

    def totals(self) -> dict[str, tuple[int, int]]:
        """Return by output the positions that have changed, and all positions."""
        totals: dict[str, tuple[int, int]] = defaultdict(lambda: (0, 0))
        for (output, _), (changed, positions) in self._counts.items():
            totals[output] = totals[output][0] + changed, totals[output][1] + positions
        return dict(totals)

    def by_output(self) -> dict[str, float]:
        return {name: changed / max(all_, 1) for name, (changed, all_) in self.totals().items()}


def count_changes(
    key: tuple[str, str], gauge: Gauge, got: NDArray[Any] | None, rows: Sequence[int]
) -> Counts:
    """Count for `top1`, if that is the gauge. `rows` are the data's, if the inputs hold any."""
    if not isinstance(gauge, Top1Gauge):
        return {}
    names: Sequence[Hashable] = rows if len(rows) == gauge.rows else [(*rows, gauge.expected.shape)]
    counts = zip(names, gauge.counts(got), strict=True)
    return {(key[0], (key[1], row)): count for row, count in counts}


def _direction(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    largest = np.abs(vectors).max(-1, keepdims=True)
    scaled = vectors / np.where(largest > 0, largest, 1)  # So that no square overflows.
    directions: NDArray[np.float64] = scaled / np.maximum(
        np.linalg.norm(scaled, axis=-1, keepdims=True), 1
    )
    return directions
