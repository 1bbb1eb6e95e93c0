"""The loop that hands out stages when there is no Redis, with real sandboxes."""

from contextlib import closing
from dataclasses import replace
from itertools import pairwise

from benchmarks.farm_rig import write_model
from graphkiln.atc.resolve import resolve_options
from graphkiln.pipeline.formats.sources import capture
from graphkiln.store import open_store
from graphkiln.tasks import execution
from graphkiln.tasks.records.files import BatchRecord
from graphkiln.tasks.records.jobs import Job, Spec, Summary
from graphkiln.tasks.records.rules import RETRIES
from graphkiln.workers.isolation import Limits
from graphkiln.workers.serverless import _Loop

LIMITS = Limits(3600, 2**33)


def record_of(folder, *identities):
    """Each job fails its first stage, for a dimension that the model lacks."""
    source = capture(str(write_model(folder / "m.onnx", 0)), open_store()).key
    options = resolve_options(dims={"absent": 1}).options
    spec = Spec("m", "default", "fp32", "host", "m.onnx", options, source)
    jobs = [Job(index, spec, identity=identity) for index, identity in enumerate(identities)]
    return BatchRecord(Summary("batch", "", "", 0), jobs, [[] for _ in jobs])


def run(record):
    with closing(_Loop(record, 1, LIMITS)) as loop:
        while loop.turn():
            pass


def test_a_job_that_must_wait_lets_later_ones_pass(tmp_path):
    record = record_of(tmp_path, "same", "same", "other")
    with closing(_Loop(record, 2, LIMITS)) as loop:
        loop.turn()
    assert [job.started is not None for job in record.jobs] == [True, False, True]


def test_a_job_pauses_between_tries_while_the_store_fails(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError("no room")

    monkeypatch.setattr(execution, "_run_job_stage", fail)
    monkeypatch.setitem(RETRIES, "store", replace(RETRIES["store"], pause=0.2))
    run(record := record_of(tmp_path, "one"))
    *tries, end = record.events[0]
    assert ([event.what for event in tries], end.what) == (["interrupted"] * 4, "failed")
    assert all(later.time - earlier.time >= 0.2 for earlier, later in pairwise(tries))


def test_an_ordinary_error_is_not_logged_as_an_interruption(tmp_path):
    run(record := record_of(tmp_path, "one"))
    assert [event.what for event in record.events[0]] == ["erred", "failed"]
