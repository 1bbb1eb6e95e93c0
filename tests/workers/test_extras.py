"""A farm on which only some machines have PyTorch."""

import os
import sys
from dataclasses import replace

import graphkiln
from benchmarks.farm_rig import until
from graphkiln.farm.client import open_farm
from graphkiln.pipeline.formats.extras import EXTRAS
from graphkiln.tasks.manifest.expansion import expand_manifest
from graphkiln.tasks.submission import prepare_jobs
from tests.torch_harness import write_pt2


def test_one_worker_with_pytorch_serves_a_mixed_batch_and_converts_once(rig, cli, monkeypatch):
    source = str(write_pt2(rig.folder / "net.pt2"))
    (bare := rig.folder / "bare").mkdir()
    (bare / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    plain = rig.start_worker(PYTHONPATH=os.pathsep.join([str(bare), *sys.path]))
    for module in EXTRAS["torch"]:  # The submitter has none either.
        monkeypatch.setitem(sys.modules, module, None)
    variant = {"name": "fixed", "dims": {"batch": 2}, "verify": False, "measure": False}
    manifest = rig.manifest([0, {"path": source}, {"path": source, **variant}])
    plan = cli("plan", manifest, "--json").json["jobs"]
    assert [job["from_stage"] for job in plan] == ["preprocess", "convert", "convert"]
    batch = graphkiln.submit(manifest)
    until(lambda: batch.status()["jobs"][0]["state"] == "succeeded")
    assert "graphkiln[torch]" in " ".join(cli("status", batch.id).out.split())

    # It takes no stage that the other can do.
    able = rig.start_worker("-c", "1", "--stages", "convert,verify")
    assert "torch" in rig.entry(able).extras and "torch" not in rig.entry(plain).extras
    ends = [(job["state"], job["verified"]) for job in batch.wait()["jobs"]]
    assert ends == [("succeeded", True), ("succeeded", True), ("succeeded", False)]

    cli("schedule", "add", "nightly", manifest, "--cron", "@daily")
    cli("schedule", "run", "nightly", "--wait")
    assert cli("status", "latest", "--json").json["jobs"][1]["speed"]["source_ms"]
    cli("schedule", "run", "nightly", "--wait")
    again = cli("status", "latest", "--json").json["jobs"]
    assert [(job["state"], job["worker"]) for job in again] == [("succeeded", None)] * 3
    assert rig.ledger.metrics()["stages:ran:convert"] == 1
    with open_farm() as farm:
        upgraded = [replace(rig.entry(able), exporters={"torch": "torch 99"})]
        anew = prepare_jobs(expand_manifest(manifest), farm.store, workers=upgraded)[1]
    assert (anew.state, anew.stage_name) == ("queued", "convert")
