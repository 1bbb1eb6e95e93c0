"""Whole models on Arm's kernels, under qemu-user unless this machine runs them."""

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.runtime.container import Container, Kind
from tests.contrib_harness import codes
from tests.ops_harness import model_of
from tests.support import assert_same, check, kernels, normal, random_feeds, reference, running

each_graviton = pytest.mark.parametrize("target", ["graviton2", "graviton3"])


@each_graviton
def test_integer_products_are_exact_for_any_shape_sign_and_zero_point(target):
    """Depths leave every remainder of a step and of a pair of them; rows, of a tile and a band."""
    shapes = [(3, 40), (12, 17), (21, 4), (64, 33), (135, 16)]
    inputs, body, constants = [], "", {}
    for n, (depth, columns) in enumerate(shapes):
        a_type, b_type = (np.uint8, np.int8)[n % 2], (np.int8, np.uint8)[n // 2 % 2]
        inputs.append(f"{np.dtype(a_type)}[rows,{depth}] a{n}")
        body += f"y{n} = MatMulInteger(a{n}, b{n}, z{n}, v{n})\n"
        constants |= {f"b{n}": codes(b_type, depth, columns), f"z{n}": a_type(29 * n)}
        constants[f"v{n}"] = b_type(
            31 * n
        )  # Weights less this need a second step, but the first's.
    with running(model_of(", ".join(inputs), body, **constants), target) as compiled:
        assert kernels(compiled.description.gears[0]).count("integer_gemm") == len(shapes)
        for rows in (*range(8), 11, 133):
            feeds = {
                f"a{n}": codes(constants[f"z{n}"].dtype.type, rows, depth)
                for n, (depth, _) in enumerate(shapes)
            }
            results = compiled.run(feeds)
            for n in range(len(shapes)):
                a, b = feeds[f"a{n}"].astype(int), constants[f"b{n}"].astype(int)
                wanted = (a - constants[f"z{n}"]) @ (b - constants[f"v{n}"])
                np.testing.assert_array_equal(results[f"y{n}"], wanted)


def network():
    body = """stem = Conv<strides=[2,2], pads=[1,1,1,1]>(x, first)
        r = Relu(stem)
        d = Conv<group=24, pads=[1,1,1,1]>(r, depthwise)
        g = Conv<group=2>(d, grouped)
        s = Add(g, r)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(s)
        flat = Flatten(p)
        y = MatMul(flat, last)"""
    shapes = {"first": (24, 3, 3, 3), "depthwise": (24, 1, 3, 3), "grouped": (24, 12, 1, 1)}
    weights = {name: normal(*shape) / 4 for name, shape in shapes.items()}
    return model_of("float[n,3,12,14] x", body, last=normal(216, 37) / 15, **weights)


def test_fp32_products_and_convolutions():
    model = network()
    gear = check(model, *(random_feeds(model, n=n) for n in (1, 11)), target="aarch64")
    assert {"convolution", "depthwise", "gemm"} <= {*kernels(gear)}


def test_an_fp32_product_that_is_large_enough_for_strassen_s_method():
    model = model_of("float[61,256] x", "y = MatMul(x, w)", w=normal(256, 256))
    assert kernels(check(model, target="aarch64")) == ["gemm"]


@each_graviton
def test_a_calibrated_network_runs_in_integers_and_passes_verification(target):
    model, data = network(), {"x": normal(8, 3, 12, 14)}
    settings = {"precision": "int8", "options": {"calibrate": True}, "data": data}
    with running(model, target, verify=True, **settings) as compiled:
        assert_same(compiled.run(data), reference(model, data), 0.04)
        called = [name for name in kernels(compiled.description.gears[0]) if "loop" not in name]
    assert called == [f"integer_{x}" for x in ("convolution", "depthwise", "convolution", "gemm")]


def test_apple_s_cpus_get_dot_products_without_a_check_at_load(tmp_path):
    model = model_of("uint8[9,64] a", "y = MatMulInteger(a, b)", b=codes(np.int8, 64, 32))
    onnx.save(model, source := tmp_path / "m.onnx")
    path = graphkiln.compile(source, tmp_path / "m.kiln", target="macos-arm64", verify=False)
    with Container(path) as file:
        assert file.description().cpu_features == ("darwin", "aarch64")
        code = file.read(Kind.CODE)
    words = np.frombuffer(code, np.uint32, len(code) // 4)
    assert (words & 0xFFC0F400 == 0x4F80E000).any()  # SDOT by element.
