import resource

import numpy as np
import onnx
import pytest

from graphkiln.pipeline.formats.onnx.files import read_model
from graphkiln.pipeline.formats.onnx.reference.session import OnnxReference
from graphkiln.pipeline.formats.onnx.sessions import open_session
from graphkiln.pipeline.formats.sources import capture, load_source
from graphkiln.pipeline.request.options import Options
from graphkiln.store import open_store
from tests.support import check, normal, parse

STALE_RANKS = {
    "output": """(float[1,3] y) { y = ReduceSum <keepdims = 0> (x, axes) }""",
    "inner": """(float[2] y) <float[2,1,1] most> {
        most = ReduceMax <keepdims = 0> (x, axes)
        y = Relu (most)
    }""",
    "raised": """(float[2,3] y) { y = Unsqueeze (x, axes) }""",
}


@pytest.mark.parametrize("case", STALE_RANKS)
def test_a_rank_that_the_model_declares_is_not_trusted(case):
    model = parse(f"g (float[2,3] x, int64[1] axes) => {STALE_RANKS[case]}")
    feeds = ({"x": normal(2, 3), "axes": np.array([axis])} for axis in (0, 1))
    check(model, *feeds, fallback=True)


def captured(model, folder):
    onnx.save(model, folder / "model.onnx")
    store = open_store()
    return load_source(capture(str(folder / "model.onnx"), store).key, store), store


def test_weights_are_read_from_the_store_unless_they_are_replaced(tmp_path):
    x, a, b = (normal(600, seed=seed) for seed in range(3))
    text = "g (float[600] x) => (float[600] y) { t = Mul (x, a)  y = Add (t, b) }"
    source, store = captured(parse(text, a=a, b=b), tmp_path)
    for replaced, wanted in ({}, x * a + b), ({"b": -b}, x * a - b):
        session = open_session(read_model(source, store), (), store=store, replaced=replaced)
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], wanted)


def test_the_reference_needs_no_file_descriptor_for_each_weight(tmp_path):
    weights = {f"w{n}": np.full(2000, n, np.float32) for n in range(1100)}
    text = f"g (float[2000] x) => (float[2000] y) {{ y = Sum (x, {', '.join(weights)}) }}"
    source, store = captured(parse(text, **weights), tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        reference = OnnxReference(read_model(source, store), store, Options())
        feeds = {"x": np.zeros(2000, np.float32)}
        results = reference.run(feeds), reference.run_differently(feeds, np.negative)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [result["y"][0] for result in results] == [sum(range(1100)), -sum(range(1100))]
