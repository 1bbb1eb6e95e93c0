import json
import os
import random
import subprocess
import sys
from datetime import datetime
from itertools import islice, pairwise
from unittest import mock
from zoneinfo import ZoneInfo

import pytest

from graphkiln.runtime.errors import RequestError, UnreachableError
from graphkiln.store import Store, pins
from graphkiln.tasks.records.broker import PREFIX
from graphkiln.tasks.schedules.changes import Schedules
from graphkiln.tasks.schedules.copies import pinned_releases
from graphkiln.tasks.schedules.cron import Cron
from graphkiln.tasks.schedules.records import Release, Run, Schedule
from tests.release.fixtures import dump_redis

DAY = 86400
HOOK = "https://hooks.test/hush?token=hush"


def moment(text):
    return datetime.fromisoformat(text).timestamp()


def berlin(cron, start, count):
    times = islice(Cron(cron, "Europe/Berlin").times_after(moment(start)), count)
    return [f"{datetime.fromtimestamp(t, ZoneInfo('Europe/Berlin')):%d %H:%M%z}" for t in times]


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def schedules(ledger, store):
    schedules = Schedules(ledger, store, remembers=True)
    schedules.add(Schedule("nightly", "batch.yaml", "0 2 * * *", "UTC", 0, HOOK), False)
    return schedules


def outcomes(schedules):
    return [(run.outcome, run.due // DAY) for run in schedules.look("nightly").runs]


def lose_redis(ledger, store):
    """Return the schedules as a process that starts afterwards finds them."""
    ledger.redis.flushall()
    schedules = Schedules(ledger, store, remembers=True)
    for name in schedules.names():
        schedules.reconcile(name)
    return schedules


def forge(store, revisions=0, **fields):
    note = store.read_note("schedules/nightly.json")
    note["content"]["revision"] += revisions
    note["content"]["schedule"] |= fields
    store.write_note("schedules/nightly.json", note)


def test_a_time_that_the_clock_skips_or_repeats_fires_once():
    assert berlin("30 2 * * *", "2026-03-28T12:00Z", 2) == ["29 03:00+0200", "30 02:30+0200"]
    assert berlin("30 2 * * *", "2026-10-24T12:00Z", 2) == ["25 02:30+0200", "26 02:30+0100"]
    assert berlin("30 2 * * *", "2026-10-25T01:10Z", 1) == ["26 02:30+0100"]


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Santiago", "Australia/Lord_Howe"])
@pytest.mark.parametrize("time", ["15 30 2", "0 0 2", "59 30 23", "1 0 0", "30 45 1"])
def test_a_daily_time_with_seconds_fires_once_on_each_day_of_a_year(zone, time):
    start = datetime(2026, 1, 1, tzinfo=ZoneInfo(zone)).timestamp() - 1
    cron = Cron(f"{time} * * *", zone)
    times = list(islice(cron.times_after(start), 365))
    days = [datetime.fromtimestamp(one, ZoneInfo(zone)).timetuple().tm_yday for one in times]
    assert days == list(range(1, 366))
    chance = random.Random(0)
    for one, following in pairwise(times):
        if following - one != DAY:  # A scheduler may look at any moment around the change.
            for now in (one, one + 1, one + 3599, following - 1, chance.uniform(one, following)):
                assert (cron.last_between(start, now), cron.next_after(now)) == (one, following)


def test_an_interval_goes_on_through_the_repeated_hour():
    times = list(islice(Cron("*/30 * * * * *", "Europe/Berlin").times_after(1792886400), 300))
    assert times == [1792886400 + 30 * n for n in range(1, 301)]


def test_zones_are_known_on_a_machine_without_their_files():
    code = "from graphkiln.tasks.schedules.cron import Cron; Cron('@daily', 'US/Eastern').check()"
    subprocess.run(["env", "PYTHONTZPATH=", sys.executable, "-c", code], check=True)


def test_a_schedule_that_a_wrong_clock_moved_ahead_fires_at_its_next_time(schedules):
    schedules.set("nightly", last_due=9 * DAY)
    for now in (0.5 * DAY, 1.5 * DAY):
        schedules.fire("nightly", now)
    assert outcomes(schedules) == [("running", 1)]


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
    assert [run.due for run in schedules.look("nightly").runs] == [moment("2026-10-25T00:30Z")]


def test_missed_times_show_and_runs_never_overlap(schedules):
    schedules.fire("nightly", 3.5 * DAY)
    schedules.fire("nightly", 4.5 * DAY)
    assert outcomes(schedules) == [("running", 3), ("skipped", 4), ("missed", 0)]
    assert schedules.look("nightly").runs[-1].note.startswith("3 missed")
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
        schedules.add(Schedule(name, "batch.yaml", cron, zone, 0), False)
    assert [schedule.cron for schedule in schedules.all()] == ["0 2 * * *"]


def test_a_schedule_is_restored_whole_though_neither_place_shows_its_webhook(
    schedules, ledger, store
):
    schedules.fire("nightly", 3.5 * DAY)
    before = schedules.look("nightly")
    assert "hush" not in dump_redis(ledger.redis)
    assert not any(b"hush" in store.files.read(file.name) for file in store.files.list(""))
    restored = lose_redis(ledger, store)
    assert restored.look("nightly") == before
    assert restored.webhook_url(restored.get("nightly")) == HOOK


def test_a_redis_that_is_behind_catches_up_and_brings_back_nothing(schedules, ledger, store):
    def go_back():
        ledger.redis.flushall()
        for line in backup.splitlines():
            ledger.redis.execute_command(*json.loads(line))

    backup = dump_redis(ledger.redis)
    schedules.fire("nightly", 0.5 * DAY)
    go_back()
    schedules.fire("nightly", 0.6 * DAY)
    assert outcomes(schedules) == [("running", 0)]
    schedules.remove("nightly")
    go_back()
    assert schedules.reconcile("nightly").schedule is None
    assert lose_redis(ledger, store).all() == []
    assert not list(store.files.list("webhooks"))


@pytest.mark.parametrize("place", ["redis", "store"])
def test_a_damaged_record_is_mended_from_the_other(schedules, ledger, store, place):
    before = schedules.look("nightly")
    if place == "redis":
        ledger.redis.set(f"{PREFIX}schedule:nightly", "{")
    else:
        store.files.write("schedules/nightly.json", b'{"version": 1, "content": 3}')
    assert schedules.reconcile("nightly") == before
    assert lose_redis(ledger, store).look("nightly") == before


def test_a_copy_that_somebody_else_wrote_does_not_reach_a_live_schedule(schedules, store):
    forge(store, revisions=5, manifest="other.yaml")
    with pytest.raises(UnreachableError, match="not written by this farm"):
        schedules.fire("nightly", DAY)
    assert schedules.get("nightly").manifest == "batch.yaml"
    store.files.delete("schedules/nightly.json")
    schedules.fire("nightly", DAY)
    assert outcomes(schedules) == [("running", 0)]


def test_such_a_copy_runs_only_once_a_person_has_confirmed_it(schedules, ledger, store):
    forge(store, manifest="other.yaml", webhook="https://other.test/")
    restored = lose_redis(ledger, store)
    with pytest.raises(RequestError, match=r"would read other\.yaml"):
        restored.fire_now("nightly")
    restored.resume("nightly")
    assert restored.fire_now("nightly").outcome == "running"
    assert restored.get("nightly").webhook == ""


def test_a_machine_with_the_key_confirms_what_one_without_has_restored(
    schedules, ledger, store, tmp_path
):
    with mock.patch.dict(os.environ, XDG_STATE_HOME=str(tmp_path / "stranger")):
        assert lose_redis(ledger, store).get("nightly").unconfirmed
    assert not schedules.reconcile("nightly").schedule.unconfirmed
    assert schedules.webhook_url(schedules.get("nightly")) == HOOK


def test_repair_drops_only_the_pins_that_the_channel_has_given_up(schedules, store):
    def release(schedule, history):
        history += [Run(0, outcome="passed", batch=batch) for batch in ("old", "new")]
        schedule.releases = [Release("new", 0, "", "")]

    schedules.change("nightly", release)
    for batch in ("old", "new", "another-farms"):
        pins.pin(store, f"channel-{batch}")
    schedules.repair("nightly", pinned_releases(store))
    assert pinned_releases(store) == {"new", "another-farms"}


def test_a_path_that_is_not_utf8_is_kept(schedules, ledger, store):
    schedules.set("nightly", manifest="caf\udce9.yaml")
    assert lose_redis(ledger, store).get("nightly").manifest == "caf\udce9.yaml"
