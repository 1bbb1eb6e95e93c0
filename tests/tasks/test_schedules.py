from datetime import datetime
from itertools import islice
from zoneinfo import ZoneInfo

import pytest

from graphkiln.runtime.errors import RequestError
from graphkiln.tasks.cron import Cron
from graphkiln.tasks.schedules import Schedule, Schedules

DAY = 86400


def moment(text):
    return datetime.fromisoformat(text).timestamp()


def berlin(cron, start, count):
    times = islice(Cron(cron, "Europe/Berlin").times_after(moment(start)), count)
    return [f"{datetime.fromtimestamp(t, ZoneInfo('Europe/Berlin')):%d %H:%M%z}" for t in times]


@pytest.fixture
def schedules(ledger):
    schedules = Schedules(ledger)
    schedules.add(Schedule("nightly", "batch.yaml", "0 2 * * *", "UTC", last_due=0), replace=False)
    return schedules


def outcomes(schedules):
    return [(run.outcome, run.due // DAY) for run in schedules.history("nightly", 10)]


def test_a_time_that_the_clock_skips_or_repeats_fires_once():
    assert berlin("30 2 * * *", "2026-03-28T12:00Z", 2) == ["29 03:00+0200", "30 02:30+0200"]
    assert berlin("30 2 * * *", "2026-10-24T12:00Z", 2) == ["25 02:30+0200", "26 02:30+0100"]
    assert berlin("30 2 * * *", "2026-10-25T01:10Z", 1) == ["26 02:30+0100"]


def test_a_time_fires_once_however_many_schedulers_see_it(schedules):
    schedules.fire("nightly", 7199)
    assert outcomes(schedules) == []
    schedules.fire("nightly", 7200)
    schedules.fire("nightly", 7201)
    assert outcomes(schedules) == [("running", 0)]


def test_a_run_in_the_repeated_hour_is_not_fired_twice(schedules):
    schedules.set("nightly", cron="30 2 * * *", zone="Europe/Berlin")
    schedules.set("nightly", last_due=moment("2026-10-24T12:00Z"))
    for now in ("00:30", "01:10", "01:30", "02:00"):
        schedules.fire("nightly", moment(f"2026-10-25T{now}Z"))
    assert [run.due for run in schedules.history("nightly", 9)] == [moment("2026-10-25T00:30Z")]


def test_missed_times_show_and_runs_never_overlap(schedules):
    schedules.fire("nightly", 3.5 * DAY)
    schedules.fire("nightly", 4.5 * DAY)
    assert outcomes(schedules) == [("running", 3), ("skipped", 4), ("missed", 0)]
    assert schedules.history("nightly", 10)[-1].note.startswith("3 missed")
    with pytest.raises(RequestError, match="never overlap"):
        schedules.fire_now("nightly")


def test_a_paused_schedule_does_not_fire(schedules):
    schedules.set("nightly", paused=True)
    schedules.fire("nightly", DAY)
    assert outcomes(schedules) == []


@pytest.mark.parametrize(
    ("name", "cron", "zone", "cause"),
    [
        ("nightly", "@daily", "UTC", "already"),
        ("a:b", "@daily", "UTC", "cannot name"),
        ("new", "0 25 * * *", "UTC", "Bad hour"),
        ("new", "0 0 30 2 *", "UTC", "not a cron expression"),
        ("new", "0 0 */31 2 1#2", "UTC", "never comes due"),
        ("new", "@daily", "europe/berlin", "Did you mean 'Europe/Berlin'"),
        ("new", "@daily", "../etc", "no time zone"),
    ],
)
def test_a_faulty_schedule_is_refused(schedules, name, cron, zone, cause):
    with pytest.raises(RequestError, match=cause):
        schedules.add(Schedule(name, "batch.yaml", cron, zone), replace=False)
    assert [schedule.cron for schedule in schedules.all()] == ["0 2 * * *"]
