"""What gets into a channel, and what a serving host gets out of it."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

import graphkiln
from benchmarks import channel_sync
from benchmarks.channel_sync import factor_of, write_scaler
from graphkiln.store import open_store
from graphkiln.store.objects import object_name
from graphkiln.tasks.manifest import schema as manifest_schema
from graphkiln.tasks.reports.folder_switch import switching
from graphkiln.tasks.schedules import gates
from tests.commands import command, files_here
from tests.webhooks import receiving

WIDTH = 4
OTHER = "aarch64" if os.uname().machine == "x86_64" else "x86-64-v2"


@pytest.fixture
def hook(farm, tmp_path, monkeypatch):
    """Add the schedule `live`, for a manifest in the current folder, and yield its webhook."""
    monkeypatch.chdir(tmp_path)
    write_manifest({"a": 1})
    with receiving() as server:
        command("schedule", "add", "live", "m.json", "--cron", "@monthly", "--webhook", server.url)
        yield server
    command("schedule", "remove", "live")
    assert not list(open_store().folder.root.glob("pins/channel-*"))


def write_manifest(factors, width=WIDTH, output="y", gates=None, **defaults):
    paths = [
        str(write_scaler(Path(f"{name}.onnx"), n, width, output)) for name, n in factors.items()
    ]
    manifest = {"models": paths, "defaults": defaults} | ({"gates": gates} if gates else {})
    Path("m.json").write_text(json.dumps(manifest))


def run(factors, outcome="passed", **settings):
    write_manifest(factors, **settings)
    reply = command("schedule", "run", "live", "--wait", "--json", status=int(outcome != "passed"))
    assert reply.json["outcome"] == outcome
    return reply.json


def sync(*options, status=0):
    with mock.patch.dict(os.environ, GRAPHKILN_BROKER=""):
        return command("fetch", "--channel", "live", "-o", "out", *options, status=status)


def served():
    sync()
    return {path.name: factor_of(path, WIDTH) for path in Path("out").iterdir() if path.is_dir()}


def stamps(folder):
    found = {path: path.stat() for path in Path(folder).rglob("*") if path.is_file()}
    return {path: (one.st_ino, one.st_mtime_ns, one.st_ctime_ns) for path, one in found.items()}


def test_every_gate_can_be_set_in_a_manifest():
    assert list(gates.GATES) == list(manifest_schema.Gates.model_fields)


def test_a_run_that_loses_models_is_held_until_it_is_promoted(hook):
    first = run({"a": 1, "b": 2})
    held = run({"a": 2}, "held")
    assert held["held_by"] == {"lost_models": "The model b is gone."}
    assert hook.posts[-1].items() >= {**held, "channel": first["batch"]}.items()
    assert "The model b is gone." in hook.posts[-1]["text"]
    assert command("schedule", "history", "live", "--json").json["runs"][0] == held
    command("cache", "gc", "--max-size", "0", "--min-age", "0", "--keep-batches", "0s")
    assert served() == {"a": 1, "b": 2}
    assert command("schedule", "promote", "live", "--json").json["channel"] == held["batch"]
    assert served() == {"a": 2}
    assert "is held" in command("schedule", "promote", "live", status=2).err
    command("schedule", "rollback", "live")
    assert served() == {"a": 1, "b": 2}


def test_a_held_run_gives_way_to_a_later_good_one(hook):
    run({"a": 1, "b": 2})
    run({"a": 1}, "held")
    run({"a": 2, "b": 1})
    command("schedule", "promote", "live", status=2)
    assert len(list(open_store().folder.root.glob("pins/channel-*"))) == 2


@pytest.mark.parametrize(
    ("before", "after", "gate", "reason"),
    [
        ({"profiles": {"p": {}, "q": {}}}, {"profiles": {"p": {}}}, "lost_variants", "a/q-fp32"),
        ({}, {"output": "z"}, "changed_signatures", "-> (z: float32[?,4])"),
        ({}, {"width": 5}, "changed_signatures", "is (x: float32[?,5])"),
        ({}, {"dims": {"n": "1..8"}}, "changed_signatures", "is (x: float32[1..8,4])"),
        ({}, {"verify": False}, "lost_verification", "switched off"),
    ],
)
def test_a_worse_run_is_held_unless_its_gate_allows_it(hook, before, after, gate, reason):
    run({"a": 1}, **before)
    assert reason in run({"a": 1}, "held", **after)["held_by"].pop(gate)
    run({"a": 1}, gates={gate: "allow"}, **after)


def test_gates_can_be_tightened(hook):
    run({"a": 1}, verify=False, gates={"new_models": "hold"})
    strict = {"new_models": "hold", "unverified": "hold", "max_growth": 0.5}
    held = run({"a": 1, "b": 1}, "held", width=200, verify=False, gates=strict)
    assert held["held_by"].keys() == {*strict, "changed_signatures"}
    assert "no effect on `submit`" in command("submit", "m.json").err
    write_manifest({"a": 1}, gates={"lost_model": "allow"})
    assert "Did you mean 'lost_models'" in command("plan", "m.json", status=2).err


def test_a_sync_writes_only_what_changed_and_nothing_in_the_store(hook):
    options = {"external_weights": "shared", "fusion_report": True, "dump_graphs": True}
    run({"a": 1, "b": 2}, options=options)
    shutil.copytree(open_store().shown, "copy")  # Which the worker does not change, and unsealed.
    store = stamps("copy")
    with mock.patch.dict(os.environ, GRAPHKILN_STORE="copy"):
        assert served() == {"a": 1, "b": 2}
        assert stamps("copy") == store
        first = stamps("out")
        shutil.rmtree("copy/v1/cache")
        sync()
    assert stamps("out") == first
    run({"a": 1, "b": 1}, options=options)
    assert served() == {"a": 1, "b": 1}
    changed = {path.parts[1] for path, _ in stamps("out").items() - first.items()}
    assert changed == {"b", "report.json"}
    (weights,) = Path("out/b/weight").iterdir()
    weights.write_bytes(weights.read_bytes()[::-1])
    assert served() == {"a": 1, "b": 1}


def test_a_sync_takes_what_is_asked_for_and_prunes_only_its_own_files(hook):
    run({"a": 1, "b1": 2, "b2": 2}, targets=["host", OTHER], verify=False)
    sync()
    Path("out/a/notes.txt").write_text("mine")
    Path(f"out/b1/default-fp32-{OTHER}.kiln").write_text("mine too")
    report = sync("--target", "host", "--model", "b*", "--json").json
    assert (report["counts"]["total"], len(report["jobs"])) == (2, 2)
    left = {name.removeprefix("out/") for name in files_here() if name.startswith("out/")}
    mine = {"a/notes.txt", f"b1/default-fp32-{OTHER}.kiln"}
    assert left == {*mine, "b1/default-fp32-host.kiln", "b2/default-fp32-host.kiln", "report.json"}
    before = stamps("out")
    assert OTHER in sync("--target", "riscv", status=2).err
    assert stamps("out") == before
    held = run({"a": 1, "b1": 2, "b2": 2}, "held", verify=False)
    assert held["held_by"].keys() == {"lost_variants"}


def test_a_batch_removes_no_earlier_files_but_they_answer_no_more(hook):
    write_manifest({"a": 1, "b": 1}, profiles={"p": {}, "q": {}})
    command("submit", "m.json", "-o", "out")
    write_manifest({"a": 2}, profiles={"q": {}})
    graphkiln.submit("m.json").wait()
    command("fetch", "latest", "-o", "out", "--model", "a")
    assert len(list(Path("out").glob("*/*.kiln"))) == 4
    assert factor_of(Path("out/a"), WIDTH) == 2


def test_outputs_are_no_more_readable_than_their_sources_or_what_they_replace(hook):
    def modes():
        sync()
        paths = [*sorted(Path("out").glob("*/*.kiln")), Path("out/report.json")]
        return [path.stat().st_mode & 0o077 for path in paths]

    run({"a": 1, "b": 1})
    assert all(modes())
    for private in ("a.onnx", "out/b/default-fp32-host.kiln", "out/report.json"):
        Path(private).chmod(0o600)
    run({"a": 1, "b": 2})
    assert modes() == [0, 0, 0]


def test_a_damaged_store_leaves_the_folder_and_is_left_as_it_was(hook):
    run({"a": 1, "b": 1})
    sync()
    run({"a": 2, "b": 7})
    key = command("status", "latest", "--json").json["jobs"][1]["sha256"]
    damaged, before = open_store().folder.root / object_name(key), stamps("out")
    damaged.write_bytes(b"damaged")
    assert "lost or damaged 1 of the models" in sync(status=1).err
    assert (stamps("out"), damaged.read_bytes()) == (before, b"damaged")


@pytest.mark.parametrize("move", ["promote", "rollback"])
def test_a_channel_does_not_move_to_a_damaged_release(hook, move):
    batches = {"rollback": run({"a": 11, "b": 1})["batch"]}
    run({"a": 2, "b": 1})
    batches["promote"] = run({"a": 12}, "held")["batch"]
    key = command("status", batches[move], "--json").json["jobs"][0]["sha256"]
    (open_store().folder.root / object_name(key)).write_bytes(b"damaged")
    assert "such as a/default-fp32-host" in command("schedule", move, "live", status=1).err
    assert served() == {"a": 2, "b": 1}


def test_a_sync_that_waited_for_the_folder_brings_back_no_earlier_release(farm, hook):
    def overtaken(folder):
        patch.stop()
        with farm.environment():
            run({"a": 2})
        assert served() == {"a": 2}
        return switching(folder)

    run({"a": 1})
    patch = mock.patch("graphkiln.tasks.reports.delivery.switching", overtaken)
    patch.start()
    assert served() == {"a": 2}


def test_a_filter_that_matches_nothing_says_so(hook, caplog):
    run({"a": 1})
    sync("--model", "a", "--model", "bb", "--target", "host,arm")
    assert [line.partition(" has")[0] for line in caplog.messages] == ["--target arm", "--model bb"]


def test_a_damaged_record_is_not_taken_for_a_missing_channel(hook):
    run({"a": 1})
    (open_store().folder.root / "schedules/live.json").write_text("{")
    assert "is damaged" in sync(status=1).err
    command("schedule", "list")
    assert served() == {"a": 1}


def test_readers_see_whole_releases_while_syncs_are_killed(farm):
    counts = channel_sync.measure(farm, syncs=4)
    command("schedule", "remove", "live")
    assert (counts["mixed"], counts["missing"], counts["hidden"], counts["files"]) == (0, 0, 0, 6)
    assert counts["reads"]
