"""Small models written as ONNX text, compiled for real and compared with ONNX Runtime."""

import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

import graphkiln
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.verify.emulation.guest import CannotEmulate, find_emulator
from graphkiln.pipeline.verify.emulation.model import emulate
from graphkiln.runtime.container import Container


def parse(text, opset=20, domains=(), **constants):
    """Build a model from one graph's text, with arrays by name as its initializers."""
    imports = ", ".join([f'"" : {opset}', *(f'"{domain}" : 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    for name, array in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


@contextmanager
def _compiled(model, **keywords):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        onnx.save(model, source := Path(folder, "model.onnx"))
        keywords = {"fallback": False, "verify": False, **keywords}
        yield graphkiln.compile(source, Path(folder, "model.kiln"), **keywords)


def build(model, threads=2, **keywords):
    """Compile without fallback or verification, unless told otherwise, and load the result."""
    with _compiled(model, **keywords) as path:
        return graphkiln.load(path, threads=threads)


@contextmanager
def running(model, target="host", threads=2, **keywords):
    """Like `build`, but a target that this machine lacks runs under qemu-user, or else skips."""
    if find_target(target).runs_here:
        with build(model, threads, target=target, **keywords) as compiled:
            yield compiled
        return
    try:
        find_emulator(find_target(target))
    except CannotEmulate as reason:
        pytest.skip(f"needs {target}, and {reason}")
    with _compiled(model, target=target, **keywords) as path, emulate(path) as emulated:
        with Container(path) as file:
            description = file.description()
        yield SimpleNamespace(run=emulated.run, description=description)


def reference(model, feeds):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def assert_same(got, wanted, tolerance=2e-5):
    """Names, types and shapes match; floats within `tolerance` of the largest finite magnitude."""
    assert list(got) == list(wanted)
    for name, want in wanted.items():
        have, want = np.asarray(got[name]), np.asarray(want)
        assert (have.dtype, have.shape) == (want.dtype, want.shape), name
        if want.dtype.kind == "f":
            scale = float(np.abs(want[np.isfinite(want)]).max(initial=0))
            np.testing.assert_allclose(have, want, rtol=0, atol=tolerance * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(have, want, err_msg=name)


def random_feeds(model, **sizes):
    """Make normal floats, or small positive integers, with free dimensions given by name."""
    feeds = {}
    for seed, info in enumerate(model.graph.input):
        kind = info.type.tensor_type
        shape = [sizes[d.dim_param] if d.dim_param else d.dim_value for d in kind.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        values = normal(*shape, seed=seed)
        values = (
            values > 0
            if dtype.kind == "b"
            else abs(values) * 3 + 1
            if dtype.kind in "iu"
            else values
        )
        feeds[info.name] = np.asarray(values).astype(dtype)
    return feeds


def check(model, *feeds, tolerance=2e-5, **keywords):
    """Compile, compare with ONNX Runtime on each set of feeds, and describe the first gear."""
    with running(model, **keywords) as compiled:
        for inputs in feeds or [random_feeds(model)]:
            assert_same(compiled.run(inputs), reference(model, inputs), tolerance)
        return compiled.description.gears[0]


def kernels(gear):
    return [task.kernel for task in gear.tasks]


def fired(gear):
    return [f.rule for f in gear.fusions if not f.refusal and f.rule != "loop_chains"]


def refusals(gear, rule):
    return [fusion.refusal for fusion in gear.fusions if fusion.rule == rule and fusion.refusal]
