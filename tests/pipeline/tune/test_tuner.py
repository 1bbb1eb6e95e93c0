"""The tuner's decisions, on a track whose times are given."""

import random
from dataclasses import dataclass, field
from functools import partial

import pytest

from graphkiln.pipeline.bank import Record, best, merge
from graphkiln.pipeline.tune.tuner import Race, Surveyed, Tuner


@dataclass
class Track:
    seconds: dict  # By problem and choice. The first choice is the cost model's.
    in_full: dict = field(default_factory=dict)  # Those that are different when they are confirmed.
    side_effect: float = 0  # What any change costs the rest of the model.
    noise: object = lambda: 1  # Gives a factor for each speedup that is measured.
    known: dict = field(default_factory=dict)
    most_races: int = 1000
    races: list = field(default_factory=list)

    @property
    def has_time(self):
        return len(self.races) < self.most_races

    def survey(self, choices):
        def chosen(key, offered):
            record = best(self.known.get(key, ()))
            return choices.get(key) or (record.choice if record else offered[0])

        return {key: Surveyed(chosen(key, [*own]), [*own], []) for key, own in self.seconds.items()}

    def race(self, holder, others, rounds):
        def times(choices):
            changed = self.in_full if rounds > 1 else {}
            chosen = {key: problem.chosen for key, problem in self.survey(choices).items()}
            return {k: changed.get((k, c), self.seconds[k][c]) for k, c in chosen.items()}

        def one(ours, theirs):
            whole = sum(ours.values()) / (sum(theirs.values()) + self.side_effect)
            return Race(measured(whole), {key: measured(ours[key] / theirs[key]) for key in ours})

        def measured(speedup):
            return [speedup * self.noise() for _ in range(rounds)]

        self.races += others
        return [one(times(holder), times(other)) for other in others]

    def tune(self):
        """Return the tuner when it has run, and bank its results."""
        (tuner := Tuner(self, self.known)).run()
        for key, *result in [*tuner.results()]:
            found = Record("kernels", "target", "cpu", "", key, *result)
            self.known[key] = merge(self.known.get(key, ()), [found])
        return tuner


def test_methods_race_and_then_the_blocks_of_the_winner_with_all_problems_in_one_build():
    track = Track(
        {
            "a": {"gemm": 10, "gemm rows=1": 1, "strassen": 8, "strassen rows=1": 5},
            "b": {"gemm": 10, "gemm rows=1": 9.9, "strassen": 11, "strassen rows=1": 1},
        }
    )
    tuner = track.tune()
    assert tuner.leaders == {"a": "strassen rows=1"}
    assert (tuner.speedup, len(track.races)) == (pytest.approx(20 / 15), 3)
    assert [(key, speedup) for key, _, speedup, _ in tuner.results()] == [("a", 2), ("b", 1)]


def test_a_winner_that_does_not_win_again_makes_way_for_the_old_method_s_variants():
    track = Track({"a": {"gemm": 10, "gemm rows=1": 8, "strassen": 5}}, {("a", "strassen"): 10})
    [(_, choice, speedup, _)] = track.tune().results()
    assert (choice, speedup) == ("gemm rows=1", 1.25)


def test_winners_that_slow_the_whole_model_are_not_kept():
    tuner = Track({"a": {"gemm": 10, "strassen": 9}}, side_effect=2).tune()
    assert [*tuner.results()] == [("a", "gemm", 1, ("gemm", "strassen"))]


@pytest.mark.parametrize("seed", range(20))
def test_noise_makes_no_winner_and_hides_no_large_gain(seed):
    noise = partial(random.Random(seed).lognormvariate, 0, 0.1)
    alike = {f"p{n}": {"gemm": 10, "gemm rows=1": 10, "strassen": 10.2} for n in range(20)}
    tuner = Track(alike, noise=noise).tune()
    assert {(choice, speedup) for _, choice, speedup, _ in tuner.results()} == {("gemm", 1)}
    tuner = Track(alike | {"a": {"gemm": 400, "strassen": 200}}, noise=noise).tune()
    assert tuner.leaders["a"] == "strassen"


def test_a_tuning_that_runs_out_of_time_confirms_what_it_has_and_a_later_one_goes_on():
    track = Track({"a": {"gemm": 10, "strassen": 8, "strassen rows=1": 4}}, most_races=1)
    first = track.tune()
    assert (first.leaders, first.unfinished) == ({"a": "strassen"}, 1)
    track.most_races, track.races = 1000, []
    assert track.tune().unfinished == 0
    assert track.races == [{"a": "strassen rows=1"}] * 2
    assert best(track.known["a"]).speedup == 2.5


@pytest.mark.parametrize("seed", range(50))
def test_a_model_is_never_slower_and_its_problems_never_race_again(seed):
    draw = random.Random(seed)
    choices = [f"{method}{rows}" for method in "xyz" for rows in ("", " rows=1", " rows=2")]

    def times():
        return {choice: draw.uniform(0.8, 1.2) for choice in choices}

    seconds = {key: times() for key in "abcd"}
    true = {(key, choice): time for key in seconds for choice, time in times().items()}
    track = Track(seconds, true, draw.choice([0, 0.2]))
    tuner = track.tune()
    assert all(true[key, choice] < true[key, "x"] for key, choice in tuner.leaders.items())
    track.races = []
    assert not [*track.tune().results(), *track.races]
