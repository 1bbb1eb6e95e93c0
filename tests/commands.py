"""Running the command line in this process, in a folder of its own."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import onnx
import pytest

from graphkiln.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def command(*arguments, status=0):
    """Run `graphkiln ARGUMENTS`, which must exit with `status`, unless that is None."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stopped:
        main(list(map(str, arguments)))
    assert status in (None, stopped.value.code), err.getvalue()
    return Outcome(stopped.value.code, out.getvalue(), err.getvalue())


def save_model(text, name="m.onnx", opset=17, **weights):
    """Write a model, given as ONNX text, to the current folder."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    onnx.save(model, name)
    return name


def files_here():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file())
