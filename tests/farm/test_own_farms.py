"""Batches on a machine that has no farm: with a private Redis, and with no Redis at all."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.farm_rig import (
    GRAPHKILN,
    Rig,
    blocking_options,
    crashing_options,
    family,
    until,
    write_model,
)
from graphkiln.farm.client import open_farm
from graphkiln.store import open_store
from graphkiln.tasks.records.durability import sync_policy

SETPRIV = shutil.which("setpriv")
AS_ON_MACOS = """
import billiard.context as billiard
billiard._default_context._default_context = billiard._concrete_contexts["spawn"]
"""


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
        batch = farm.find("latest")
        until(lambda: [job.stage_name for job in farm.records.jobs(batch)] == ["verify"] * 2)
        until(lambda: farm.records.summary(batch).counts["succeeded"])
        return submit, manifest, batch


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


@pytest.mark.skipif(os.geteuid() != 0 or not SETPRIV, reason="needs root, to be two users")
def test_two_users_share_a_store(machine, warm):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for place in (folder, store := folder / "store"):
            place.mkdir(exist_ok=True)
            place.chmod(0o777)
        (folder / "batch.yaml").write_text(f"models: [{write_model(folder / 'm.onnx', 0)}]")
        for file in open_store(str(warm)).files.list(""):
            open_store(str(store)).files.write(file.name, (warm / "v1" / file.name).read_bytes())

        def run(user, *arguments):
            variables = {**os.environ, "GRAPHKILN_STORE": str(store), "HOME": name}
            # The one right that they keep is to read this Python, which may be in root's home.
            become = f"{SETPRIV} --reuid {user} --regid {user} --clear-groups"
            become += " --inh-caps +dac_read_search --ambient-caps +dac_read_search"
            command = [*become.split(), *GRAPHKILN, *arguments, "--json"]
            return subprocess.run(command, cwd=name, env=variables, capture_output=True)

        for user, cached in ((60001, 0), (60002, 1)):
            done = run(user, "submit", "batch.yaml", "--wait")
            assert done.returncode == 0, done.stderr
            assert json.loads(done.stdout)["counts"]["cached"] == cached
        assert len(json.loads(run(60001, "batches").stdout)["batches"]) == 1


def test_the_private_redis_syncs_before_it_answers(rig):
    os.environ["GRAPHKILN_BROKER"] = ""
    with open_farm() as farm:
        assert sync_policy(farm.records.redis) == "always"


def test_a_batch_runs_where_the_pool_is_spawned(rig, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AS_ON_MACOS)
    rig.settings["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
    rig.settings["GRAPHKILN_BROKER"] = ""
    options = blocking_options(tmp_path / "gate")
    submit = rig.start(*GRAPHKILN, "submit", str(rig.manifest([{"path": 0, "options": options}])))

    def spawned():
        with suppress(psutil.Error):
            return any("--billiard-fork" in one.cmdline() for one in family(submit.pid))

    until(spawned)
    processes = family(submit.pid)
    (tmp_path / "gate").unlink()
    assert submit.wait(60) == 0, rig.log()
    until(lambda: not survivors(processes), 30)
