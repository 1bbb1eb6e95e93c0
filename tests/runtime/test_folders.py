import json
from dataclasses import replace

import pytest
from numpy.testing import assert_array_equal

from graphkiln.runtime import load, variants, weights
from graphkiln.runtime.errors import ModelError
from tests.runtime.handmade import HOST, WEIGHTS, adder, move_weights_out, rows, write

PLAIN = replace(HOST, name="plain", cpu_features=())


def report(folder, model="net", **files):
    jobs = [
        {"model": model, "state": state, "file": file and f"{folder.name}/{file}"}
        for state, file in files.items()
    ]
    draft = folder.parent / "draft"
    draft.write_text(json.dumps({"batch": "1", "jobs": jobs}))
    draft.replace(folder.parent / "report.json")


def bias_of(path):
    with load(path) as model:
        return model.run({"x": 0 * rows(2)})["y"][0]


@pytest.fixture
def folder(tmp_path):
    """A retrained model, beside an earlier build of it for a better target."""
    (folder := tmp_path / "out/net").mkdir(parents=True)
    write(folder / "stale.kiln", adder(2))
    write(folder / "new.kiln", adder(2), target=PLAIN, weights=WEIGHTS + 1)
    return folder


def test_only_the_reports_files_count_however_the_folder_is_named(folder, tmp_path, monkeypatch):
    write(folder / "other-precision.kiln", adder(4), options='{"precision": "fp16"}')
    report(folder, succeeded="new.kiln", cancelled=None)
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(folder)
    for name in (folder, f"{folder}/", ".", "../net", tmp_path / "link"):
        assert_array_equal(bias_of(name), WEIGHTS + 1)
    assert_array_equal(bias_of(folder / "stale.kiln"), WEIGHTS)


def test_an_encoded_folder_name_is_found_in_the_report(folder):
    folder = folder.rename(folder.with_name("a%2Fb%25"))
    report(folder, model="a/b%", succeeded="new.kiln")
    assert_array_equal(bias_of(folder), WEIGHTS + 1)


def test_no_stale_file_stands_in_for_one_that_is_unbuilt_missing_or_unknown(folder):
    report(folder, failed=None, cancelled=None)
    with pytest.raises(ModelError, match=r"lists no file .* cancelled, failed"):
        load(folder)
    report(folder, succeeded="gone.kiln")
    with pytest.raises(ModelError, match=r"gone\.kiln: No such file"):
        load(folder)
    (folder.parent / "report.json").write_text('{"batch": "1", "jo')
    with pytest.raises(ModelError, match="says which files are current"):
        load(folder)


def test_a_report_of_something_else_has_no_say(folder):
    report(folder, model="other", succeeded="new.kiln")
    assert load(folder).path.name == "stale.kiln"
    (folder.parent / "report.json").write_text('["of another program"]')
    assert load(folder).path.name == "stale.kiln"


def test_a_load_starts_again_when_a_release_overtakes_it(folder, monkeypatch):
    def release_meanwhile(place):
        files = list_variants(place)
        if (folder / "stale.kiln").exists():
            report(folder, succeeded="new.kiln")
            (folder / "stale.kiln").unlink()
        return files

    report(folder, succeeded="stale.kiln")
    list_variants = variants.list_variants
    monkeypatch.setattr(variants, "list_variants", release_meanwhile)
    assert_array_equal(bias_of(folder), WEIGHTS + 1)


def test_a_model_that_is_replaced_before_its_weights_are_opened_is_read_again(folder, monkeypatch):
    def replace_meanwhile(*arguments):
        if (folder / "new.kiln").exists():
            move_weights_out(folder / "new.kiln", folder / "weight/own")
            (folder / "new.kiln").replace(folder / "stale.kiln")
        return follow_link(*arguments)

    move_weights_out(folder / "stale.kiln", folder / "weight/own")
    follow_link = weights._follow_link
    monkeypatch.setattr(weights, "_follow_link", replace_meanwhile)
    assert_array_equal(bias_of(folder / "stale.kiln"), WEIGHTS + 1)
