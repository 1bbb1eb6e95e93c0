from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.farm_rig import write_model
from graphkiln.pipeline import fingerprint, stages
from graphkiln.pipeline.formats.sources import capture
from graphkiln.pipeline.options.parse import resolve_options
from graphkiln.pipeline.verify.data import capture_data
from graphkiln.store import open_store


@pytest.fixture
def store():
    return open_store()


def request_for(seed, folder, store, **options):
    source = capture(str(write_model(folder / "model.onnx", seed)), store)
    return stages.Request(source.key, resolve_options(options=options).options)


def stages_that_run(request, store):
    ran, key = [], request.source
    for stage in stages.STAGES:
        outcome = stages.run_stage(stage, key, request, store)
        ran += [stage.name] * (not outcome.cached)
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
    assert stages.find_result(request, store) == replace(built, cached=True)
    with_data = stages.find_result(replace(request, data=capture_data({}, store)), store)
    assert (with_data.artefact, with_data.verdict) == (built.artefact, None)


def test_a_tolerance_is_recorded_by_the_build_alone(tmp_path, store):
    request = request_for(9012, tmp_path, store)
    stages_that_run(request, store)
    assert stages_that_run(replace(request, tolerance=1e-5), store) == ["build"]


def test_a_graph_that_is_damaged_between_stages_is_built_again(tmp_path, store):
    request, announced = request_for(9003, tmp_path, store), []
    graph = stages.run_stage(stages.PREPROCESS, request.source, request, store).key

    def damage(stage):
        if stage is stages.PLACEMENT and stage not in announced:
            store.path(graph).write_bytes(b"damaged")
        announced.append(stage)

    assert stages.run_request(request, store, damage).verdict.verified
    assert announced.count(stages.PREPROCESS) == 2


def test_a_compiler_whose_files_were_replaced_fills_no_cache_key(tmp_path, store, monkeypatch):
    request, kernel = request_for(9004, tmp_path, store), tmp_path / "kernel.c"
    monkeypatch.setitem(fingerprint._survey()[1], str(kernel), None)
    kernel.touch()
    stages.run_request(request, store)
    assert stages.first_uncached(request, store) is stages.CHECK


def test_the_fingerprint_covers_every_kind_of_file_in_the_compiler():
    files = Path(fingerprint.__file__).parent.rglob("[!.]*.*")
    kinds = {path.suffix for path in files if "__pycache__" not in path.parts}
    assert kinds == {Path(name).suffix for name in fingerprint._survey()[1]}
