"""Batches on a machine that has no farm: with a private Redis, and with no Redis at all."""

import os
import signal

import psutil
import pytest

from benchmarks.farm_rig import GRAPHKILN, Rig, blocking_options, crashing_options, family, until
from graphkiln.workers.farm import open_farm


@pytest.fixture(params=["private", "serverless"])
def machine(request, rig, monkeypatch, tmp_path):
    rig.settings["GRAPHKILN_BROKER"] = ""
    if request.param == "serverless":
        rig.settings["PATH"] = str(tmp_path)
    with rig.environment():
        yield rig


def start_blocked(machine: Rig, models):
    """Start a submit whose first job builds, and whose second is held by the gate."""
    first, second = models
    options = blocking_options(machine.folder / "gate")
    manifest = machine.manifest([first, {"path": second, "options": options}], "blocked")
    submit = machine.start(*GRAPHKILN, "submit", str(manifest))
    until(lambda: "Submitted" in machine.log() or submit.poll())
    with open_farm() as farm:
        until(lambda: [job.stage for job in farm.ledger.jobs(farm.find("latest"))] == [5, 5])
        until(lambda: farm.ledger.summary(farm.find("latest")).counts["succeeded"])
        return submit, manifest, farm.find("latest")


def survivors(processes):
    def lives(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]


def test_ctrl_c_leaves_no_process_and_the_same_command_resumes(machine, cli, tmp_path):
    submit, manifest, batch = start_blocked(machine, [0, 1])
    processes = family(submit.pid)
    submit.send_signal(signal.SIGINT)
    assert submit.wait(60) == 130
    assert len(processes) > 2 and not survivors(processes)
    assert "run the same command again" in machine.log() and "Traceback" not in machine.log()
    assert cli("status", batch, "--json").json["state"] == "cancelled"
    (machine.folder / "gate").unlink()
    reply = cli("submit", manifest, "-o", tmp_path / "out", "--json")
    assert [(job["cached"], job["verified"]) for job in reply.json["jobs"]] == [(True, True)] * 2
    assert len(list(tmp_path.glob("out/*/*.kiln"))) == 2
    assert ("No redis-server" in reply.err) == (os.environ["PATH"] == str(tmp_path))


def test_two_submits_work_at_once_and_a_killed_one_does_not_hang(machine, cli, tmp_path):
    submit, _, batch = start_blocked(machine, [0, 1])
    manifest = machine.manifest([2, {"path": 3, "options": crashing_options(tmp_path)}])
    good, poison = cli("submit", manifest, "--json").json["jobs"]
    assert (good["verified"], poison["error"]["kind"]) == (True, "crash")
    assert cli("logs", "latest", "m3").out.count("Segmentation fault") >= 3
    processes = family(submit.pid)
    assert submit.poll() is None
    submit.kill()
    until(lambda: not survivors(processes), 30)
    assert cli("wait", batch, "--json").json["state"] == "cancelled"
