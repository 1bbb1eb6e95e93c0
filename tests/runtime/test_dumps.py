import numpy as np
import pytest

import graphkiln
from tests.commands import save_model


@pytest.mark.parametrize("statistics", [False, True])
def test_dumps_are_no_more_readable_than_their_model(tmp_path, monkeypatch, statistics):
    monkeypatch.chdir(tmp_path)
    source = save_model("m (float[2] x) => (float[2] y) { y = Neg(x) }")
    (tmp_path / source).chmod(0o600)
    options = {"dump": "dumps", "dump_statistics": statistics}
    with graphkiln.load(graphkiln.compile(source, options=options, verify=False)) as model:
        model.run({"x": np.ones(2, np.float32)})
    assert {file.stat().st_mode & 0o777 for file in (tmp_path / "dumps/0").iterdir()} == {0o600}
