import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.farm_rig import write_model
from graphkiln.atc.resolve import resolve_options
from graphkiln.pipeline import fingerprint, lookups, stages
from graphkiln.pipeline.formats.sources import capture
from graphkiln.pipeline.request.options import FIRST_READERS
from graphkiln.pipeline.request.request import Request
from graphkiln.pipeline.verify.data import capture_data
from graphkiln.store import open_store


@pytest.fixture
def store():
    return open_store()


def request_for(seed, folder, store, **options):
    source = capture(str(write_model(folder / "model.onnx", seed)), store)
    return Request(source.key, resolve_options(options=options).options)


def run_stage(name, key, request, store):
    return stages.with_local_trials(lambda: stages.run_stage(name, key, request, store), store)


def stages_that_run(request, store):
    ran, key = [], request.source
    for name in stages.route(request)[:-1]:
        outcome = run_stage(name, key, request, store)
        ran += [name] * (not outcome.cached)
        key = outcome.key
    return ran


def test_variants_share_the_stages_that_do_not_read_their_options(tmp_path, store):
    first = request_for(9001, tmp_path, store)
    assert len(stages_that_run(first, store)) == 5
    assert stages_that_run(first, store) == []
    variant = request_for(9001, tmp_path, store, reuse_memory=False)
    assert stages_that_run(variant, store) == ["check", "build"]


def test_a_verdict_is_cached_apart_from_its_artefact(tmp_path, store):
    request = request_for(9002, tmp_path, store)
    built = stages.run_request(request, store)
    assert lookups.find_result(request, store) == replace(built, cached=True)
    with_data = lookups.find_result(replace(request, data=capture_data({}, store)), store)
    assert (with_data.artefact, with_data.findings) == (built.artefact, {})
    assert with_data.next_stage == "verify"


def test_a_tolerance_is_recorded_by_the_build_alone(tmp_path, store):
    request = request_for(9012, tmp_path, store)
    stages_that_run(request, store)
    assert stages_that_run(replace(request, tolerance=1e-5), store) == ["build"]


def test_only_a_request_that_needs_the_search_goes_through_it(tmp_path, store):
    narrow = request_for(9013, tmp_path, store, precision="fp16")
    assert "search" in stages.route(narrow)
    assert "search" not in stages.route(replace(narrow, verify=False))
    assert "search" not in stages.route(request_for(9013, tmp_path, store))
    fitted = replace(narrow, tolerance=1e-6)
    stages.run_until("check", fitted, store)
    assert lookups.first_uncached(fitted, store) == "search"
    assert stages_that_run(fitted, store)[0] == "search"
    assert lookups.first_uncached(fitted, store) == "verify"


def test_a_narrow_build_that_passes_at_once_is_built_and_verified_once(tmp_path, store):
    request = request_for(9014, tmp_path, store, precision="fp16")
    assert stages_that_run(request, store) == ["check", "search"]
    assert lookups.find_result(request, store).findings["verified"]


def test_a_later_stage_makes_up_for_a_search_that_is_not_in_the_store(tmp_path, store):
    request = replace(request_for(9015, tmp_path, store, precision="fp16"), tolerance=1e-6)
    alone = run_stage("preprocess", request.source, request, store)
    assert stages.run_stage("search", request.source, request, store).cached
    assert stages.run_until("preprocess", request, store) == alone.key


def test_a_worker_that_preprocesses_also_searches():
    assert stages.taken_with(["preprocess"]) == ["search", "preprocess"]
    assert stages.taken_with(["build"]) == ["tune", "build"]
    assert stages.taken_with(["search"]) == ["search"]


def test_options_are_marked_with_stages_of_the_table():
    assert set(FIRST_READERS.values()) <= stages.STAGES.keys()


def test_the_table_is_read_without_heavy_libraries():
    heavy = "{'numpy', 'onnx', 'pydantic'} & sys.modules.keys()"
    code = f"import sys, graphkiln.pipeline.stages; assert not {heavy}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_graph_that_is_damaged_between_stages_is_built_again(tmp_path, store):
    request, announced = request_for(9003, tmp_path, store), []
    graph = stages.run_until("preprocess", request, store)

    def damage(stage):
        if stage == "placement" and stage not in announced:
            store.path(graph).write_bytes(b"damaged")
        announced.append(stage)

    assert stages.run_request(request, store, damage).findings["verified"]
    assert announced.count("preprocess") == 2


def test_a_compiler_whose_files_were_replaced_fills_no_cache_key(tmp_path, store, monkeypatch):
    request, kernel = request_for(9004, tmp_path, store), tmp_path / "kernel.c"
    monkeypatch.setitem(fingerprint._survey()[1], str(kernel), None)
    kernel.touch()
    stages.run_request(request, store)
    assert lookups.first_uncached(request, store) == "check"


def test_the_fingerprint_covers_every_kind_of_file_in_the_compiler():
    files = Path(fingerprint.__file__).parent.rglob("[!.]*.*")
    kinds = {path.suffix for path in files if "__pycache__" not in path.parts}
    assert kinds == {Path(name).suffix for name in fingerprint._survey()[1]}
