"""Times contestants in turns, so that a drifting clock or a noisy neighbour hits them alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from graphkiln.runtime import Model
from graphkiln.runtime.arrays import Array
from graphkiln.runtime.description import Gear
from graphkiln.runtime.model import time_tasks

Name = TypeVar("Name")

_TURN_SECONDS = 0.05
_MOST_RUNS_PER_TURN = 5000
_DUEL_TURN_SECONDS = 0.002  # Shorter than a time slice, so most turns have a run that is not cut.
# If noise gives the wrong side one round in three, it gains such a lead once in 4,000 duels.
_CLEAR_LEAD = 12
_LEAST_DUEL_ROUNDS, _LONGEST_DUEL_SECONDS = 5, 10
_MOST_PROFILED_RUNS = 200
_WARMS_UP_SECONDS = 0.02  # A shorter run would notice that another model has taken the caches.

VOTING_ROUNDS = 16
"""Noise alone gains a clear lead in so many rounds, which is to win 14, once in 480 times."""


@dataclass(frozen=True)
class Timing:
    """Seconds per run."""

    p50: float
    p99: float
    runs: int


@dataclass(frozen=True)
class Duel:
    ratio: float  # The challenger's time over the holder's: the median of the rounds.
    holder_seconds: float


@dataclass(frozen=True)
class Profile:
    gear: Gear
    runs: Array  # Seconds, by run and task.

    def seconds(self) -> Array:
        """Return each task's lower quartile: whatever else the machine does only adds to a time."""
        return np.asarray(np.quantile(self.runs, 0.25, axis=0, method="lower"))

    def split(self, count: int) -> list["Profile"]:
        return [Profile(self.gear, runs) for runs in np.array_split(self.runs, count)]


def race(
    contestants: Mapping[Name, Callable[[], object]], seconds: float, min_rounds: int = 5
) -> dict[Name, Timing]:
    """Give each contestant a turn per round, for `seconds` in all but at least `min_rounds`."""
    samples: dict[Name, list[float]] = {name: [] for name in contestants}
    for run in contestants.values():
        run()
    order, rounds = list(contestants), 0
    deadline = time.perf_counter() + seconds
    while rounds < min_rounds or time.perf_counter() < deadline:
        for name in order:
            wait_until_idle()
            samples[name] += _take_turn(contestants[name])
        order.append(order.pop(0))
        rounds += 1
    return {
        name: Timing(float(np.median(times)), float(np.percentile(times, 99)), len(times))
        for name, times in samples.items()
    }


def duel(challenger: Callable[[], object], holder: Callable[[], object], limit: float) -> Duel:
    """Time two single-threaded contestants until it is clear if their ratio is over `limit`.

    A round is a short turn of each, in alternating order, and votes by its own ratio. So a busy
    machine makes a duel longer, but does not tilt it.
    """
    challenger(), holder()
    ratios: list[float] = []
    times: list[float] = []
    lead, deadline = 0, time.perf_counter() + _LONGEST_DUEL_SECONDS
    while abs(lead) < _CLEAR_LEAD:
        if len(ratios) >= _LEAST_DUEL_ROUNDS and time.perf_counter() > deadline:
            break
        if len(ratios) % 2:
            theirs, ours = _best_of_turn(holder), _best_of_turn(challenger)
        else:
            ours, theirs = _best_of_turn(challenger), _best_of_turn(holder)
        ratios.append(ours / theirs)
        times.append(theirs)
        lead += _vote(ours / theirs, limit)
    return Duel(float(np.median(ratios)), float(np.median(times)))


def is_clearly_over(ratios: Sequence[float], limit: float) -> bool:
    """Say whether the ratios of `VOTING_ROUNDS` paired rounds give the lead that ends a duel."""
    return sum(_vote(ratio, limit) for ratio in ratios) >= _CLEAR_LEAD


def profile_in_turns(
    models: Sequence[Model], feeds: Mapping[str, Any], seconds: float, min_runs: int = 3
) -> list[Profile]:
    """Time each model's tasks, a run of each in turn, for `seconds` but at least `min_runs`."""
    first = [time_tasks(model, feeds) for model in models]  # It pays for page faults.
    is_short = min(tallies[:, 1].sum() for _, tallies in first) < 1e9 * _WARMS_UP_SECONDS
    runs: list[list[Array]] = [[] for _ in models]
    deadline = time.perf_counter() + seconds
    for number in range(_MOST_PROFILED_RUNS):
        if number >= min_runs and time.perf_counter() > deadline:
            break
        for model, own in zip(models, runs, strict=True):
            if is_short:
                time_tasks(model, feeds)
            own.append(time_tasks(model, feeds)[1][:, 1] / 1e9)
    return [Profile(gear, np.array(own)) for (gear, _), own in zip(first, runs, strict=True)]


def wait_until_idle(patience: float = 0.5) -> None:
    """Let the last contestant's threads stop spinning."""
    deadline = time.perf_counter() + patience
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(0.012)  # Longer than a scheduler tick, by which CPU time may lag.
        if time.process_time() - before < 0.001:
            return


def _vote(ratio: float, limit: float) -> int:
    return 1 if ratio > limit else -1


def _take_turn(run: Callable[[], object]) -> list[float]:
    # The first run refills the caches and wakes the threads. A long one hardly notices.
    first = _time(run)
    if first > 2 * _TURN_SECONDS:
        return [first]
    runs = min(int(_TURN_SECONDS / first) + 1, _MOST_RUNS_PER_TURN)
    return [_time(run) for _ in range(runs)]


def _best_of_turn(run: Callable[[], object]) -> float:
    """The first run refills the caches, so only a long one stands alone."""
    times = [_time(run)]
    while sum(times) < (_TURN_SECONDS if len(times) < 3 else _DUEL_TURN_SECONDS):
        times.append(_time(run))
    return min(times)


def _time(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
