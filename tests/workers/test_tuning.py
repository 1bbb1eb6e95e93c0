"""Tuning on a farm."""

import json
from dataclasses import replace

from graphkiln.pipeline.bank import Bank, winners
from graphkiln.store import open_store


def test_a_schedule_tunes_once_and_follows_the_bank_without_timing_again(rig, cli):
    def run():
        cli("schedule", "run", "nightly", "--wait")
        jobs = cli("status", "latest", "--json").json["jobs"]
        assert {job["state"] for job in jobs} == {"succeeded"}
        return jobs

    rig.start_worker("-c", "2")
    defaults = {"measure": False, "dims": {"batch": 70}}
    models = [{"path": 0, "tune": True}]
    manifest = rig.manifest(models, defaults=defaults)
    cli("schedule", "add", "nightly", manifest, "--cron", "@daily", status=0)
    [tuned] = run()
    assert tuned["trials"]["done"] == tuned["trials"]["asked"] > 0
    [again] = run()
    assert (again["sha256"], again["cached"]) == (tuned["sha256"], True)

    bank = Bank(open_store().files)
    entry = next(record for record in winners(bank.read()) if "strassen" in record.tried)
    other = "gemm blocking.rows=64" if entry.choice == "strassen" else "strassen"
    bank.add([replace(entry, choice=other, speedup=99.0)])
    [rebuilt] = run()
    assert (rebuilt["choices"][entry.problem], rebuilt["trials"]) == (other, None)
    assert run()[0]["cached"]

    bank.clear(keep_current=False)
    flags = f"--option=kernel_choices={json.dumps(rebuilt['choices'])}", "--dim=batch=70"
    replayed = cli(
        "compile", rig.folder / "models/m0.onnx", *flags, "-o", rig.folder / "m.kiln", "--json"
    )
    assert replayed.json["sha256"] == rebuilt["sha256"]
