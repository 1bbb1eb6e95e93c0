"""A folder that several batches were fetched into answers with the last one's model."""

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.pipeline.engines.cpu.targets import TARGETS
from graphkiln.runtime.errors import ModelError
from tests.commands import command
from tests.support import assert_same, normal, parse, reference


@pytest.mark.skipif(not TARGETS["x86-64-v3"].runs_here, reason="needs two targets that run here")
def test_no_variant_of_an_earlier_batch_answers(rig, tmp_path):
    def release(seed, op="MatMul", status=0, **settings):
        text = f"m (float[8,8] x) => (float[8,8] y) {{ y = {op}(x, w) }}"
        (tmp_path / "net.data").unlink(missing_ok=True)
        external = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
        onnx.save(parse(text, w=normal(8, 8, seed=seed)), tmp_path / "net.onnx", **external)
        entry = {"path": str(tmp_path / "net.onnx"), "targets": ["x86-64-v2"], **settings}
        command("submit", rig.manifest([entry]), "-o", tmp_path / "out", status=status)
        return parse(text, w=normal(8, 8, seed=seed))

    def assert_answers_as(model, tolerance=2e-5):
        feeds = {"x": np.eye(8, dtype=np.float32)}
        with graphkiln.load(tmp_path / "out/net") as loaded:
            assert_same(loaded.run(feeds), reference(model, feeds), tolerance)

    rig.start_worker()
    assert_answers_as(release(1, targets=["x86-64-v2", "x86-64-v3"]))
    assert_answers_as(release(2))
    assert_answers_as(release(3, op="Add", precision="fp16"), tolerance=1e-2)
    release(4, status=1, shapes={"nothing": [1]})
    with pytest.raises(ModelError, match="lists no file"):
        graphkiln.load(tmp_path / "out/net")
