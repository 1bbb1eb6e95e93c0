"""The gates on speed and error over many nights, on figures that the tests give."""

import random
from dataclasses import replace

import pytest

from graphkiln.store import Store
from graphkiln.tasks.records.jobs import Job
from graphkiln.tasks.schedules import channels, gates
from graphkiln.tasks.schedules.drift import drift_after
from graphkiln.tasks.schedules.records import Schedule
from tests.desk import SPEC


def build(name, old=None, slowdown=0, error=0):
    spec = replace(SPEC, measure=True, baseline=old and {"artefact": old.artefact})
    found = {"slowdown": slowdown, "ms": 1 + slowdown, "baseline_ms": 1} if old else None
    return Job(0, spec, "succeeded", output=name, verified=True, difference=error, comparison=found)


def first_held(nights):
    """Return the first night that is held, counting from the first release's 0."""
    old = build("0", error=nights[0][1])
    for night, figures in enumerate(nights[1:], 1):
        new = build(str(night), old, *figures)
        change = gates.Change([old], [new], {}, None)
        if [*gates.max_slowdown(change, 0.15), *gates.max_error_growth(change, 1)]:
            return night
        new.drift, old = drift_after(old, new, 0.15, 1), new
    return None


@pytest.mark.parametrize(
    ("slowdowns", "night"),
    [
        ([0.14, 0.14], 2),
        ([0.14, 0, 0, 0.14], 4),
        ([-0.5, 0.14, 0.14], 3),
        ([0.14, -0.12] * 9, None),
    ],
)
def test_slowdowns_add_up_from_the_best_release(slowdowns, night):
    assert first_held([(slowdown, 0) for slowdown in [0, *slowdowns]]) == night


def test_noise_does_not_add_up():
    chance = random.Random(0)
    assert first_held([(chance.gauss(0, 0.025), 0) for _ in range(1000)]) is None


@pytest.mark.parametrize(
    ("errors", "night"), [([9, 1, 1.5, 2.1], 3), ([1, 1.9] * 9, None), ([0, 0.15, 0.25, 0.45], 3)]
)
def test_an_error_is_compared_with_the_least(errors, night):
    assert first_held([(0, 1e-3 * error) for error in errors]) == night


@pytest.mark.parametrize(("held_by", "drift"), [({}, {"time": 1.1}), ({"gate": "Why."}, None)])
def test_a_release_hands_its_drift_on_unless_it_was_promoted(tmp_path, held_by, drift):
    store = Store(tmp_path)
    old = build(store.put(b"model"))
    old.spec, old.drift = replace(old.spec, source=old.artefact), {"time": 1.1}
    release = replace(channels.prepare_release({"batch": "b"}, [old], store, 0), held_by=held_by)
    new = build(old.artefact)
    channels.inherit([new], Schedule("s", "m", "@daily", "UTC", 0, releases=[release]), {}, store)
    assert new.drift == drift
