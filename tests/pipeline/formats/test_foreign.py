import pytest

import graphkiln
from graphkiln.runtime.errors import ModelError
from tests.torch_harness import pickle_that_makes, zipped


@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [
        (
            "a b.tflite",
            b"\x1c\0\0\0TFL3",
            "tf2onnx.convert --tflite 'a b.tflite' --output 'a b.onnx'",
        ),
        (
            "m.caffemodel",
            b"\x0a\x01m",
            "--prototxt m.prototxt --caffemodel m.caffemodel --onnx m.onnx",
        ),
        ("m.pdmodel", b"\x0a\x01", "--model_filename m.pdmodel --params_filename m.pdiparams"),
        ("m.json", b'{"base_code":{}}', "paddle2onnx --model_dir . --model_filename m.json"),
        ("m.mlmodel", b"\x08\x04", "convert_coreml"),
        ("m.safetensors", b'\2\0\0\0\0\0\0\0{"', "load_model(model, 'm.safetensors')"),
        ("m.pt", zipped({"m/data.pkl": "", "m/constants.pkl": ""}), "torch.jit.load('m.pt')"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
def test_another_format_gets_its_command(tmp_path, monkeypatch, name, content, remedy):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError) as caught:
        graphkiln.compile(name)
    assert remedy in caught.value.hint


def test_a_pickle_is_not_opened(tmp_path):
    code = pickle_that_makes(trap := tmp_path / "trap")
    for content in code, zipped({"m/data.pkl": code}):
        (tmp_path / "m.pt").write_bytes(content)
        with pytest.raises(ModelError, match="pickle") as caught:
            graphkiln.compile(tmp_path / "m.pt", tmp_path / "m.kiln")
        assert "torch.export.save" in caught.value.hint and not trap.exists()
