import dataclasses
import pickle

import pytest

from graphkiln.runtime.description import Default, FreeDimension, KernelChoice, Property


def test_a_value_behaves_as_a_frozen_dataclass():
    rows = FreeDimension("rows", high=8)
    same = FreeDimension(high=8, low=0, name="rows"), pickle.loads(pickle.dumps(rows))
    assert {rows, *same} == {rows}
    assert rows != dataclasses.replace(rows, low=1)
    assert Property("a", "b") != KernelChoice("a", "b")
    assert repr(Default(64, (2, 3))) == "Default(offset=64, shape=(2, 3))"
    with pytest.raises(dataclasses.FrozenInstanceError):
        rows.low = 1
