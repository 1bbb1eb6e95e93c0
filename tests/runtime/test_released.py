"""Files that earlier releases wrote. They are never regenerated; a new release adds its own."""

from pathlib import Path

import numpy as np
import pytest

from graphkiln.runtime import load, read_description
from graphkiln.runtime.cpu import missing_features

FILES = sorted((Path(__file__).parent / "released").glob("*.kiln"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_released_file_still_runs(path):
    """Each is Relu(Sin(x @ w)) for any number of rows, with the sine in ONNX Runtime."""
    description = read_description(path)
    assert description.compiler == path.stem
    assert [function.sources for function in description.functions] == [("sine",)]
    if missing_features(description.cpu_features):
        pytest.skip(f"needs {description.target}")
    x = np.random.default_rng(0).standard_normal((500, 4), np.float32)
    with load(path, threads=2) as model:
        y = model.run({"x": x})["y"]
    np.testing.assert_allclose(y, np.sin(x @ np.arange(12).reshape(4, 3) / 8).clip(0), atol=1e-5)
