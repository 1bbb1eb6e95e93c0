"""The wide model's outputs, as a search keeps them between its trials."""

import ml_dtypes
import numpy as np
import pytest

from graphkiln.pipeline.search import exact
from graphkiln.store import Store
from tests.support import normal

KEY = "0" * 64


def run_twice(outputs, store):
    """Return the rows that the model ran on the second time, and what that time gave."""
    for _ in range(2):
        ran = []

        def run(feeds, ran=ran):
            ran.append(feeds["row"])
            return outputs[feeds["row"]]

        with exact.remembering(run, KEY, store) as remembered:
            got = [remembered({"row": row}) for row in range(len(outputs))]
    return ran, got


def test_outputs_come_back_as_they_were_until_the_room_is_used_up(tmp_path, monkeypatch):
    monkeypatch.setattr(exact, "_MOST_BYTES", 250)
    outputs = [{"a b/\0.npy": normal(5, 5, seed=n), "n": np.array(n)} for n in range(4)]
    ran, got = run_twice(outputs, Store(tmp_path))
    assert ran == [2, 3]
    np.testing.assert_equal(got, outputs)


@pytest.mark.parametrize(
    "value", [[normal(2)], np.array(["a"], object), np.ones(2, ml_dtypes.bfloat16)]
)
def test_outputs_that_a_file_would_change_are_computed_again(tmp_path, value):
    ran, [got] = run_twice([{"x": normal(2), "y": value}], Store(tmp_path))
    assert ran == [0]
    assert got["y"] is value
