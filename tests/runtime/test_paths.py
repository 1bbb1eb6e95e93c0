from pathlib import Path

import numpy as np
import pytest

import graphkiln
from graphkiln.runtime.errors import RequestError
from tests.commands import command, files_here, save_model

URL = "s3://key:hush@bucket/place?sig=hush"


@pytest.fixture(autouse=True)
def compiled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graphkiln.compile(save_model("m (float[2] x) => (float[2] y) { y = Neg(x) }"), verify=False)
    np.savez("x.npz", x=np.ones(2, np.float32))
    Path("m.yaml").write_text("models: m.onnx")


@pytest.mark.parametrize("function", ["load", "submit"])
def test_a_url_given_for_a_file_is_refused_and_not_quoted(function):
    with pytest.raises(RequestError, match="is a URL") as refusal:
        getattr(graphkiln, function)(URL)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    "line",
    [
        "compile m.onnx -o",
        "submit m.yaml -o",
        "submit m.yaml --junit",
        "export m.kiln -o",
        "run m.kiln --data x.npz -o",
        "inspect m.kiln --html -o",
    ],
)
def test_a_url_given_for_an_output_makes_no_folder(line):
    before = files_here()
    assert "The output is a URL" in command(*line.split(), URL, status=2).err
    assert files_here() == before and not Path("s3:").exists()
