"""Redis as others run it: replicated, restricted, busy, full, and shared with another Celery."""

import os
import threading

import celery
import pytest
import redis

import graphkiln
from benchmarks.farm_rig import (
    GRAPHKILN,
    blocking_options,
    free_port,
    open_replicated_rig,
    until,
    warm_store,
)
from graphkiln.farm import base as farm
from graphkiln.tasks.records import broker, roster


@pytest.fixture
def replicated(tmp_path, warm):
    warm_store(tmp_path / "store", like=warm)
    with open_replicated_rig(tmp_path) as rig, rig.environment():
        yield rig


def submit_blocked(rig, *more):
    first = {"path": 0, "options": blocking_options(rig.folder / "gate")}
    batch = graphkiln.submit(rig.manifest([first, *more]))
    until(lambda: (job := rig.ledger.jobs(batch.id)[0]).state == "running" and job.stage == 5)
    return batch


def findings(cli):
    found = cli("doctor", "--json").json["findings"]
    return " ".join(f"{one['level']}: {one['message']}" for one in found)


def test_everybody_follows_a_fail_over(replicated, monkeypatch):
    rig = replicated
    rig.start(*GRAPHKILN, "scheduler")
    rig.start_worker()
    batch = submit_blocked(rig, 1)
    monkeypatch.setattr(broker, "_CONNECTION_SECONDS", 1)
    # The old primary is cut off, so whoever stays with it never sees the batch end.
    timer = threading.Timer(0.5, rig.redis.fail_over, [str(free_port())])
    timer.start()
    batch.wait(timeout=1)
    timer.join()
    rig.ledger.redis.delete(f"{broker.PREFIX}schedulers")
    (rig.folder / "gate").unlink()
    assert [job["attempts"] for job in batch.wait(timeout=120)["jobs"]] == [1, 1]
    assert batch.status()["state"] == "succeeded"
    until(lambda: roster.scheduler_hosts(rig.ledger))
    assert "engine has stopped" not in rig.log() and "ERROR" not in rig.log()


def test_a_reader_leaves_a_server_that_its_address_no_longer_names(replicated, monkeypatch):
    monkeypatch.setattr(broker, "_CONNECTION_SECONDS", 0.2)
    reader = broker.Broker(replicated.redis.url).connect()
    assert reader.get("news") is None
    replicated.redis.fail_over(to_port=str(free_port()))
    replicated.ledger.redis.set("news", "fresh")
    until(lambda: reader.get("news") == "fresh")


def test_a_submit_is_acknowledged_only_when_the_replica_has_it(replicated):
    replica = replicated.redis.replica.ledger
    manifest = replicated.manifest([0])
    graphkiln.submit(manifest)  # The imports are done.
    replica.redis.client_pause(1500, all=False)
    batch = graphkiln.submit(manifest)
    assert replica.summary(batch.id).total == 1


def test_a_batch_that_a_fail_over_takes_is_not_acknowledged(replicated, cli, monkeypatch):
    def fail_over_to_a_replica_without_it(client):
        replicated.redis.fail_over(to_port=str(free_port()))
        replicated.ledger.redis.flushall()

    monkeypatch.setattr(broker, "_CONNECTION_SECONDS", 0)
    monkeypatch.setattr(farm, "await_durable", fail_over_to_a_replica_without_it)
    reply = cli("submit", replicated.manifest([0]))
    assert reply.status == 3 and "Submit again" in reply.err


def test_a_submit_outwaits_a_sync_that_comes_once_a_second(rig):
    client = rig.ledger.redis
    client.config_set("appendfsync", "everysec")
    batch = graphkiln.submit(rig.manifest([0]))
    seconds, microseconds = client.time()
    assert seconds + microseconds / 1e6 - rig.ledger.summary(batch.id).submitted > 1


@pytest.mark.parametrize("read_only", ["yes", "no"])
def test_doctor_fails_on_a_replica(replicated, cli, read_only):
    assert "ok: A small model builds, loads and runs." in findings(cli)
    assert cli("doctor").status == 0
    replicated.redis.replica.ledger.redis.config_set("replica-read-only", read_only)
    os.environ["GRAPHKILN_BROKER"] = replicated.redis.replica.url
    reply = cli("doctor")
    assert reply.status != 0 and "is a replica" in reply.out


def test_doctor_fails_where_no_model_loads(rig, cli, monkeypatch):
    def refuse(*_, **__):
        raise OSError("failed to map segment from shared object")

    monkeypatch.setattr("ctypes.CDLL", refuse)
    reply = cli("doctor", "--json")
    assert reply.status != 0
    assert [one["subject"] for one in reply.json["findings"] if one["level"] == "error"] == [
        "model"
    ]


def test_doctor_finds_unsafe_settings_and_an_absent_broker(rig, cli):
    assert "a power cut could lose" in findings(cli)
    rig.ledger.redis.config_set("maxmemory-policy", "allkeys-lru")
    rig.ledger.redis.config_set("appendonly", "no")
    reply = cli("doctor")
    assert reply.status == 1
    assert all(words in reply.out for words in ("allkeys-lru", "appendonly", "no password"))
    rig.redis.kill()
    os.environ["GRAPHKILN_BROKER"] = rig.redis.url.replace("//", "//:hush@")
    for reply in (cli("doctor"), cli("status", "--json"), cli("submit", rig.manifest([0]))):
        assert reply.status == 3 and "hush" not in reply.out + reply.err


@pytest.mark.parametrize("withheld", ["maxmemory", "aof_", "redis_version", ""])
def test_doctor_does_with_what_a_hosted_server_tells(rig, cli, monkeypatch, withheld):
    told = {k: v for k, v in rig.ledger.redis.info().items() if not k.startswith(withheld)}
    monkeypatch.setattr(redis.Redis, "info", lambda *_: told)
    assert cli("doctor").status == 0


def test_a_user_without_channels_or_dangerous_commands_runs_a_farm(rig, cli):
    rules = "on >hush ~* resetchannels +@all -@dangerous"
    rig.ledger.redis.execute_command("ACL", "SETUSER", "kiln", *rules.split())
    rig.settings["GRAPHKILN_BROKER"] = rig.redis.url.replace("//", "//kiln:hush@")
    rig.start_worker()
    with rig.environment():
        assert graphkiln.submit(rig.manifest([0])).wait(timeout=120)["state"] == "succeeded"
        assert "withholds its settings" in findings(cli)
    assert "ERROR" not in rig.log() and "WARNING" not in rig.log()


def test_waiting_goes_on_while_a_script_keeps_redis_busy(rig):
    rig.start_worker()
    batch = submit_blocked(rig)
    rig.ledger.redis.config_set("lua-time-limit", 50)
    spin = "local stop = redis.call('TIME')[1] + 3 while redis.call('TIME')[1] + 0 < stop do end"

    def occupy():
        rig.ledger.redis.eval(spin, 0)
        (rig.folder / "gate").unlink(missing_ok=True)

    threading.Timer(0.3, occupy).start()
    status = batch.wait(timeout=120)
    assert (status["state"], status["jobs"][0]["attempts"]) == ("succeeded", 1)
    assert rig.ledger.redis.info("errorstats")["errorstat_BUSY"]["count"]


def test_a_full_redis_says_so_and_loses_no_stage(rig):
    worker = rig.start_worker()
    batch = submit_blocked(rig, 1)
    client = rig.ledger.redis
    client.config_set("maxmemory", 1)
    client.delete(f"{broker.PREFIX}worker:{rig.entry(worker).name}")  # As it expires in 10 s.
    until(lambda: "out of memory" in str(batch.status()["waiting"]))
    (rig.folder / "gate").unlink()
    until(lambda: batch.status()["counts"]["succeeded"])
    client.config_set("maxmemory", 0)
    assert [job["attempts"] for job in batch.wait(timeout=120)["jobs"]] == [1, 1]
    assert batch.status()["state"] == "succeeded"


def test_another_celery_app_shares_the_machine_and_the_database(rig):
    nowhere = f"redis://127.0.0.1:{free_port()}/0"
    names = "BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL"
    theirs = {f"CELERY_{name}": nowhere for name in names}
    theirs |= {"CELERY_RESULT_BACKEND": "db+absent://", "CELERY_LOADER": "absent:Loader"}
    theirs |= {"CELERY_CONFIG_MODULE": "absent"}
    rig.settings |= theirs
    worker = rig.start_worker()
    with celery.Celery(broker=rig.redis.url, set_as_current=False) as other:
        assert other.control.ping(timeout=0.5) == []
        other.control.shutdown()
    assert rig.run("submit", rig.manifest([0]), "--wait")["state"] == "succeeded"
    assert worker.poll() is None and "engine has stopped" not in rig.log()
