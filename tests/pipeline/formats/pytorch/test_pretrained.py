"""Models that transformers has saved, in folders and on the Hub."""

import json

import numpy as np
import pytest

import graphkiln
from graphkiln.pipeline.formats.sources import capture, load_source
from graphkiln.runtime.errors import ModelError
from graphkiln.store import open_store
from graphkiln.tasks.manifest.expansion import expand_manifest
from tests.support import assert_same
from tests.torch_harness import pickle_that_makes

CONFIG = {"model_type": "bert"}


def test_a_repository_compiles_by_name_and_its_folder_is_the_same_source(
    hub, tmp_path, monkeypatch, capsys
):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 50, "initializer_range": 0.3}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    net, folder = transformers.BertForTokenClassification(config).eval(), tmp_path / "saved"
    net.save_pretrained(folder, max_shard_size="20kB")
    hub.commit({file.name: file.read_bytes() for file in folder.iterdir()}, "v1.0")
    monkeypatch.chdir(tmp_path)
    path = graphkiln.compile("hf://owner/name@v1.0", fallback=False)
    model = graphkiln.load(path)
    assert path.name == "name.kiln" and not capsys.readouterr().out
    assert {port.shape for port in model.description.gears[0].inputs} == {("batch", "sequence")}
    for shape in (1, 5), (3, 17):
        ids = np.random.default_rng(0).integers(0, 50, shape)
        feeds = {"input_ids": ids, "attention_mask": np.sign(ids % 5), "token_type_ids": ids % 2}
        wanted = net(**{name: torch.tensor(x) for name, x in feeds.items()}).logits
        assert_same(model.run(feeds), {"logits": wanted.detach().numpy()})
    assert graphkiln.compile(folder, fallback=False).read_bytes() == path.read_bytes()

    settings = json.loads((folder / "config.json").read_text())
    for name, cause in (
        ("BertForMaskedLM", "lack .* of its weights"),
        ("pipeline", "no model class"),
    ):
        (folder / "config.json").write_text(json.dumps(settings | {"architectures": [name]}))
        with pytest.raises(ModelError, match=cause):
            graphkiln.compile(folder)


@pytest.mark.parametrize(
    ("settings", "files", "cause"),
    [
        ({"auto_map": {"AutoModel": "code.Net"}}, {}, "remote code"),
        ({"text_config": {"_attn_implementation": "owner/name"}}, {}, "kernel from the Hub"),
        ({"attn_implementation": "flash_attention_2"}, {}, "kernel from the Hub"),
        ({"transformers_weights": "adapter_model.bin"}, {}, "other weights"),
        ({"quantization_config": {"quant_method": "gptq"}}, {}, "another library"),
        ({"backbone": "owner/name"}, {}, "backbone"),
        ({}, {}, "are a pickle"),
        ({}, {"model.safetensors.index.json": b'{"weight_map": {"w": "a.bin"}}'}, "be a pickle"),
    ],
)
def test_code_in_a_repository_is_refused_and_not_fetched(hub, tmp_path, settings, files, cause):
    trap = tmp_path / "trap"
    code = {"code.py": f"open({str(trap)!r}, 'w')".encode()}
    code |= dict.fromkeys(["pytorch_model.bin", "a.bin"], pickle_that_makes(trap))
    hub.commit({"config.json": json.dumps(CONFIG | settings).encode(), **files, **code})
    with pytest.raises(ModelError, match=cause) as caught:
        graphkiln.compile("hf://owner/name", tmp_path / "m.kiln")
    assert caught.value.hint and not trap.exists()
    assert not any(call.path.endswith(tuple(code)) for call in hub.calls)


def test_only_what_is_loaded_is_captured(hub):
    files = dict.fromkeys(["model.safetensors", "adapter_config.json", "README.md"], b"x")
    hub.commit({"config.json": json.dumps(CONFIG).encode(), **files})
    store = open_store()
    assert [*load_source(capture("hf://owner/name", store).key, store).files] == [
        "model.safetensors"
    ]


def test_a_repository_that_lacks_an_optional_file_is_captured_offline_too(hub, monkeypatch):
    config = json.dumps(CONFIG | {"image_size": 8}).encode()
    hub.commit({"config.json": config, "model.safetensors": b"x"})
    online = capture("hf://owner/name", open_store())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert capture("hf://owner/name", open_store()) == online


def test_a_mirror_may_answer_a_bare_404_for_an_optional_file(hub, monkeypatch):
    config, answer = json.dumps(CONFIG | {"image_size": 8}).encode(), hub.answer
    hub.commit({"config.json": config, "model.safetensors": b"x"})
    monkeypatch.setattr(
        hub, "answer", lambda call: (404, {}, b"") if "preprocessor" in call.path else answer(call)
    )
    source = load_source(capture("hf://owner/name", open_store()).key, open_store())
    assert [*source.files] == ["model.safetensors"]


def test_a_manifest_names_a_model_after_its_repository(tmp_path):
    (tmp_path / "b.yaml").write_text("models: [hf://a/net-0.5B, hf://a/other@refs/pr/1]")
    jobs = expand_manifest(tmp_path / "b.yaml").jobs
    assert [job.spec.model for job in jobs] == ["net-0.5B", "other"]
