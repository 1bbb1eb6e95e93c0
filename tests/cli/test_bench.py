import json
import os

import numpy as np
import onnx
import onnx.parser
import pytest

from graphkiln.cli import main
from graphkiln.pipeline.measure.contestants import measure_start
from graphkiln.runtime.errors import GraphKilnError
from graphkiln.tasks.units import show_figure
from tests.commands import command, save_model
from tests.runtime.handmade import adder, rows, write

SOURCE = """<ir_version: 10, opset_import: ["": 20]>
g (float[n,3] x) => (float[n,3] y) <float[3] bias = {10, 20, 30}> { y = Add(x, bias) }"""


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "m.kiln", adder("n"))
    onnx.save(onnx.parser.parse_model(SOURCE), "m.onnx")
    np.savez("five.npz", x=rows(5))
    np.savez("flat.npz", x=rows(5).ravel())
    np.savez("other.npz", z=rows(5))

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(["bench", "m.kiln", "--seconds=0", "--threads=1", *arguments])
        return stopped.value.code, capsys.readouterr()

    return run


def test_both_runtimes_are_timed_and_the_tasks_traced(bench, tmp_path):
    status, printed = bench("--against=m.onnx", "--dim=n=7", "--profile", "--json")
    assert status == 0
    document = json.loads(printed.out)
    ours, theirs = document["results"]
    assert (ours["runtime"], theirs["runtime"]) == ("GraphKiln", "ONNX Runtime")
    assert document["shapes"]["x"] == [7, 3]
    assert document["speedup"] == theirs["p50_seconds"] / ours["p50_seconds"]
    assert all(0 < side["p50_seconds"] <= side["p99_seconds"] for side in (ours, theirs))
    assert all(side["load_seconds"] > 0 and side["peak_bytes"] > 0 for side in (ours, theirs))
    assert [task["sources"] for task in document["tasks"]] == [["node"]]
    events = json.loads((tmp_path / "m.trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if event["ph"] == "X"] == ["node"]


def test_a_model_is_timed_alone_on_the_users_data(bench, tmp_path):
    status, printed = bench("--data=five.npz", "--trace=t.json")
    assert status == 0
    assert "x [5, 3]" in printed.out
    assert "Time by task" in printed.out
    assert "ONNX Runtime" not in printed.out
    assert (tmp_path / "t.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dim=n"], "a name and one size"),
        (["--dim=m=1"], "no free dimension 'm'"),
        (["--dim=n=6000"], "takes from 1 to 5000"),
        (["--dim=n=6", "--data=five.npz"], "gives 'n' the size 5"),
        (["--data=flat.npz"], "has shape [15]"),
        (["--data=other.npz"], "'z', which is no input"),
        (["--against=gone.onnx"], "gone.onnx"),
        (["--trace=m.kiln"], "is also an input"),
    ],
)
def test_a_bad_request_is_refused(bench, arguments, message):
    status, printed = bench(*arguments)
    assert status == 2
    assert message in printed.err


@pytest.mark.parametrize("opset", [6, onnx.defs.onnx_opset_version()])
def test_a_source_is_timed_at_an_opset_that_its_runtime_does_not_read(bench, opset):
    text = "g (float[2,3] x) => (float[2,999] y) { p = MatMul(x, w) y = Add(p, p) }"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((3, 999), "f"), "w"))
    onnx.save(model, "m.onnx")
    command("compile", "m.onnx", "--no-verify")
    status, printed = bench("--against=m.onnx")
    assert status == 0, printed.err
    assert "ONNX Runtime" in printed.out


def test_a_size_selects_a_gear(bench):
    command("compile", "m.onnx", "--no-verify", "--dim", "n=1,2")
    assert "x [2, 3]" in bench("--dim=n=2")[1].out
    status, printed = bench("--dim=n=3")
    assert status == 2
    assert "no gear with n=3" in printed.err
    assert "compiled for n=1, n=2" in printed.err
    assert bench("--dim=n=2", "--data=five.npz")[0] == 2


@pytest.mark.parametrize("option", ["input_types=x:float16", "images.x=format:rgb888"])
def test_the_source_gets_converted_inputs(bench, option):
    source = save_model("g (float[1,3,4,4] x) => (float[1,3,4,4] y) { y = Relu(x) }")
    command("compile", source, "--no-verify", "--option", option)
    status, printed = bench("--against=m.onnx")
    assert status == 0, printed.err
    assert "ONNX Runtime" in printed.out
    assert "includes the conversion" in printed.err


def test_a_profile_says_how_to_get_the_rates_that_it_lacks(bench):
    text = "g (float[n,3] x) => (float[n,3] y) { y = MatMul(x, w) }"
    source = save_model(text, w=np.ones((3, 3), np.float32))
    command("compile", source, "--no-verify")
    assert "To get it, compile with --dim n=SIZE." in bench("--profile")[1].out
    command("compile", source, "--no-verify", "--dim", "n=2")
    assert "To get it" not in bench("--profile")[1].out


def test_a_small_figure_keeps_two_digits():
    shown = [show_figure(value, 3) for value in (0, 0.00004, 0.0123, 12)]
    assert shown == ["0.000", "0.000040", "0.012", "12.000"]


class Dying:
    name = "Dying"

    def load(self):
        os._exit(1)


def test_the_death_of_the_measuring_process_is_explained():
    with pytest.raises(GraphKilnError, match="died while Dying loaded"):
        measure_start(Dying(), {})
