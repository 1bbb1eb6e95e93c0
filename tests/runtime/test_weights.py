import hashlib

import pytest
from numpy.testing import assert_array_equal

from graphkiln.runtime import load, read_description
from graphkiln.runtime.errors import ModelError
from graphkiln.runtime.weights import move_weights_out
from tests.runtime.handmade import WEIGHTS, adder, rows, write


@pytest.fixture
def split(tmp_path):
    model, weights = write(tmp_path / "m.kiln", adder(2)), tmp_path / "weight" / "m.bin"
    move_weights_out(model, weights)
    return model, weights


def test_external_weights_move_with_their_folder(split):
    folder = split[0].parent.rename(split[0].parent.with_suffix(".moved"))
    assert WEIGHTS.tobytes() not in (folder / "m.kiln").read_bytes()
    assert_array_equal(load(folder / "m.kiln").run({"x": rows(2)})["y"], rows(2) + WEIGHTS)


def test_missing_truncated_and_other_weights_are_refused(split):
    model, weights = split
    good = weights.read_bytes()
    for bad in (good[:-1], good[:20] + b"other" + good[25:]):
        weights.write_bytes(bad)
        with pytest.raises(ModelError, match="is not the weights of"):
            load(model)
    weights.unlink()
    with pytest.raises(ModelError, match="Cannot read the weights"):
        load(model)
    assert read_description(model).gears


def test_the_models_digest_covers_its_external_weights(split):
    model, weights = split
    digest = hashlib.sha256(model.read_bytes()).hexdigest()
    load(model, sha256=digest).close()
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    with pytest.raises(ModelError, match="is damaged"):
        load(model, sha256=digest)
