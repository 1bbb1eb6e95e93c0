"""Record this version's fixtures, just before it is released: python -m tests.release.record

Those of earlier releases are never recorded again.
"""

import io
import os
import shutil
import socket
import sys
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

import graphkiln
from benchmarks.farm_rig import GRAPHKILN, open_rig, printing_options, until
from graphkiln.store import Store
from graphkiln.tasks.schedules.changes import Schedules
from tests.release.fixtures import (
    FOLDER,
    HOST,
    RELEASED,
    TARGET,
    dump_redis,
    restore,
    write_manifest,
)
from tests.release.surface import describe_surface, keep_documented
from tests.support import parse

LONG_AGO = 1_700_000_000


def record_model():
    text = "g (float[n,4] x) => (float[n,3] y) { p = MatMul(x, w) s = Sin(p) y = Relu(s) }"
    model = parse(text, w=np.arange(12, dtype=np.float32).reshape(4, 3) / 8)
    model.graph.node[1].name = "sine"
    onnx.save(model, FOLDER / "sine.onnx")
    options = {"pin": {"sine": "framework"}}
    path = graphkiln.compile(
        FOLDER / "sine.onnx", FOLDER / "m.kiln", target=TARGET, options=options
    )
    return path.read_bytes()


def submit(rig, name, *models):
    return rig.run("submit", write_manifest(FOLDER, name, *models))["batch"]


def stop(process):
    process.terminate()
    process.wait()


def record_history(rig):
    """Leave `nightly` overdue, with missed, passed and failed runs and two sets of models."""
    schedules, manifest = (
        Schedules(rig.ledger, Store(FOLDER / "store")),
        write_manifest(FOLDER, "nightly", 1),
    )
    rig.run("schedule", "add", "nightly", manifest, "--cron", "@monthly")
    schedules.set("nightly", last_due=LONG_AGO)
    scheduler = rig.start(*GRAPHKILN, "scheduler")
    until(lambda: schedules.get("nightly").releases)
    stop(scheduler)
    for model in (6, "absent.onnx"):
        write_manifest(FOLDER, "nightly", model)
        if rig.run("schedule", "run", "nightly", "--wait")["outcome"] == "held":
            rig.run("schedule", "promote", "nightly")
    schedules.set("nightly", cron="0 2 * * *", zone="Europe/Berlin", last_due=LONG_AGO)


def record_unfinished_batches(rig):
    """Leave a job half way, one not started, and a run of the schedule `weekly` in progress."""
    worker = rig.start_worker("-c1", "--stages", "check,preprocess")
    halfway = submit(rig, "halfway", 7)
    until(lambda: rig.ledger.jobs(halfway)[0].stage == 2)
    stop(worker)
    submit(rig, "queued", 8)
    rig.run("schedule", "add", "weekly", write_manifest(FOLDER, "weekly", 9), "--cron", "@weekly")
    rig.run("schedule", "run", "weekly")
    rig.run("schedule", "pause", "weekly")


def record_farm():
    """Return the dump of Redis, and the store's files by name."""
    (FOLDER / "sitecustomize.py").write_text(
        f"import socket\nsocket.gethostname = lambda: {HOST!r}"
    )
    with open_rig(FOLDER) as rig:
        places = os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")]))
        rig.settings |= {"GRAPHKILN_KEEP": "36500d", "PYTHONPATH": places}
        worker = rig.start_worker("-c1", "--time-limit", "0.001")
        rig.await_end(submit(rig, "timed-out", 10))
        stop(worker)
        rig.run("cancel", submit(rig, "cancelled", 4, 5))
        worker = rig.start_worker()
        printing = {"path": 2, "options": printing_options(FOLDER)}
        faulty = {"path": 3, "dims": {"absent": 1}}
        rig.await_end(submit(rig, "mixed", 1, printing, faulty, "absent.onnx"))
        record_history(rig)
        stop(worker)
        record_unfinished_batches(rig)
        dump = dump_redis(rig.ledger.redis)
        rig.settings |= {"GRAPHKILN_BROKER": "", "PATH": str(FOLDER)}  # Records in files.
        submit(rig, "serverless", 11, faulty)
    files = sorted(path for path in (FOLDER / "store").rglob("*") if path.is_file())
    return dump, {str(path.relative_to(FOLDER / "store")): path.read_bytes() for path in files}


def refuse_traces_of_this_machine(contents):
    traces = [f"@{socket.gethostname()}", f"{Path.home()}/", sys.prefix, str(RELEASED.parents[2])]
    for name, content in contents.items():
        if found := [trace for trace in traces if trace.encode() in content]:
            raise SystemExit(f"{name} holds {found[0]}.")


def pack(files, path):
    with tarfile.open(path, "w:xz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def main():
    version = graphkiln.__version__
    FOLDER.mkdir()
    try:
        model, (dump, files) = record_model(), record_farm()
    finally:
        shutil.rmtree(FOLDER)
    refuse_traces_of_this_machine({"The model": model, "The dump": dump.encode(), **files})
    (RELEASED / f"{version}.kiln").write_bytes(model)
    (RELEASED / f"{version}.redis.jsonl").write_text(dump)
    pack(files, RELEASED / f"{version}.store.tar.xz")
    with TemporaryDirectory() as folder, chdir(folder), restore(version, Path(folder)) as rig:
        surface = describe_surface(rig, RELEASED / f"{version}.kiln")
    lines = keep_documented(surface, Path(__file__).parents[2])
    (RELEASED / f"{version}.surface.txt").write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    main()
