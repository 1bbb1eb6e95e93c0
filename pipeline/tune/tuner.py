"""Which candidates to time, and which to believe.

Each variant of the model changes the choice of every open problem at once, and the profile tells
them apart. So a model takes as many builds as its problem with the most candidates, and kernels
are timed with the caches as they will find them. A problem's methods race first, and then the
block sizes of the winner.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Protocol

from graphkiln.pipeline.bank import Record, best
from graphkiln.pipeline.measure.timing import VOTING_ROUNDS, is_clearly_over

Choices = Mapping[str, str]

# Two loads of one file differ by about 1% in a problem's time, on Zen 5.
_TO_WIN, _TO_STAY = 1.02, 1.01


@dataclass(frozen=True)
class Surveyed:
    """A problem, as a build has met it."""

    chosen: str
    offered: Sequence[str]  # From the cheapest, by the cost model.
    within: Sequence[str]  # The problems whose candidates have stated this one.


@dataclass(frozen=True)
class Race:
    """A challenger's speedup over the model that holds the title, in each round."""

    whole: Sequence[float]
    problems: Mapping[str, Sequence[float]]

    def of(self, problem: str) -> Sequence[float]:
        """It is 0 if the problem did not run."""
        return self.problems.get(problem, [0.0])


class Track(Protocol):
    """Builds and times the model, with some choices in place of the bank's."""

    @property
    def has_time(self) -> bool: ...
    def survey(self, choices: Choices) -> Mapping[str, Surveyed]: ...
    def race(self, holder: Choices, others: Sequence[Choices], rounds: int) -> Sequence[Race]: ...


@dataclass
class _Progress:
    """Of one problem."""

    first: str  # Its choice before this tuning,
    banked: float  # and that choice's speedup.
    tried: set[str]
    speedup: float = 1.0  # Of the leader, over `first`.
    was_timed: bool = False


@dataclass
class Tuner:
    track: Track
    known: Mapping[str, Sequence[Record]]  # By problem.
    progress: dict[str, _Progress] = field(default_factory=dict)
    leaders: dict[str, str] = field(default_factory=dict)  # Those that have beaten `first`.
    unfinished: int = 0  # Problems for which the time ran out.
    speedup: float = 1.0  # Of the whole model.

    def run(self) -> None:
        """A leader that is not confirmed makes way for the old method, whose variants then race."""
        confirmed: Choices = {}
        while True:
            entrants = self._entrants(self.track.survey(self.leaders))
            if entrants and self.track.has_time:
                self._hold_round(entrants)
            elif self.leaders != confirmed:
                self._confirm()
                confirmed = dict(self.leaders)
            else:
                self.unfinished = len(entrants)
                return

    def results(self) -> Iterable[tuple[str, str, float, tuple[str, ...]]]:
        """Yield each problem that was timed, with its choice, its speedup and what was tried."""
        for key, each in self.progress.items():
            if each.was_timed:
                choice = self.leaders.get(key, each.first)
                yield key, choice, round(each.banked * each.speedup, 4), tuple(sorted(each.tried))

    def _entrants(self, problems: Mapping[str, Surveyed]) -> dict[str, list[str]]:
        """Return the candidates to time next. A problem waits for those that have stated it."""
        untried = {key: self._untried(key, problem) for key, problem in problems.items()}
        return {
            key: choices
            for key, choices in untried.items()
            if choices and not any(untried.get(o) for o in problems[key].within if o != key)
        }

    def _untried(self, key: str, problem: Surveyed) -> list[str]:
        if key not in self.progress:
            records = [r for r in self.known.get(key, ()) if r.choice in problem.offered]
            tried = {problem.chosen, *(choice for record in records for choice in record.tried)}
            record = best(record for record in records if record.choice == problem.chosen)
            self.progress[key] = _Progress(problem.chosen, record.speedup if record else 1.0, tried)
        methods: dict[str, list[str]] = {}
        for choice in problem.offered:
            methods.setdefault(_method(choice), []).append(choice)
        tried = self.progress[key].tried
        others = [choices[0] for choices in methods.values() if tried.isdisjoint(choices)]
        return others or [c for c in methods[_method(problem.chosen)] if c not in tried]

    def _hold_round(self, entrants: Mapping[str, Sequence[str]]) -> None:
        heats = [
            {key: choices[n] for key, choices in entrants.items() if n < len(choices)}
            for n in range(max(map(len, entrants.values())))
        ]
        races = self.track.race(self.leaders, [self.leaders | heat for heat in heats], rounds=1)
        for key, choices in entrants.items():
            speedups = [median(race.of(key)) for race in races]
            speedup, choice = max(zip(speedups, choices, strict=False))
            progress = self.progress[key]
            progress.tried |= set(choices)
            progress.was_timed |= speedup > 0
            if speedup >= _TO_WIN:
                self.leaders[key] = choice
                progress.speedup *= speedup

    def _confirm(self) -> None:
        """Time the leaders anew. Each must clearly win again, and so must the model with them."""
        race = self._race_in_full(self.leaders)
        stayers = {k: c for k, c in self.leaders.items() if is_clearly_over(race.of(k), _TO_STAY)}
        final = self._race_in_full(stayers) if stayers and stayers != self.leaders else race
        is_faster = bool(stayers) and is_clearly_over(final.whole, 1)
        self.leaders, self.speedup = (stayers, median(final.whole)) if is_faster else ({}, 1.0)
        for key, each in self.progress.items():
            each.speedup = min(each.speedup, median(race.of(key))) if key in self.leaders else 1.0

    def _race_in_full(self, choices: Choices) -> Race:
        """Race the model as it was. A problem that a new choice states shares its speedup."""
        problems = self.track.survey(choices)
        [race] = self.track.race({}, [{k: p.chosen for k, p in problems.items()}], VOTING_ROUNDS)
        shared = {
            key: race.of(next((outer for outer in p.within if outer in choices), key))
            for key, p in problems.items()
        }
        return Race(race.whole, shared)


def _method(choice: str) -> str:
    return choice.partition(" ")[0]
