import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import parser

from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.verify.emulation.guest import CannotEmulate, find_emulator
from graphkiln.pipeline.verify.emulation.model import emulate
from graphkiln.runtime.description import FrameworkFunction, FreeDimension, Port
from graphkiln.runtime.errors import InputError
from tests.runtime.handmade import WEIGHTS, adder, gear, rows, write


@pytest.fixture(params=["aarch64", "x86-64-v2", "x86-64-v3", "graviton2", "graviton4"])
def target(request):
    try:
        find_emulator(find_target(request.param))
    except CannotEmulate as reason:
        pytest.skip(str(reason))
    return find_target(request.param)


def test_gears_defaults_and_faults_work_under_qemu(tmp_path, target):
    with emulate(write(tmp_path / "m.kiln", adder(2), adder("n"), target=target)) as model:
        with pytest.raises(InputError, match="x starts with -1"):
            model.run({"x": rows(2) - 1})
        for count in (2, 3000):
            assert_array_equal(model.run({"x": rows(count)})["y"], rows(count) + WEIGHTS)
        assert_array_equal(model.run({"x": rows(1), "bias": [1, 1, 1]})["y"], rows(1) + 1)


def test_the_guest_calls_framework_functions_here(tmp_path, target):
    graph = parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[n] x) => (int8[m] y) <int64[1] picks = {2}> {
            third = Gather(x, picks)
            y = Cast<to=3>(third)
        }""").SerializeToString()
    ports = (Port("x", "float32", ("n",)),), (Port("y", "int8", ("m",)),)
    function = FrameworkFunction("onnxruntime", 0, len(graph), *ports, ("f",))
    call = gear("call", *ports, [FreeDimension("n")])
    path = write(tmp_path / "m.kiln", call, functions=[function], graphs=graph, target=target)
    with emulate(path) as model:
        with pytest.raises(InputError, match="onnxruntime failed"):
            model.run({"x": np.ones(2, np.float32)})
        assert model.run({"x": np.array([5, 6, 7], np.float32)})["y"].tolist() == [7]


def test_a_slow_model_is_given_up(tmp_path, target):
    path = write(tmp_path / "m.kiln", adder("n"), target=target)
    with pytest.raises(CannotEmulate), emulate(path, seconds=0.3) as model:
        while True:
            model.run({"x": rows(5000)})


def test_what_is_missing_is_named(monkeypatch):
    with pytest.raises(CannotEmulate, match="does not emulate"):
        find_emulator(find_target("x86-64-v4"))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(CannotEmulate, match="apt install qemu-user libc6-arm64-cross"):
        find_emulator(find_target("aarch64"))
