import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from graphkiln.pipeline.cpu_kind import cpu_kind
from graphkiln.pipeline.stages import run_trial, with_local_trials
from graphkiln.pipeline.trials import Suspended, Trials
from graphkiln.runtime.errors import BuildError, InputError, RequestError
from graphkiln.store import open_store, upkeep
from tests.source_harness import bucket  # noqa: F401 (a fixture)
from tests.trial_functions import runs, trial


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path / "store"))


def test_a_search_in_a_thread_runs_each_trial_once_and_counts_the_same_time_again(store, tmp_path):
    log, heard = tmp_path / "log", []

    def search():
        trials = Trials(store, cpu_kind())
        first = trials.run([trial(log, 2), trial(log, 3), trial(log, 2)])
        total = sum(result.value["square"] for result in first)
        timed, refused = trials.run([trial(log, total, timed=True), trial(log, 0, fault="error")])
        with pytest.raises(InputError, match="does not fit"):
            _ = refused.value
        return timed.value["square"], trials.seconds

    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(with_local_trials, search, store, lambda *n: heard.append(n)).result()
    assert found[0] == 17**2
    assert search() == found
    assert sorted(run["number"] for run in runs(log)) == [0, 2, 3, 17]
    assert heard == [(0, 2), (1, 2), (2, 2), (2, 4), (3, 4), (4, 4)]


def test_a_stored_error_keeps_the_class_that_gives_its_exit_status(store, tmp_path):
    refused = trial(tmp_path / "log", 1, fault="options")
    run_trial(refused, refused.key(""), store)
    [result] = Trials(store, "").run([refused])
    assert isinstance(result.error, RequestError)


def test_only_a_timed_result_is_for_one_kind_of_cpu(store, tmp_path):
    plain, timed = trial(tmp_path / "log", 1), trial(tmp_path / "log", 1, timed=True)
    for each in (plain, timed):
        assert run_trial(each, each.key("one"), store)
    with pytest.raises(Suspended) as raised:
        Trials(store, "another").run([plain, timed])
    assert [*raised.value.missing.values()] == [timed]
    with pytest.raises(BuildError, match="no CPU at hand"):
        Trials(store, "").run([timed])


def test_the_collector_spares_a_search_until_it_ends(store, tmp_path):
    wanted = trial(tmp_path / "log", 5)

    def search():
        with Trials(store, "").pinned("name") as trials:
            return trials.run([wanted])[0].value["object"]

    with pytest.raises(Suspended):
        search()
    run_trial(wanted, wanted.key(""), store)
    assert upkeep.collect(store, 0, min_age=-9).removed_objects == 0
    assert store.get(search()) == b"square of 5"
    assert upkeep.collect(store, 0, min_age=-9).removed_objects == 2


def test_machines_share_trials_through_a_bucket(bucket, tmp_path, monkeypatch):  # noqa: F811
    def machine(name):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        return open_store("s3://bucket/store")

    def search():
        with Trials(asker, "kind").pinned("name") as trials:
            return trials.run(wanted)

    asker, worker, log = machine("asker"), machine("worker"), tmp_path / "log"
    wanted = [trial(log, 5), trial(log, 6, timed=True), trial(log, 7, fault="error")]
    with pytest.raises(Suspended):
        search()
    assert run_trial(wanted[0], wanted[0].key("kind"), worker)
    assert upkeep.collect(worker, 0, min_age=-9).removed_objects == 0
    theirs, ours, refused = with_local_trials(search, asker)
    assert asker.get(theirs.value["object"]) == b"square of 5"
    assert worker.get(ours.value["object"]) == b"square of 6"
    assert refused.error and not worker.lookup(wanted[2].key("kind"))
    assert sorted(run["number"] for run in runs(log)) == [5, 6, 7]


@pytest.mark.parametrize("is_fatal", [False, True])
def test_only_a_trial_that_erred_runs_again_for_a_later_stage(store, tmp_path, is_fatal):
    wanted = [trial(tmp_path / "log", 1), trial(tmp_path / "log", 2, fault="error")]

    def stage():
        with Trials(store, "").pinned("name") as trials:
            results = [trials.run([each])[0] for each in wanted]
            return results[-1].value if is_fatal else None

    for _ in range(2):
        with pytest.raises(InputError) if is_fatal else nullcontext():
            with_local_trials(stage, store)
    assert [run["number"] for run in runs(tmp_path / "log")] == [1, 2, 2]


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"fault": "crash"}, BuildError, "crashed: Killed"),
        ({"fault": "bug"}, RuntimeError, "KeyError"),
        ({"target": "macos-arm64"}, BuildError, "does not run macos-arm64"),
    ],
)
def test_a_trial_that_cannot_end_is_a_clear_failure(store, tmp_path, given, error, words):
    wanted = [trial(tmp_path / "log", n, **given) for n in (1, 2)]
    with pytest.raises(error, match=words):
        with_local_trials(lambda: Trials(store, "").run(wanted), store)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_unguarded_script_that_is_stopped_leaves_no_process(tmp_path, number):
    log, script = tmp_path / "log", tmp_path / "script.py"
    script.write_text(f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.path[:] = {sys.path!r}
from graphkiln.pipeline.stages import Trials, with_local_trials
from graphkiln.store import open_store
from tests.trial_functions import trial
print("started", flush=True)
store, endless = open_store({str(tmp_path)!r}), trial({str(log)!r}, 1, True, waits_for="/never")
with_local_trials(lambda: Trials(store, "any").run([endless]), store)
""")
    with subprocess.Popen([sys.executable, script], stdout=-1, stderr=-1, text=True) as user:
        while not runs(log):
            assert user.poll() is None
            time.sleep(0.02)
        user.send_signal(number)
        # The child holds standard error open for as long as it lives.
        assert user.communicate(timeout=30)[0] == "started\n"
