import csv

import numpy as np
import pytest

import graphkiln
from graphkiln.runtime.text import one_line
from tests.commands import command
from tests.support import build, parse

NAMES = ["=1+1", "+cmd|'/C calc'!A0", "@SUM(1)", "-2+3", " =1", "\t=1", "a\r=1", "plain"]


def test_a_nodes_name_is_no_formula_in_the_statistics(tmp_path):
    steps = " ".join(f"v{n + 1} = Neg(v{n})" for n in range(len(NAMES)))
    model = parse(f"m (float[2] v0) => (float[2] v{len(NAMES)}) {{ {steps} }}")
    for node, name in zip(model.graph.node, NAMES, strict=True):
        node.name = name
    with build(model, options={"dump": str(tmp_path), "dump_statistics": True}) as compiled:
        compiled.run({"v0": np.ones(2, np.float32)})
    with (tmp_path / "0/statistics.csv").open(newline="") as file:
        cells = {row["tensor"].rpartition(".")[0] for row in csv.DictReader(file)}
    assert cells == {*(f"'{name}" for name in NAMES[:5]), "\\t=1", "a\\r=1", "plain"}


@pytest.mark.parametrize("name", ["\x1b[2Jx", "x\nerror: y", "x\r\u202ey"])
def test_a_name_cannot_steer_the_terminal(tmp_path, name):
    model = parse("m (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.output[0].name = name
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    path = graphkiln.compile(tmp_path / "m.onnx", tmp_path / "m.kiln", verify=False)
    np.savez(tmp_path / "x.npz", x=np.ones(2, np.float32))
    for arguments in (["inspect", "--nodes"], ["run", "--data", tmp_path / "x.npz"]):
        shown = command(*arguments, path).out
        assert one_line(name) in shown and name not in shown
    refusal = command("inspect", tmp_path / name, status=2).err
    assert name not in refusal and refusal.count("\nerror") == 0
