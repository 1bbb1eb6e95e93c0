import hashlib
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from graphkiln.runtime import load, native
from graphkiln.runtime.arrays import address
from graphkiln.runtime.description import Port
from graphkiln.runtime.errors import InputError, ModelError, RequestError
from graphkiln.runtime.model import time_tasks
from tests.commands import command
from tests.runtime.handmade import HOST, WEIGHTS, adder, rows, write


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        "static": write(folder / "static.kiln", adder(2)),
        "gears": write(folder / "gears.kiln", adder(2), adder(4)),
        "dynamic": write(folder / "dynamic.kiln", adder("n")),
    }


@pytest.mark.parametrize(
    ("kind", "counts"), [("static", [2]), ("gears", [4, 2]), ("dynamic", [1, 5000, 7])]
)
def test_a_model_runs_at_each_of_its_shapes(files, kind, counts):
    with load(files[kind], threads=2) as model:
        for count in counts:
            assert_array_equal(model.run({"x": rows(count)})["y"], rows(count) + WEIGHTS)


def test_an_optional_input_overrides_its_default_for_one_run(files):
    with load(files["static"]) as model:
        first = model.run({"bias": np.ones(3, np.float32), "x": rows(2)})["y"]
        second = model.run({"x": rows(2)})["y"]
    assert_array_equal(first, rows(2) + 1)
    assert_array_equal(second, rows(2) + WEIGHTS)


@pytest.mark.parametrize(
    "x",
    [
        np.asfortranarray(rows(2)),
        rows(4)[::-2],
        np.broadcast_to(np.float32(5), (2, 3)),
        np.frombuffer(rows(2).tobytes(), np.float32).reshape(2, 3),
        np.frombuffer(b"." + rows(2).tobytes(), np.float32, offset=1).reshape(2, 3),
        rows(2).astype(">f4"),
        [[1, 2, 3], [4, 5, 6.5]],
    ],
)
def test_any_layout_of_the_right_values_is_accepted(files, x):
    with load(files["static"]) as model:
        assert_array_equal(model.run({"x": x, "bias": WEIGHTS})["y"], np.asarray(x) + WEIGHTS)


@pytest.mark.parametrize(
    ("kind", "inputs", "message"),
    [
        ("static", {}, "'x' is missing"),
        ("static", {"x": None}, "'x' is missing"),
        ("static", {"x": rows(2), "z": rows(2)}, "no input 'z'"),
        ("static", [rows(2)], "dict of arrays"),
        ("static", {"x": rows(2).astype(np.float64)}, "dtype float64, but the model takes float32"),
        ("static", {"x": "text"}, "dtype <U4"),
        ("static", {"x": [[1], [2, 3]]}, "cannot be read as an array"),
        ("static", {"x": rows(3)}, r"shape \[3, 3\], but the model takes \[2, 3\]"),
        ("static", {"x": rows(2).ravel()}, r"shape \[6\]"),
        ("static", {"x": rows(2) - 1}, "x starts with -1"),
        ("gears", {"x": rows(3)}, r"(?s)No gear .* x \[3, 3\].* x \[4, 3\]"),
        ("dynamic", {"x": rows(0)}, "'n' of input 'x' is 0, but the model takes from 1 to 5000"),
        ("dynamic", {"x": rows(5001)}, "is 5001"),
    ],
)
def test_wrong_inputs_are_refused_and_do_no_harm(files, kind, inputs, message):
    with load(files[kind]) as model:
        with pytest.raises(InputError, match=message):
            model.run(inputs)
        assert_array_equal(model.run({"x": rows(2)})["y"], rows(2) + WEIGHTS)


def test_tensorflows_names_may_leave_out_their_zero(tmp_path):
    gear = adder(2)
    gear = replace(gear, inputs=(replace(gear.inputs[0], name="x:0"), gear.inputs[1]))
    model = load(write(tmp_path / "m.kiln", gear))
    assert_array_equal(model.run({"x": rows(2)})["y"], rows(2) + WEIGHTS)
    with pytest.raises(InputError, match="no input 'x'"):
        model.run({"x": rows(2), "x:0": rows(2)})


def test_a_refusal_by_every_gear_gives_their_ranges(tmp_path):
    with pytest.raises(InputError, match=r"x \[n, 3\], bias \[3\], n from 1 to 5000"):
        load(write(tmp_path / "m.kiln", adder(2), adder("n"))).run({"x": rows(0)})


def test_a_dimension_must_agree_between_inputs(tmp_path):
    gear = adder("n")
    gear = replace(gear, inputs=(*gear.inputs, Port("mask", "bool", ("n",))))
    with pytest.raises(InputError, match="'n' is 2 in input 'x', but 3 in input 'mask'"):
        load(write(tmp_path / "m.kiln", gear)).run({"x": rows(2), "mask": [True] * 3})


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_the_callers_buffers_are_filled_if_they_fit(files, kind):
    x, y = rows(2), np.zeros((2, 3), np.float32)
    with load(files[kind]) as model:
        assert model.run({"x": x}, out={"y": y})["y"] is y
        assert_array_equal(y, x + WEIGHTS)
        for out, message in [
            ({"z": y}, "no output 'z'"),
            ({"y": rows(3)}, r"has shape \[3, 3\]"),
            ({"y": y.astype(np.int32)}, "contiguous array of float32"),
            ({"y": rows(4)[::2]}, "contiguous"),
            ({"y": np.frombuffer(y.tobytes(), np.float32).reshape(2, 3)}, "writable"),
            ({"y": x}, "overlaps"),
        ]:
            with pytest.raises(InputError, match=message):
                model.run({"x": x}, out=out)


def test_the_profile_times_each_task(files):
    with load(files["gears"]) as model:
        gear, [(start, nanoseconds, executions)] = time_tasks(model, {"x": rows(4)})
    assert gear.entry == "add_4"
    assert start > 0 and nanoseconds >= 0 and executions == 1


def test_eight_threads_get_their_own_answers(files):
    def call(number):
        for count in range(1, 400, 3):
            x = rows(count) + number
            assert_array_equal(model.run({"x": x})["y"], x + WEIGHTS)

    with load(files["dynamic"], threads=2) as model, ThreadPoolExecutor(8) as threads:
        list(threads.map(call, range(8)))


def test_closing_under_running_threads_only_stops_later_runs(files):
    model, running = load(files["dynamic"], threads=2), threading.Barrier(4)

    def call(_):
        running.wait()
        with pytest.raises(RequestError, match="closed"):
            while True:
                assert_array_equal(model.run({"x": rows(5000)})["y"], rows(5000) + WEIGHTS)

    with ThreadPoolExecutor(3) as threads:
        calls = threads.map(call, range(3))
        running.wait()
        model.run({"x": rows(5000)})
        model.close()
        list(calls)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_and_closes_the_model(files):
    with load(files["dynamic"], threads=2) as model:
        expected = model.run({"x": rows(900)})["y"]
        if (child := os.fork()) == 0:
            right = np.array_equal(model.run({"x": rows(900)})["y"], expected)
            model.close()
            os._exit(not right)
        assert os.waitpid(child, 0)[1] == 0


def test_an_interrupt_during_native_code_reaches_the_caller(tmp_path):
    model = load(write(tmp_path / "m.kiln", adder("n", entry="interrupted")))
    with pytest.raises(KeyboardInterrupt):
        model.run({"x": rows(2)})


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_closing_frees_mappings_and_descriptors(files):
    def cycle():
        with load(files["dynamic"], threads=2) as model:
            model.run({"x": rows(100)})
        maps = Path("/proc/self/maps").read_text()
        descriptors = list(Path("/proc/self/fd").iterdir())
        return maps.count("graphkiln (deleted)"), maps.count(".kiln"), len(descriptors)

    first = cycle()
    assert all(now <= then for _ in range(50) for now, then in zip(cycle(), first, strict=True))


@pytest.mark.parametrize("lacking", ["Python", "the C library"])
def test_a_model_loads_without_memfd_create(files, monkeypatch, lacking):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    if lacking == "the C library":
        needed = ("mmap", "munmap", "madvise", "mprotect", "dlclose")
        older = SimpleNamespace(**{name: getattr(native.libc(), name) for name in needed})
        monkeypatch.setattr(native, "libc", lambda: older)
    with load(files["static"]) as model:
        assert_array_equal(model.run({"x": rows(2)})["y"], rows(2) + WEIGHTS)


def test_the_digest_is_checked(files):
    digest = hashlib.sha256(files["static"].read_bytes()).hexdigest()
    load(files["static"], sha256=digest.upper()).close()
    with pytest.raises(ModelError, match=f"has the SHA-256 {digest}"):
        load(files["static"], sha256="0" * 64)
    for wrong in ("", digest[:12], bytes.fromhex(digest), [], [digest, None], 7):
        with pytest.raises(RequestError, match="64 hexadecimal"):
            load(files["static"], sha256=wrong)


def test_digests_choose_among_the_variants_in_a_folder(tmp_path):
    future = replace(HOST, name="future", cpu_features=(*HOST.cpu_features, "teleport"))
    digests = {}
    for name, target in {
        "old": replace(HOST, cpu_features=()),
        "best": HOST,
        "new": future,
    }.items():
        path = write(tmp_path / f"{name}.kiln", adder(2), target=target)
        digests[name] = hashlib.sha256(path.read_bytes()).hexdigest()
    (tmp_path / "stray.kiln").write_text("It is never parsed.")
    assert load(tmp_path, sha256=digests["old"]).path.stem == "old"
    assert load(tmp_path, sha256=[digests["new"], digests["old"]]).path.stem == "old"
    assert load(tmp_path, sha256=digests.values()).path.stem == "best"
    assert load(tmp_path / "old.kiln", sha256=digests.values()).path.stem == "old"
    with pytest.raises(ModelError, match="whose digest was given: future"):
        load(tmp_path, sha256=digests["new"])
    with pytest.raises(ModelError, match=r"No \.kiln file in .* has the SHA-256 0000"):
        load(tmp_path, sha256="0" * 64)


def test_a_model_names_its_inputs_and_outputs(files):
    with load(files["dynamic"]) as model:
        ports = [(port.name, port.dtype, port.shape) for port in model.inputs + model.outputs]
    assert ports == [
        ("x", "float32", ("n", 3)),
        ("bias", "float32", (3,)),
        ("y", "float32", ("n", 3)),
    ]


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", 257])
def test_a_wrong_thread_count_is_refused(files, threads):
    with pytest.raises(RequestError, match="number of threads"):
        load(files["static"], threads=threads)


def test_a_folder_gives_the_most_demanding_variant_that_runs(tmp_path):
    future = replace(HOST, name="future", cpu_features=(*HOST.cpu_features, "teleport"))
    write(tmp_path / "a.kiln", adder(2), target=future)
    with pytest.raises(ModelError, match="compiled for future, but this machine lacks: teleport"):
        load(tmp_path / "a.kiln")
    with pytest.raises(ModelError, match="none of the targets"):
        load(tmp_path)

    write(tmp_path / "b.kiln", adder(2), target=replace(HOST, cpu_features=()))
    write(tmp_path / "c.kiln", adder(2), options='{"target": "other"}')
    (tmp_path / "._c.kiln").write_text("What macOS leaves beside a file that it copies.")
    assert load(tmp_path).path.name == "c.kiln"

    write(tmp_path / "d.kiln", adder(4), options='{"dims": {"n": 4}}')
    with pytest.raises(RequestError, match="differ in more than their target"):
        load(tmp_path)


def test_a_file_for_another_architecture_is_called_that(tmp_path):
    other = replace(HOST, name="other", cpu_features=("x86_64", "aarch64"))
    with pytest.raises(ModelError, match="for other, which is another architecture: this machine"):
        load(write(tmp_path / "m.kiln", adder(2), target=other))


def test_commands_take_a_models_folder_too(tmp_path):
    (tmp_path / "net").mkdir()
    write(tmp_path / "net/m.kiln", adder(2))
    assert command("inspect", tmp_path / "net", "--json").json["target"] == HOST.name
    assert f"such as {tmp_path}/net" in command("inspect", tmp_path, status=2).err


def test_a_model_is_not_pickled(files):
    with pytest.raises(TypeError, match="Load its path again"):
        pickle.dumps(load(files["static"]))


def test_the_quick_address_is_numpys_own():
    for array in (rows(3), rows(3)[1:], np.empty(0), np.array(1), np.ma.array([1])):
        assert address(array) == array.ctypes.data
