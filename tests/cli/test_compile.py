"""`compile`, `run`, `inspect` and `verify`, and the Python API beneath them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphkiln
from tests.commands import command, files_here, save_model

W = np.random.default_rng(0).standard_normal((24, 16)).astype(np.float32)
DENSE = "g (float[n,24] x) => (float[n,16] y) { p = MatMul(x, w)  y = Relu(p) }"
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(DENSE, w=W)


def test_a_model_is_compiled_run_inspected_and_verified():
    built = command("compile", "m.onnx", "-o", "out/m.kiln", "--dim", "n=1,3", "--json").json
    assert built["verified"]
    assert built["cases"] == ["x=1x24", "x=3x24"]

    x = np.ones((3, 24), np.float32)
    np.savez("in.npz", x=x)
    command("run", "out/m.kiln", "--data", "in.npz", "-o", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")["y"], np.maximum(x @ W, 0), atol=1e-5)

    described = command("inspect", "out/m.kiln", "--json").json
    assert described["inputs"] == [{"name": "x", "dtype": "float32", "shape": [[1, 3], 24]}]
    assert described["engines"] == {"native": 2, "host": 0, "framework": 0}
    assert "fired" in command("inspect", "out/m.kiln", "--nodes").out

    assert "is verified" in command("verify", "out/m.kiln", "--against", "m.onnx").out
    save_model(DENSE, "other.onnx", w=W * 1.01)
    refusal = command("verify", "out/m.kiln", "--against", "other.onnx", status=1).err
    assert "Output 'y' is off by" in refusal
    assert "fusions=all:off" in refusal


def test_a_dynamic_model_is_verified_at_two_shapes_and_first_on_the_data():
    np.savez("in.npz", x=np.ones((5, 24)))
    cases = command("compile", "m.onnx", "--data", "in.npz", "--json").json["cases"]
    assert len(cases) == 2
    assert cases[0] == "x=5x24"
    assert command("compile", "m.onnx", "--json").json["cached"]


def test_inspect_says_why_a_node_fell_back():
    graphkiln.compile("m.onnx", options={"pin": {"y": "framework"}})
    assert "pinned" in command("inspect", "m.kiln").out


def test_the_same_request_gives_the_same_bytes_from_two_empty_stores():
    """Each build is a process of its own, so that sets and dicts hash differently."""
    for seed in ("1", "2"):
        Path(seed).mkdir()
        source = save_model(DENSE, f"{seed}/model {seed}.onnx", w=W)
        arguments = ["compile", source, "-o", f"{seed}.kiln", "--option", f"store={seed}/store"]
        subprocess.run(
            [sys.executable, "-m", "graphkiln", *arguments, "--no-verify"],
            env={**os.environ, "PYTHONHASHSEED": seed, "PYTHONPATH": str(ROOT)},
            check=True,
        )
    assert Path("1.kiln").read_bytes() == Path("2.kiln").read_bytes()


def test_a_model_that_fails_verification_replaces_nothing():
    save_model("g (float[99] x) => (float[99] y) { t = Tanh(x)  y = Erf(t) }")
    Path("m.kiln").write_text("the last good one")
    assert "does not match" in command("compile", "m.onnx", "--tolerance", "0", status=1).err
    assert Path("m.kiln").read_text() == "the last good one"


def test_a_model_that_cannot_be_checked_is_written_with_a_warning():
    save_model("g (float[9] x) => (float[9] y) { r = RandomNormalLike(x)  y = Mul(x, r) }")
    reason = command("compile", "m.onnx", "--json").json["unverified"]
    assert "outputs are random" in reason
    assert "eval()" in reason
    with pytest.warns(UserWarning, match="unverified: this machine cannot run macos-arm64"):
        assert graphkiln.compile(save_model(DENSE, w=W), target="macos-arm64").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.onnx"], "does not exist"),
        (["cycle.onnx"], "cycle"),
        (["m.onnx", "--shape", "z=1,24"], "no input 'z'"),
        (["m.onnx", "--shape", "1,24"], "has no NAME="),
        (["m.onnx", "--option", "outputs=q"], "no tensor 'q'"),
        (["m.onnx", "--option", "fusions.nothing=off"], "no fusion rule 'nothing'"),
        (["m.onnx", "--data", "wrong.npz"], "fits no shape"),
        (["m.onnx", "--tolerance", "nan"], "tolerance is nan"),
        (["m.onnx", "-o", "m.onnx"], "also an input"),
        (["m.onnx", "--precision", "fp32", "--option", "precision=int8"], "given as both"),
        (["m.onnx", "--option", "signature=foo"], "Only a SavedModel"),
        (["m.onnx", "-o", "."], "is a folder"),
        (["m.onnx", "--shapes", "x=1,24"], "No such option"),
    ],
)
def test_bad_input_gets_its_cause_and_a_remedy_and_leaves_nothing(arguments, cause):
    save_model("g (float[1] x) => (float[1] y) { a = Add(x, y)  y = Neg(a) }", "cycle.onnx")
    np.savez("wrong.npz", x=np.ones((1, 25)))
    before = files_here()
    outcome = command("compile", *arguments, "--json", status=2)
    assert cause in outcome.err
    assert cause in outcome.json["error"]["message"]
    assert outcome.json["error"]["hint"]
    assert files_here() == before


def test_faults_of_the_options_and_against_the_model_come_together():
    with pytest.raises(graphkiln.GraphKilnError, match=r"(?s)2 faults.*'fuzions'.*'m'"):
        graphkiln.compile("m.onnx", dims={"m": 1}, options={"fuzions": {}})


def test_help_loads_neither_the_compiler_nor_the_farm():
    script = (
        "import sys, graphkiln.cli\n"
        "try: graphkiln.cli.main(['--help'])\n"
        "finally: print({'onnx', 'onnxruntime', 'celery', 'numpy'} & sys.modules.keys())"
    )
    shown = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "compile" in shown.stdout
    assert shown.stdout.endswith("set()\n")


def test_options_are_searched_by_any_word():
    found = command("options", "--json", "stream").json
    assert "max_streams" in [option["name"] for option in found["options"]]
    assert "ge.enableSingleStream" in [key["key"] for key in found["ge"]]
    assert "No effect" in command("options", "hcomParallel").out


@pytest.mark.parametrize(
    ("inputs", "ratio", "training", "draws"),
    [
        ("", 0.5, "t = Not(no)", True),
        (", bool t", 0.5, "", True),
        ("", 0.5, "t = And(no, no)", False),
        ("", 0.0, "t = Not(no)", False),
    ],
)
def test_deterministic_refuses_a_dropout_that_draws(inputs, ratio, training, draws):
    body = f"{training} y, m = Dropout(x, r, t)"
    text = f"g (float[9] x{inputs}) => (float[9] y, bool[9] m) {{ {body} }}"
    save_model(text, r=np.array(ratio, np.float32), no=np.array(False))
    command("compile", "m.onnx", "--no-verify")  # What this caches must not answer the next.
    outcome = command("compile", "m.onnx", "--no-verify", "--option=deterministic=on", status=None)
    assert (outcome.status, "draws random numbers" in outcome.err) == (2 * draws, draws)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-o in.npz", "also an input"),
        ("-o m.data", "also an input"),
        ("--option save_original=on --option original_name=in.npz", "also an input"),
        ("-o z.kiln --option save_original=on --option original_name=z.kiln", "Two results"),
        ("-o fusion_result.json --option fusion_report=on", "Two results"),
    ],
)
def test_no_result_is_written_over_an_input_or_another_result(arguments, cause):
    if "m.data" in arguments:
        onnx.save(onnx.load("m.onnx"), "m.onnx", save_as_external_data=True, location="m.data")
    np.savez("in.npz", x=np.ones((1, 24)))
    before = {name: Path(name).read_bytes() for name in files_here()}
    assert cause in command("compile", "m.onnx", "--data=in.npz", *arguments.split(), status=2).err
    assert {name: Path(name).read_bytes() for name in files_here()} == before


@pytest.mark.parametrize(
    ("argument", "note"),
    [
        ("--option=op_precisions.Matmull=fp16", "no such operator. Did you mean 'MatMul'?"),
        ("--option=file_digests.a=b", "file_digests has no effect"),
        ("--data=in.npz", "The data has no effect"),
    ],
)
def test_what_has_no_effect_says_so(argument, note):
    np.savez("in.npz", x=np.ones((1, 24)))
    notes = command("compile", "m.onnx", "--no-verify", argument, "--json").json["notes"]
    assert any(note in given for given in notes)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ("float[n,24] z", "the source has no input 'x'"),
        ("float[24] x", "'x' is float32[?,24] in the model, but float32[24] in the source"),
        ("float[n,25] x", "but float32[?,25] in the source"),
        ("double[n,24] x", "but float64[?,24] in the source"),
        ("float[1] z, float[n,24] x", "the source needs an input 'z'"),
    ],
)
def test_a_source_with_other_inputs_is_told_by_the_input(inputs, cause):
    graphkiln.compile("m.onnx", verify=False)
    name = "z" if " z" in inputs else "x"
    save_model(f"g ({inputs}) => (bool[] y) {{ y = IsNaN({name}) }}", "other.onnx")
    assert cause in command("verify", "m.kiln", "--against=other.onnx", status=1).out


def test_inspect_names_the_shape_at_which_it_gives_memory(tmp_path):
    text = "g (float[b,n] x) => (float[b,n] y) { y = Relu(x) }"
    source, built = save_model(text, tmp_path / "m.onnx"), tmp_path / "m.kiln"
    command("compile", source, "-o", built, "--no-verify", "--dim", "b=1..8")
    assert "of working memory at b=8, n=64" in command("inspect", built).out
