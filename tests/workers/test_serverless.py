"""The loop that hands out stages when there is no Redis, with real sandboxes."""

from contextlib import closing
from itertools import pairwise

from benchmarks.farm_rig import write_model
from graphkiln.pipeline.formats.sources import capture
from graphkiln.pipeline.options.parse import resolve_options
from graphkiln.store import open_store
from graphkiln.tasks import execution
from graphkiln.tasks.records.files import Book
from graphkiln.tasks.records.jobs import Job, Spec, Summary
from graphkiln.workers.serverless import _Loop


def book_of(folder, *identities):
    """Each job fails its first stage, for a dimension that the model lacks."""
    source = capture(str(write_model(folder / "m.onnx", 0)), open_store()).key
    options = resolve_options(dims={"absent": 1}).options
    spec = Spec("m", "default", "fp32", "host", "m.onnx", options, source)
    jobs = [Job(index, spec, identity=identity) for index, identity in enumerate(identities)]
    return Book(Summary("batch", "", "", 0), jobs, [[] for _ in jobs])


def run(book):
    with closing(_Loop(book, slots=1)) as loop:
        while loop.turn():
            pass


def test_a_job_that_must_wait_lets_later_ones_pass(tmp_path):
    book = book_of(tmp_path, "twin", "twin", "other")
    with closing(_Loop(book, slots=2)) as loop:
        loop.turn()
    assert [job.started is not None for job in book.jobs] == [True, False, True]


def test_a_job_pauses_between_tries_while_the_store_fails(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError("no room")

    monkeypatch.setattr(execution, "_run_job_stage", fail)
    monkeypatch.setitem(execution._PAUSE_SECONDS, "store", 0.2)
    run(book := book_of(tmp_path, "one"))
    *tries, end = book.events[0]
    assert ([event.what for event in tries], end.what) == (["interrupted"] * 4, "failed")
    assert all(later.time - earlier.time >= 0.2 for earlier, later in pairwise(tries))


def test_an_ordinary_error_is_not_logged_as_an_interruption(tmp_path):
    run(book := book_of(tmp_path, "one"))
    assert [event.what for event in book.events[0]] == ["erred", "failed"]
