import pytest
from huggingface_hub import constants

from graphkiln.runtime.errors import ModelError
from graphkiln.store import open_store
from graphkiln.tasks.manifest.expansion import expand_manifest
from graphkiln.tasks.submission import prepare_jobs
from tests.source_harness import version, versions_captured

MODEL = "hf://owner/name/m.onnx"


def test_a_branch_that_moves_does_not_mix_two_commits(hub, tmp_path):
    first = hub.commit(version(1) | {"n.onnx": version(1)["m.onnx"]})

    def move(call):
        if call.method == "GET":
            hub.commit(version(2) | {"n.onnx": version(2)["m.onnx"]})

    hub.before = move
    assert versions_captured(MODEL) == (1, 1)
    hub.branches["main"], hub.before = first, lambda call: None
    (tmp_path / "b.yaml").write_text(f"models: [{MODEL}, hf://owner/name/n.onnx]")
    jobs = prepare_jobs(expand_manifest(tmp_path / "b.yaml"), open_store())
    assert [job.spec.revision for job in jobs] == [first, first]


@pytest.mark.parametrize("status", [401, 503])
def test_an_unreachable_hub_is_an_error_though_the_model_is_cached(hub, monkeypatch, status):
    commit = hub.commit(version(1))
    assert versions_captured(MODEL) == (1, 1)
    hub.before = lambda call: (status, {}, b"")
    with pytest.raises(ModelError, match=f"the Hub answered {status}"):
        versions_captured(MODEL)
    assert versions_captured(f"hf://owner/name@{commit}/m.onnx") == (1, 1)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert versions_captured(MODEL) == (1, 1)


def test_one_busy_answer_is_tried_again(hub):
    hub.commit(version(1))
    hub.before = lambda call: (503, {}, b"") if len(hub.calls) == 1 else None
    assert versions_captured(MODEL) == (1, 1)


@pytest.mark.parametrize("url", ["hf://models/owner/name@rel%2F1", "hf://owner/name@refs/pr/1"])
def test_addresses_are_read_as_the_hubs_client_reads_them(hub, url):
    hub.commit(version(1))
    hub.commit(version(2), "rel/1")
    hub.commit(version(2), "refs/pr/1")
    assert versions_captured(f"{url}/m.onnx") == (2, 2)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("hf://hush@owner/name/absent.onnx", "hf://owner/name/absent.onnx does not exist"),
        ("hf://me:hush@owner/name@v9/m.onnx", "no such branch"),
    ],
)
def test_a_token_in_the_address_is_sent_and_not_shown(hub, url, cause):
    hub.commit(version(1))
    with pytest.raises(ModelError, match=cause):
        versions_captured(url)
    assert {call.login for call in hub.calls if "owner" in call.path} == {"hush"}


def test_a_glob_sees_files_added_since_it_was_last_expanded(hub, tmp_path):
    (tmp_path / "b.yaml").write_text("models: hf://owner/name/*.onnx")
    for names in (["a"], ["a", "b"]):
        hub.commit({f"{name}.onnx": b"" for name in names})
        found = [wanted.inputs.model for wanted in expand_manifest(tmp_path / "b.yaml").jobs]
        assert found == [f"hf://owner/name/{name}.onnx" for name in names]
