"""The host engine's tasks are scalar code that the driver calls itself."""

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.pipeline.build import stage
from graphkiln.pipeline.engines.cpu.toolchain import UNOPTIMISED
from tests.support import build, check, normal, parse

NO_HOST = {"exclude_engines": ["host"]}


@pytest.fixture
def units(monkeypatch, tmp_path):
    """The C of the last build, which a fresh store cannot answer from its cache."""
    found, write_units = [], stage.write_units

    def record(*arguments):
        found[:] = write_units(*arguments)
        return found

    monkeypatch.setenv("GRAPHKILN_STORE", str(tmp_path))
    monkeypatch.setattr(stage, "write_units", record)
    return found


def test_host_work_needs_no_pool_and_no_vector_loop(units):
    model = parse("g (int64[3] k) => (int64[3] y) { a = Mul (k, k)  y = Sub (a, k) }")
    gear = check(model, {"k": np.array([3, -4, 2**31])})
    assert [(task.kernel, task.engine) for task in gear.tasks] == [("loop(Mul, Sub)", "host")]
    (driver,) = units
    assert driver.startswith(UNOPTIMISED) and "kiln_run_loop" not in driver


@pytest.mark.parametrize("to", [1, 10, 11], ids=["float", "half", "double"])
def test_the_host_gives_the_native_engines_bits(to):
    ops = ["Exp", "Log", "Sqrt", "Tanh", "Erf", "Sin", "Round", "Floor", "Sigmoid", "Softplus"]
    calls = [f"{op} (x)" for op in ops] + ["Pow (x, x)", "Mod <fmod = 1> (n, x)", "ReduceMax (x)"]
    model = parse(
        f"""g (int64[8] k) => ({", ".join(f"double[?] y{n}" for n in range(len(calls)))}) {{
            n = Cast <to = {to}> (k)  d = CastLike (seven, n)  x = Div (n, d)
            {" ".join(f"r{n} = {c}  y{n} = Cast <to = 11> (r{n})" for n, c in enumerate(calls))}
        }}""",
        seven=np.float32(7),
    )
    feeds = {"k": np.array([1, 2, 3, 5, 11, 18, 24, 31])}
    with build(model) as host, build(model, options=NO_HOST) as native:
        assert {task.engine for task in host.description.gears[0].tasks} == {"host"}
        np.testing.assert_equal(host.run(feeds), native.run(feeds))


def test_the_host_needs_no_c_library_for_what_is_an_instruction(tmp_path):
    model = parse("g (int64[2] k) => (float[2] y) { x = Cast <to = 1> (k)  y = Sqrt (x) }")
    onnx.save(model, tmp_path / "m.onnx")
    assert b"sqrtf" not in graphkiln.compile(tmp_path / "m.onnx", tmp_path / "m.kiln").read_bytes()


def test_host_tasks_stay_off_streams():
    branch = """s{0} = Add (k, c{0})  f{0} = Cast <to = 1> (s{0})  x{0} = Mul (x, f{0})
        m{0} = MatMul (x{0}, w{0})"""
    model = parse(
        f"""g (float[64,8] x, int64[8] k) => (float[64,512] y) {{
            {" ".join(map(branch.format, range(4)))}  y = Sum (m0, m1, m2, m3)
        }}""",
        **{f"c{n}": np.arange(8) + n for n in range(4)},
        **{f"w{n}": normal(8, 512, seed=n) for n in range(4)},
    )
    tasks = check(model, {"x": normal(64, 8), "k": np.arange(8)}).tasks
    assert [task.stream for task in tasks if task.engine == "host"] == [0] * 4


def test_a_large_copy_of_a_host_result_is_the_native_engines():
    model = parse(
        "g (int64[1] k) => (int64[99999] y) { a = Mul (k, k)  y = Expand (a, size) }",
        size=np.array([99999]),
    )
    gear = check(model, {"k": np.array([6])})
    assert [placement.engine for placement in gear.placements] == ["host", "native"]
    assert gear.tasks[-1].engine == "native"


def test_an_empty_host_task_does_nothing():
    model = parse("g (int64[N] k) => (int64[N] y) { y = Mul (k, k) }")
    gear = check(model, *({"k": np.arange(n)} for n in (0, 5)), dims={"N": "0..8"})
    assert [task.engine for task in gear.tasks] == ["host"]
