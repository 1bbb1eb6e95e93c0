"""One comparison of the built model with the reference, and the judging of a difference."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from graphkiln.pipeline.verify.compare import TOLERANCES, Difference, difference, is_float
from graphkiln.pipeline.verify.data import Arrays
from graphkiln.pipeline.verify.reference import Noise, Reference, ReferenceFailure
from graphkiln.runtime.errors import GraphKilnError, VerificationError

# A model is shaken by this share of the tolerance: 1e-5 for fp32, which rounding can reach.
_NOISE_SHARE = 1 / 20
# With quantised activations, one rounding that falls the other way moves all that follows. On
# minilm-int8, ONNX Runtime differs from itself by up to 8e-2, and by over 3e-2 on 6 inputs of 16.
_LARGEST_CHANCE_ERROR = 0.15


class Runnable(Protocol):
    def run(self, feeds: Arrays, /) -> Arrays: ...


class Mismatch(VerificationError):
    tolerance = 0.0
    usual = np.inf  # The tolerance for the arithmetic of the output at fault, if one is.


class Doubt(Exception):
    """A mismatch that may be chance. It stands unless the model matches on other inputs."""

    def __init__(self, mismatch: Mismatch) -> None:
        self.mismatch = mismatch


class Unsteady(Exception):
    """On these inputs the reference differs from itself as much as from the built model."""


class Nondeterministic(Exception):
    """The reference answers differently each time, so no inputs will do."""


@dataclass(frozen=True)
class Match:
    error: float
    telling: bool  # False if an output held NaN or infinity, or if all were zero.


@dataclass(frozen=True)
class Judge:
    model: Runnable
    reference: Reference
    tolerances: Mapping[str, float]  # By output.
    hint: str  # For a mismatch.

    def compare(self, feeds: Arrays) -> Match:
        """Raise `VerificationError` if the model is wrong on these inputs."""
        expected = self.reference.run(feeds)
        try:
            got = self.model.run(feeds)
        except GraphKilnError as error:
            self._expect_repeatable(feeds, expected)
            raise self._mismatch(
                f"It refuses what its source takes: {error.message}", feeds
            ) from None
        if list(got) != list(expected):
            raise self._mismatch(f"Its outputs are {list(got)}, not {list(expected)}.", feeds)
        differences = {name: difference(got[name], expected[name]) for name in expected}
        wrong = {name: d for name, d in differences.items() if d.error > self.tolerances[name]}
        if wrong:
            self._expect_repeatable(feeds, expected)
            self._expect_excuses(feeds, got, expected, wrong)
        errors = [d.error for name, d in differences.items() if name not in wrong]
        return Match(max(errors, default=0.0), _is_telling(expected))

    def _mismatch(self, detail: str, feeds: Arrays) -> Mismatch:
        inputs = f" The inputs were {describe(feeds)}." if feeds else ""
        mismatch = Mismatch(f"The model does not match its source. {detail}{inputs}", self.hint)
        mismatch.tolerance = max(self.tolerances.values(), default=0.0)
        return mismatch

    def _off(self, name: str, found: Difference, feeds: Arrays) -> Mismatch:
        limit = f" The tolerance is {self.tolerances[name]:g}." if found.error < np.inf else ""
        mismatch = self._mismatch(f"Output {name!r} {found.detail}.{limit}", feeds)
        mismatch.tolerance = self.tolerances[name]
        mismatch.usual = TOLERANCES[self.reference.arithmetic[name]]
        return mismatch

    def _expect_repeatable(self, feeds: Arrays, expected: Arrays) -> None:
        for _ in range(3):  # A few random bits may well come out the same once.
            again = self.reference.run(feeds)
            if difference(again, expected).error > 0:
                raise Nondeterministic

    def _expect_excuses(
        self, feeds: Arrays, got: Arrays, expected: Arrays, wrong: dict[str, Difference]
    ) -> None:
        """Judge the outputs of each arithmetic apart, so that none hides behind a coarser one."""
        groups: dict[str, dict[str, Difference]] = {}
        for name, found in wrong.items():
            groups.setdefault(self.reference.arithmetic[name], {})[name] = found
        unsettled: list[Doubt | Unsteady] = []
        for group in groups.values():
            try:
                self._expect_excuse(feeds, got, expected, group)
            except (Doubt, Unsteady) as outcome:
                unsettled.append(outcome)
        if unsettled:
            raise unsettled[0]

    def _expect_excuse(
        self, feeds: Arrays, got: Arrays, expected: Arrays, wrong: dict[str, Difference]
    ) -> None:
        """Raise `Doubt`, `Unsteady` or `Mismatch`, unless all differences are near-ties."""
        name, worst = max(wrong.items(), key=lambda item: item[1].error)
        arithmetic, tolerance = self.reference.arithmetic[name], self.tolerances[name]
        usual = TOLERANCES[arithmetic]
        if (
            arithmetic == "quantised"
            and usual <= tolerance
            and worst.error <= _LARGEST_CHANCE_ERROR
        ):
            raise Doubt(self._off(name, worst, feeds))
        discrete = not any(is_float(expected[name]) for name in wrong)
        noise = _NOISE_SHARE * (max(usual, tolerance) if discrete else usual)
        # A tolerance tighter than usual is the user's demand, which unsteadiness does not waive.
        excusable = all(found.error > usual for found in wrong.values())
        opinions = self._second_opinions(feeds, noise) if excusable else []
        unsteady = ""
        for name, found in wrong.items():
            others = [opinion[name] for opinion in opinions]
            if _near_ties(got[name], expected[name], others):
                continue
            spread = max((difference(other, expected[name]).error for other in others), default=0)
            if found.error > 2 * spread or _comparable(got[name], expected[name], *others):
                raise self._off(name, found, feeds)
            unsteady = f"the source's output {name!r} is too sensitive to rounding to compare"
        if unsteady:
            raise Unsteady(unsteady)

    def _second_opinions(self, feeds: Arrays, size: float) -> list[Arrays]:
        """Run the reference in ways that should not matter: optimised, and slightly shaken."""
        noises = [Noise(sign * size, seed) for seed in range(2) for sign in (1, -1)]
        floats = {name for name, value in feeds.items() if is_float(value) and value.size > 1}
        opinions = []
        for noise in [None, *noises]:
            try:
                if noise and floats:
                    shaken = {name: noise(feeds[name]) for name in floats}
                    opinions.append(self.reference.run({**feeds, **shaken}))
                else:
                    opinions.append(self.reference.run_differently(feeds, noise))
            except ReferenceFailure:
                continue
        return opinions


def describe(feeds: Arrays) -> str:
    return ", ".join(
        f"{name}={'x'.join(map(str, value.shape)) or 'scalar'}"
        if isinstance(value, np.ndarray)
        else name
        for name, value in feeds.items()
    )


def _comparable(*values: Any) -> bool:
    """Whether these are integer tensors of one shape, which can be judged element by element."""
    return all(
        isinstance(value, np.ndarray) and not is_float(value) and value.shape == values[0].shape
        for value in values
    )


def _near_ties(got: Any, expected: Any, others: list[Any]) -> bool:
    """Whether the integers differ only where the reference itself wavers."""
    if not others or not _comparable(got, expected, *others) or got.dtype != expected.dtype:
        return False
    wavers = np.any([other != expected for other in others], axis=0)
    return bool(np.all(wavers | (got == expected)))


def _is_telling(outputs: Arrays) -> bool:
    floats = [value for value in outputs.values() if is_float(value) and value.size]
    return not floats or (
        all(np.isfinite(value).all() for value in floats) and any(value.any() for value in floats)
    )
