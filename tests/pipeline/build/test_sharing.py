"""What builds share: variants their packed weights, and retrained models their native code."""

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.pipeline.codegen.ir.packed import Packing
from graphkiln.pipeline.engines.cpu import library
from graphkiln.store import open_store
from tests.support import assert_same, normal, parse, random_feeds, reference

NETWORK = """
    g (float[n,8,6,6] x) => (float[n,128] y, int32[n,40] z) {
        c = Conv(x, filters)
        b = BatchNormalization(c, gain, gain, gain, variance)
        flat = Flatten(b)
        y = Gemm <transB = 1> (flat, matrix, bias)
        q = QuantizeLinear(y, step)
        z = MatMulInteger(q, integers)
    }"""


def network(seed=0):
    random = np.random.default_rng(seed)
    return parse(
        NETWORK,
        filters=normal(16, 8, 3, 3, seed=seed),
        gain=normal(16, seed=seed),
        variance=normal(16, seed=seed) ** 2,
        matrix=normal(128, 256, seed=seed),
        bias=normal(128, seed=seed),
        step=np.float32(1e6),
        integers=random.integers(-30 - 90 * seed, 30 + 90 * seed, (128, 40), np.int8),
    )


@pytest.fixture
def compile_model(tmp_path):
    def compile_model(model, **keywords):
        onnx.save(model, tmp_path / "model.onnx")
        path = tmp_path / "model.kiln"
        return graphkiln.compile(tmp_path / "model.onnx", path, verify=False, **keywords)

    return compile_model


@pytest.fixture
def packed(monkeypatch):
    """The packings that have run."""
    calls, take = set(), Packing.take
    monkeypatch.setattr(Packing, "take", lambda self, name: calls.add(self) or take(self, name))
    return calls


def assert_right(path, model, **sizes):
    feeds = random_feeds(model, **sizes)
    with graphkiln.load(path) as compiled:
        assert_same(compiled.run(feeds), reference(model, feeds))


def test_a_second_variant_packs_nothing_and_has_the_bytes_of_a_first(compile_model, packed):
    model = network()
    model.doc_string = "shared"
    first = compile_model(model, dims={"n": 3}).read_bytes()
    assert len(packed) >= 3
    packed.clear()
    assert_right(compile_model(model), model, n=5)
    # An option that only the stages' keys see makes them run again.
    again = compile_model(model, dims={"n": 3}, options={"fusion_report": True}).read_bytes()
    assert not packed
    assert again == first


def test_gears_pack_each_weight_once(compile_model, packed):
    model = network()
    compile_model(model, dims={"n": 1})
    once = len(packed)
    packed.clear()
    model.doc_string = "another file"
    assert_right(compile_model(model, dims={"n": [1, 2, 4]}), model, n=2)
    assert len(packed) == once


@pytest.mark.parametrize("loss", ["removed", "damaged"])
def test_weights_are_packed_again_if_the_last_variant_is_lost(compile_model, packed, loss):
    model = network()
    model.doc_string = loss
    store = open_store()
    artefact = store.path(store.put_file(compile_model(model, dims={"n": 1})))
    artefact.unlink() if loss == "removed" else artefact.write_bytes(bytes(artefact.stat().st_size))
    packed.clear()
    assert_right(compile_model(model, dims={"n": 2}), model, n=2)
    assert packed


def test_a_variant_that_packs_another_way_or_other_values_takes_nothing_stale(compile_model):
    model = parse(
        """g (float[n,128] x) => (float[n,128] y, float[n,128] z) {
            size = Shape <end = 1> (x)
            count = Cast <to = 1> (size)
            bias = Mul(steps, count)
            y = Gemm(x, w, bias)
            z = Gemm <transB = 1, alpha = 2.0> (x, w)
        }""",
        w=normal(128, 128),
        steps=normal(128),
    )
    for n, plain in (2, False), (3, False), (3, True):
        path = compile_model(model, dims={"n": n}, options={"plain_arithmetic": plain})
        assert_right(path, model, n=n)


def test_one_graph_with_other_external_weights_takes_nothing_stale(tmp_path):
    for seed in 0, 1:
        source = tmp_path / str(seed) / "model.onnx"
        source.parent.mkdir()
        onnx.save(network(seed), source, save_as_external_data=True, location="w", size_threshold=0)
        path = graphkiln.compile(source, tmp_path / "model.kiln", verify=False)
        assert_right(path, network(seed), n=2)


def test_a_model_whose_weights_alone_changed_compiles_no_c(compile_model, monkeypatch):
    compile_model(network(0), dims={"n": 7})
    monkeypatch.delattr(library, "compile_object")
    assert_right(compile_model(network(1), dims={"n": 7}), network(1), n=7)
