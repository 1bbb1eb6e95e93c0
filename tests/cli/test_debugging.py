import csv
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphkiln
from tests.commands import command, files_here, save_model
from tests.support import normal

LAYERS = """g (float[2,16] x) => (float[2,16] y) {
    ["/first/MatMul"] a = MatMul(x, w)
    ["/first/Relu"] b = Relu(a)
    ["/second/MatMul"] c = MatMul(b, v)
    ["/second/Exp"] y = Exp(c)
}"""
W, V, X = normal(16, 16), normal(16, 16, seed=1) / 16, normal(2, 16)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(LAYERS, w=W, v=V)


def test_each_run_dumps_what_a_fusion_would_hide_and_verification_dumps_nothing():
    model = graphkiln.load(graphkiln.compile("m.onnx", options={"dump": "d"}))
    assert files_here() == ["m.kiln", "m.onnx"]
    assert list(model.run({"x": X})) == ["y"]
    assert len(list(Path("d/0").iterdir())) == 4
    np.testing.assert_allclose(np.load("d/0/%2Ffirst%2FMatMul.output0.npy"), X @ W, atol=1e-5)
    assert [port["name"] for port in command("inspect", "m.kiln", "--json").json["outputs"]] == [
        "y"
    ]


def test_statistics_stand_in_for_the_tensors():
    options = {"dump": "d", "dump_statistics": True, "dump_nodes": "/first/Relu"}
    graphkiln.load(graphkiln.compile("m.onnx", options=options)).run({"x": X})
    [row] = csv.DictReader(Path("d/0/statistics.csv").read_text().splitlines())
    assert (row["tensor"], row["shape"], row["min"]) == ("/first/Relu.output0", "2x16", "0.0")


def test_the_first_node_that_overflows_is_named():
    model = graphkiln.load(graphkiln.compile("m.onnx", options={"check_overflow": True}))
    assert np.isfinite(model.run({"x": X})["y"]).all()
    for scale, node in {1e3: "/second/Exp", 1e38: "/first/MatMul"}.items():
        with pytest.raises(graphkiln.GraphKilnError, match=f"'{node}'.*made infinity"):
            model.run({"x": X * np.float32(scale)})


def test_a_mask_of_infinities_is_no_overflow():
    text = "g (float[2] x) => (float[2] y) { m = Add(x, mask)  y = Softmax(m) }"
    save_model(text, mask=np.array([0, -np.inf], np.float32))
    model = graphkiln.load(graphkiln.compile("m.onnx", options={"check_overflow": True}))
    assert model.run({"x": np.ones(2, np.float32)})["y"].tolist() == [1, 0]


def test_per_layer_verification_names_the_first_node_that_differs():
    graphkiln.compile("m.onnx")
    layers = command("verify", "m.kiln", "--against", "m.onnx", "--per-layer", "--json").json[
        "layers"
    ]
    assert [layer["op"] for layer in layers] == ["MatMul", "Relu", "MatMul", "Exp"]
    save_model(LAYERS, "other.onnx", w=W, v=V * 1.1)
    refusal = command("verify", "m.kiln", "--against", "other.onnx", "--per-layer", status=1).err
    assert "The first node that differs is MatMul '/second/MatMul'" in refusal


def test_graphs_are_dumped_even_from_the_cache():
    graphkiln.compile("m.onnx", "first/m.kiln", options={"dump_graphs": True})
    assert command("compile", "m.onnx", "--option", "dump_graphs=on", "--json").json["cached"]
    graphs = {path.stem: onnx.load(path).graph for path in sorted(Path("graphs").iterdir())}
    assert list(graphs) == ["1-imported", "2-preprocess", "3-placement", "4-fusion"]
    assert len(graphs["4-fusion"].node) < len(graphs["3-placement"].node) == 4
    assert "/first/MatMul, /first/Relu" in graphs["4-fusion"].node[0].doc_string
