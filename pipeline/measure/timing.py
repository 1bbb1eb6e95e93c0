"""Times contestants in turns, so that a drifting clock or a noisy neighbour hits them alike."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

Name = TypeVar("Name")

_TURN_SECONDS = 0.05
_MOST_RUNS_PER_TURN = 5000


@dataclass(frozen=True)
class Timing:
    """Seconds per run."""

    p50: float
    p99: float
    runs: int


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


def wait_until_idle(patience: float = 0.5) -> None:
    """Let the last contestant's threads stop spinning."""
    deadline = time.perf_counter() + patience
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(0.012)  # Longer than a scheduler tick, by which CPU time may lag.
        if time.process_time() - before < 0.001:
            return


def _take_turn(run: Callable[[], object]) -> list[float]:
    # The first run refills the caches and wakes the threads. A long one hardly notices.
    first = _time(run)
    if first > 2 * _TURN_SECONDS:
        return [first]
    runs = min(int(_TURN_SECONDS / first) + 1, _MOST_RUNS_PER_TURN)
    return [_time(run) for _ in range(runs)]


def _time(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
