"""A schedule's life, with two real schedulers and a webhook."""

import json
import sys

import pytest

from benchmarks.farm_rig import GRAPHKILN, until, write_model
from graphkiln.dashboard.app import create_app
from graphkiln.farm.client import open_farm
from graphkiln.farm.scheduler import Scheduler
from graphkiln.tasks.records.broker import PREFIX
from tests.webhooks import receiving

A_DAY_AHEAD = """
import time
true_time = time.time
time.time = lambda: true_time() + 86400
from graphkiln.cli import main
main(["scheduler"])
"""


@pytest.fixture
def hook():
    with receiving() as server:
        yield server


def test_a_run_that_no_worker_takes_raises_the_alarm_once_and_goes_on(rig, cli, hook, monkeypatch):
    def is_failing_after_a_look():
        scheduler._start_advancing(scheduler._schedules.get("nightly"))
        scheduler._threads.pop("nightly").join()
        metrics = create_app(farm, None).test_client().get("/metrics").text
        return 'graphkiln_schedule_failing{schedule="nightly"} 1.0' in metrics

    monkeypatch.setattr("graphkiln.farm.scheduler._WATCH_SECONDS", -1)
    monkeypatch.setattr("signal.signal", lambda number, handler: None)  # They are pytest's.
    cli("schedule", "add", "nightly", rig.manifest([0]), "--cron", "@daily", "--webhook", hook.url)
    cli("schedule", "run", "nightly")
    with open_farm() as farm:
        scheduler = Scheduler(farm)
        assert not is_failing_after_a_look() and not is_failing_after_a_look()
        monkeypatch.setattr("graphkiln.farm.runs._STALL_SECONDS", 0)
        assert is_failing_after_a_look() and is_failing_after_a_look()
        assert "No worker is running" in cli("schedule", "list", "--json").out
        rig.start_worker()
        until(lambda: not is_failing_after_a_look() and len(hook.posts) > 1)
    assert [post["outcome"] for post in hook.posts] == ["stalled", "passed"]
    assert "No worker is running" in hook.posts[0]["text"]


def test_a_schedule_rebuilds_what_changed_and_keeps_its_last_good_models(rig, cli, hook, tmp_path):
    def channel():
        assert cli("fetch", "--channel", "nightly", "-o", tmp_path / "out").status == 0
        return [path.read_bytes() for path in sorted(tmp_path.glob("out/*/*.kiln"))]

    def next_post(condition):
        seen = len(hook.posts)
        return until(lambda: next(filter(condition, hook.posts[seen:]), None))

    rig.start_worker(wait=False)
    schedulers = [rig.start(*GRAPHKILN, "scheduler") for _ in range(2)]
    manifest, model = rig.manifest([0, 1, 2]), rig.folder / "models/m1.onnx"
    options = "--cron", "*/2 * * * * *", "--tz", "Asia/Kolkata", "--webhook", hook.url
    assert cli("schedule", "add", "nightly", manifest, *options).status == 0
    assert next_post(lambda post: True)["note"] == "3 built, 0 cached."
    first = channel()

    rig.redis.kill()
    rig.redis.start()
    write_model(tmp_path / "new.onnx", 1 + 23 * 5).replace(model)  # The same signature.
    next_post(lambda post: post["note"] == "1 built, 2 cached.")
    second = channel()
    assert [old == new for old, new in zip(first, second, strict=True)] == [True, False, True]

    model.write_bytes(model.read_bytes()[:100])
    assert "m1.onnx" in next_post(lambda post: post["failures"])["failures"][0]["message"]
    cli("schedule", "pause", "nightly")
    until(lambda: cli("schedule", "list", "--json").json["schedules"][0]["last"]["ended"], 10)
    assert [scheduler.poll() for scheduler in schedulers] == [None, None]
    cli("cache", "gc", "--max-size", "0", "--min-age", "0")
    assert channel() == second
    assert cli("schedule", "rollback", "nightly").status == 0
    assert channel() == first
    assert cli("schedule", "rollback", "nightly").status == 2

    runs = cli("schedule", "history", "nightly", "--limit", "500", "--json").json["runs"]
    fired = [run["due"] for run in runs if run["trigger"] == "cron"]
    assert len(fired) == len(set(fired))
    assert len(rig.ledger.batches(500)) == sum(bool(run["ended"]) for run in runs)
    manifest.write_text("modles: []")
    reply = cli("schedule", "run", "nightly", "--json")
    assert (reply.status, reply.json["outcome"]) == (1, "failed")
    assert "hush" not in rig.log() + cli("schedule", "list", "--json").out
    assert cli("schedule", "remove", "nightly").status == 0
    assert cli("cache", "stats", "--json").json["pinned_bytes"] == 0


def test_a_scheduler_goes_on_when_redis_has_lost_everything(rig, cli, hook):
    def passes():
        seen = len(hook.posts)
        until(lambda: any(post["outcome"] == "passed" for post in hook.posts[seen:]))

    def start_scheduler():
        return rig.start(*GRAPHKILN, "scheduler", XDG_STATE_HOME=str(rig.folder / "scheduler"))

    scheduler, options = start_scheduler(), ("--cron", "* * * * * *", "--webhook", hook.url)
    cli("schedule", "add", "nightly", rig.manifest([0]), *options)
    until(rig.ledger.open_batches)  # No worker is up, so this run is lost half way.
    rig.ledger.redis.flushall()
    rig.start_worker(wait=False)
    passes()
    scheduler.terminate()
    scheduler.wait()
    rig.ledger.redis.flushall()
    scheduler = start_scheduler()
    passes()
    scheduler.terminate()
    scheduler.wait()
    runs = cli("schedule", "history", "nightly", "--limit", "500", "--json").json["runs"]
    assert len({run["due"] for run in runs}) == len(runs)
    assert {post["batch"] for post in hook.posts} <= {run["batch"] for run in runs}
    pins = [path.stem.partition("-") for path in rig.folder.glob("store/v1/pins/*")]
    assert [kind for kind, _, _ in pins].count("channel") == 1
    assert {batch for _, _, batch in pins} <= {run["batch"] for run in runs}


def test_neither_a_wrong_clock_nor_bad_schedules_stop_a_good_one(rig, cli):
    redis, manifest = rig.ledger.redis, rig.manifest(["absent.onnx"])
    for name in ("a-zone", "b-cron", "good"):
        cli("schedule", "add", name, manifest, "--cron", "* * * * * *")
    for name, fault in {"a-zone": {"zone": "Mars/Olympus"}, "b-cron": {"cron": "x"}}.items():
        key = f"{PREFIX}schedule:{name}"
        redis.set(key, json.dumps(json.loads(redis.get(key)) | fault))
    scheduler = rig.start(sys.executable, "-c", A_DAY_AHEAD)
    until(lambda: len(rig.ledger.batches(9)) >= 2)
    assert scheduler.poll() is None
    assert rig.log().count("There is no time zone") == 1
    zone, cron, good = cli("schedule", "list", "--json").json["schedules"]
    assert "Mars/Olympus" in zone["error"] and "not a cron" in cron["error"] and not good["error"]
    assert json.loads(redis.get(f"{PREFIX}schedule:good"))["last_due"] <= redis.time()[0]
    assert cli("schedule", "list").status == cli("schedule", "history", "a-zone").status == 0
    with open_farm() as farm:
        get = create_app(farm, None).test_client().get
        assert 'graphkiln_schedule_failing{schedule="a-zone"} 1.0' in get("/metrics").text
        assert "Mars/Olympus" in get("/schedules/a-zone").text
