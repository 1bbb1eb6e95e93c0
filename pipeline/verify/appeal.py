"""Whether a difference from the reference is a fault, or only rounding that fell another way."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.formats.reference import (
    TOLERANCES,
    Arrays,
    Noise,
    Reference,
    ReferenceFailure,
)
from graphkiln.pipeline.verify.compare import Gauge, Tensors, is_float, tensors_of

# A model is shaken by this share of the tolerance: 1e-5 for fp32, which rounding can reach.
_NOISE_SHARE = 1 / 20
_NOISE_SEEDS = 3
# About this share of quantized numbers lies within float32's rounding of a tie.
_CODES_ON_TIES = 1e-4


class Check:
    """One tensor of the built model's outputs, and how each of its rows stands."""

    def __init__(
        self, key: tuple[str, str], gauge: Gauge, got: NDArray[Any] | None, tolerance: float
    ) -> None:
        self.key, self.gauge, self.got, self.tolerance = key, gauge, got, tolerance
        self.errors = gauge.row_errors(got)
        self.wrong = self.errors > tolerance
        self.unsteady = np.zeros_like(self.wrong)  # The reference is as far from itself.
        self.by_exact = False  # Some row's error is from the float64 result.

    @property
    def output(self) -> str:
        return self.key[0]

    @property
    def is_discrete(self) -> bool:
        return not is_float(self.gauge.expected)

    def acquit(self) -> None:
        self.errors[:], self.wrong[:] = 0, False

    def own_of(self, tensors: Tensors) -> NDArray[Any] | None:
        """Pick this tensor from another run's, rounded to the type that it has here."""
        tensor = tensors.get(self.key)
        if tensor is None or self.is_discrete:
            return tensor
        with np.errstate(over="ignore"):
            return tensor.astype(self.gauge.expected.dtype, copy=False)


def comparable_tensors(outputs: Arrays, scores: Collection[str]) -> Tensors:
    """Split outputs into tensors, with -inf for every masked attention score."""
    tensors = tensors_of(outputs)
    for key, x in tensors.items():
        if key[0] in scores and x.dtype.kind == "f":
            tensors[key] = np.where(x < np.finfo(x.dtype).min * 0.99, x.dtype.type(-np.inf), x)
    return tensors


@dataclass(frozen=True)
class Appeal:
    """Hears outputs of one arithmetic, so that none hides behind a coarser one."""

    reference: Reference
    feeds: Arrays
    arithmetic: str
    is_hard: bool  # Such inputs may be outside the model's domain, and are full of ties.

    def hear(self, checks: Sequence[Check]) -> None:
        """Clear the rows that can be excused. Raise `OutsideDomain` if hard inputs are."""
        for check in filter(self._is_codes, checks):
            distances = _code_distances(check.got, check.gauge)
            if distances.max(initial=0) <= 1 and distances.sum() <= _CODES_ON_TIES * distances.size:
                check.acquit()
        # Hard inputs are often ill-conditioned, and other inputs seldom: the likelier goes first.
        grounds = [self._by_exact_result, self._by_second_opinions]
        for ground in reversed(grounds) if self.is_hard else grounds:
            if wrong := [check for check in checks if check.wrong.any()]:
                ground(wrong)

    def _is_codes(self, check: Check) -> bool:
        return check.output in self.reference.survey.codes and not check.gauge.misfit(check.got)

    def _excusable(self, check: Check) -> NDArray[np.bool_]:
        """A tolerance tighter than usual is the user's demand, which rounding does not waive."""
        return check.wrong & (check.errors > TOLERANCES[self.arithmetic])

    def _by_exact_result(self, checks: Sequence[Check]) -> None:
        """Where the two disagree, the one that is nearer to the float64 result is right."""
        try:
            exact = self._tensors(self.reference.run_exactly(self.feeds))
        except ReferenceFailure:
            return
        for check in checks:
            gauge, truth = check.gauge, check.own_of(exact)
            if truth is None or truth.shape != gauge.expected.shape or gauge.misfit(check.got):
                continue
            errors = gauge.errors(check.got)
            disputed = errors > check.tolerance
            ours, theirs = (
                gauge.errors(side, truth).max(1, where=disputed, initial=0)
                for side in (check.got, gauge.expected)
            )
            is_nearer = self._excusable(check) & np.isfinite(ours) & (ours <= theirs)
            right = is_nearer | (check.wrong & (ours <= check.tolerance))
            agreed = errors.max(1, where=~disputed, initial=0)
            check.errors[right] = np.maximum(ours, agreed)[right]
            check.wrong &= ~right
            check.by_exact |= bool(right.any())

    def _by_second_opinions(self, checks: Sequence[Check]) -> None:
        """Excuse what also moves when the reference only rounds differently."""
        checks = [check for check in checks if self._excusable(check).any()]
        wavering: dict[Check, Any] = dict.fromkeys(checks, False)
        for opinion in map(self._tensors, self._second_opinions(checks) if checks else ()):
            for check in checks:
                other = check.own_of(opinion)
                errors = check.gauge.errors(other)
                is_alike = other is not None and other.shape == check.gauge.expected.shape
                if check.is_discrete and is_alike and not check.gauge.misfit(check.got):
                    wavering[check] |= errors > 0
                    if self._only_ties_differ(check, other, wavering[check]):
                        check.acquit()
                else:
                    # A NaN that comes and goes excuses another, but says nothing of a number.
                    counts = np.isfinite(errors) | np.isinf(check.errors)[:, None] | (not is_alike)
                    spread = errors.max(1, where=counts, initial=0)
                    moved = self._excusable(check) & (check.errors / 2 <= spread)
                    check.unsteady |= moved
                    check.wrong &= ~moved
            if not any(self._excusable(check).any() for check in checks):
                return

    def _only_ties_differ(self, check: Check, other: Any, wavering: NDArray[np.bool_]) -> bool:
        differing = check.gauge.errors(check.got) > 0
        if not (differing & ~wavering).any():
            return True
        if self._is_codes(check):  # One code that falls the other way moves others after it.
            ours, theirs = (_code_distances(codes, check.gauge) for codes in (check.got, other))
            return bool(ours.max() <= 2 * theirs.max() and ours.sum() <= 2 * theirs.sum())
        return self.is_hard and bool(differing.sum() <= 2 * wavering.sum())

    def _second_opinions(self, checks: Sequence[Check]) -> Iterator[Arrays]:
        """Run the reference in ways that should not matter: node by node, if it can."""
        # Quantized activations are rounded from float32 sums.
        usual = TOLERANCES["fp32" if self.arithmetic == "quantized" else self.arithmetic]
        if all(check.is_discrete and not self._is_codes(check) for check in checks):
            usual = max(check.tolerance for check in checks)
        size = _NOISE_SHARE * max(usual, TOLERANCES["fp32"])
        # Past a loose tolerance it takes no fine judgement, and each run of a large model is slow.
        is_loose = all(check.tolerance > 10 * usual for check in checks) and not self.is_hard
        seeds = range(1 if is_loose and self.arithmetic != "quantized" else _NOISE_SEEDS)
        noises = [Noise(sign * size, seed) for seed in seeds for sign in (1, -1)]
        try:
            for noise in noises:
                yield self.reference.run_rounded(self.feeds, noise, checked=self.is_hard)
        except ReferenceFailure:
            for cruder in (None, *noises):
                with suppress(ReferenceFailure):
                    yield self._run_as_a_whole(cruder)

    def _run_as_a_whole(self, noise: Noise | None) -> Arrays:
        """Run optimised, or with the float inputs shaken, or else the weights."""
        floats = {name: x for name, x in self.feeds.items() if is_float(x) and x.size > 1}
        if not (noise and floats):
            return self.reference.run_differently(self.feeds, noise)
        shaken = {name: noise(x) for name, x in floats.items()}
        if self.is_hard:  # Zeros must move too, or what is rounded after them would seem steady.
            for name, x in floats.items():
                nudged = noise(np.ones(x.shape, np.float32)) - 1
                shaken[name] = np.where(x == 0, nudged.astype(x.dtype), shaken[name])
        return self.reference.run(self.feeds | shaken)

    def _tensors(self, outputs: Arrays) -> Tensors:
        return comparable_tensors(outputs, self.reference.survey.scores)


def _code_distances(codes: Any, gauge: Gauge) -> NDArray[np.int64]:
    return gauge.table(np.abs(codes.astype(np.int64) - gauge.expected.astype(np.int64)))
