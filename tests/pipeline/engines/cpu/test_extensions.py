"""Whole models on the targets that add narrow products to a base."""

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.pipeline.engines.cpu.targets import TARGETS, find_target
from graphkiln.runtime import cpu, read_description
from graphkiln.runtime.features import NO_AMX_VARIABLE
from graphkiln.runtime.variants import choose_file
from tests.amx_harness import use_tile_model
from tests.runtime.handmade import adder, write
from tests.support import build, normal, parse

X, W = normal(64, 256), normal(256, 128)
PRODUCT = parse("m (float[64, 256] x) => (float[64, 128] y) { y = MatMul(x, w) }", w=W)
BYTES = parse("m (uint8[4] x) => (uint8[4] y) { y = Add(x, x) }")
AMX_TARGET = "x86-64-v4-amx"


def describe(model, folder, **options):
    onnx.save(model, folder / "m.onnx")
    return read_description(graphkiln.compile(folder / "m.onnx", folder / "m.kiln", **options))


def error(**options):
    with build(PRODUCT, **options) as model:
        exact = X.astype(float) @ W
        return abs(model.run({"x": X})["y"] - exact).max() / abs(exact).max()


@pytest.mark.parametrize("name", ["x86-64-v3-vnni", AMX_TARGET, "graviton4"])
def test_a_model_requires_the_newer_instructions_only_if_it_may_use_them(tmp_path, name):
    floats = parse("m (float[4] x) => (float[4] y) { y = Add(x, x) }")
    for model, target in [(floats, TARGETS[name].base), (BYTES, TARGETS[name])]:
        description = describe(model, tmp_path, target=name, verify=False)
        assert (description.target, description.cpu_features) == (target.name, target.cpu_features)


@pytest.mark.parametrize("best", [name for name, t in TARGETS.items() if not t.is_macos])
def test_a_folder_gives_the_best_target_that_the_cpu_runs(tmp_path, monkeypatch, best):
    monkeypatch.setattr("tests.runtime.handmade.link_model", lambda *_: b"never run")
    for name, target in TARGETS.items():
        write(tmp_path / f"{name}.kiln", adder(2), target=target)
    monkeypatch.setattr(cpu, "cpu_features", lambda: {*TARGETS[best].cpu_features})
    assert choose_file(tmp_path).stem == find_target("host").name == best


@pytest.mark.parametrize("opts_out", ["0", "1"])
def test_fp32_takes_the_tiles_unless_the_user_or_plain_arithmetic_refuses(monkeypatch, opts_out):
    def result(**options):
        with build(product, target=target, options=options) as model:
            return model.run({"x": x})["y"]

    x = X[int(opts_out) :]  # Equal code would be loaded once, and keep its verdict on the unit.
    product = parse(f"m (float[{len(x)}, 256] x) => (float[] y) {{ y = MatMul(x, w) }}", w=W)
    target = use_tile_model(monkeypatch)
    monkeypatch.setenv(NO_AMX_VARIABLE, opts_out)
    assert np.array_equal(result(), result(plain_arithmetic=True)) == (opts_out == "1")


def test_bf16x3_takes_three_products_on_the_target_for_it(monkeypatch):
    target = use_tile_model(monkeypatch, AMX_TARGET)
    assert error(target=target) < 1e-6 < error(target=target, precision="bf16x3") < 1e-5


def test_elsewhere_bf16x3_is_fp32_and_says_so(tmp_path):
    name = next(name for name, target in TARGETS.items() if target.runs_here)
    assert error(target=name, precision="bf16x3") < 1e-6
    notes = describe(PRODUCT, tmp_path, target=name, precision="bf16x3", verify=False).notes
    assert f"bf16x3 is plain fp32 on {name}. It has an effect on {AMX_TARGET}." in notes


def test_three_products_are_verified_only_on_tiles(tmp_path, monkeypatch):
    options = {"target": use_tile_model(monkeypatch, AMX_TARGET), "precision": "bf16x3"}
    monkeypatch.setenv(NO_AMX_VARIABLE, "1")  # The kernels see it as they would a refusal.
    with pytest.warns(UserWarning, match="may not use its AMX"):
        describe(PRODUCT, tmp_path, **options)
