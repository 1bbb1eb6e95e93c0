import hashlib
from pathlib import Path

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from graphkiln.runtime import load, read_description
from graphkiln.runtime.atomic import replace_file
from graphkiln.runtime.checksum import BLOCK_BYTES, Checksum
from graphkiln.runtime.container import WEIGHTS_OFFSET, Container, Kind, write_partitions
from graphkiln.runtime.errors import ModelError
from graphkiln.runtime.resident import ResidentWeights
from graphkiln.runtime.weights import check_weights
from tests.commands import command
from tests.runtime.handmade import WEIGHTS, adder, move_weights_out, rows, write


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


@pytest.fixture(params=["inside", "external"])
def large(request, tmp_path):
    """A model with enough blocks for several readers, and the file that holds them."""
    values = np.arange(16 * BLOCK_BYTES // 4 + 5, dtype=np.float32)
    model = holder = write(tmp_path / "m.kiln", adder(2), weights=values)
    if request.param == "external":
        move_weights_out(model, holder := tmp_path / "weight/m.bin")
    return model, holder


@pytest.mark.parametrize(
    ("offset", "damage"),
    [(0, b"\1"), (7 * BLOCK_BYTES - 2048, bytes(4096)), (16 * BLOCK_BYTES + 19, b"\0")],
    ids=["first bit", "page of zeros", "last byte"],
)
def test_damaged_weights_are_refused_by_all_who_read_them(large, tmp_path, offset, damage):
    model, holder = large
    with holder.open("r+b") as file:
        file.seek(WEIGHTS_OFFSET + offset)
        file.write(damage)
    message = f"{holder} is damaged: its weights fail their checksum"
    for mapped in (False, True):
        with pytest.raises(ModelError, match=message):
            load(model, mapped=mapped)
    assert message in command("inspect", model, status=2).err
    assert message in command("export", model, "-o", tmp_path / "c", status=2).err
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize("with_digest", [False, True])
def test_nothing_that_happens_to_the_file_changes_a_loaded_model(large, with_digest):
    model, holder = large
    digest = hashlib.sha256(model.read_bytes()).hexdigest() if with_digest else None
    with load(model, sha256=digest) as loaded:
        for content in (b"\x42" * 100_000, b""):
            holder.write_bytes(content)
            assert_array_equal(loaded.run({"x": rows(2)})["y"], rows(2) + np.arange(3))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
@pytest.mark.parametrize("mapped", [False, True])
def test_pages_are_shared_only_on_request(large, mapped):
    model, holder = large
    with load(model, mapped=mapped) as loaded:
        assert (str(holder) in Path("/proc/self/maps").read_text()) == mapped
        assert_array_equal(loaded.run({"x": rows(2)})["y"], rows(2) + np.arange(3))
    assert str(holder) not in Path("/proc/self/maps").read_text()


def test_the_digest_is_of_the_bytes_that_will_run(tmp_path, monkeypatch):
    def swap_then_check(*arguments):
        model.write_bytes(trusted)
        check_digest(*arguments)

    trusted = write(tmp_path / "m.kiln", adder(2)).read_bytes()
    model = write(tmp_path / "m.kiln", adder(2), weights=WEIGHTS + 1)
    check_digest = Container.check_digest
    with Container(model) as container:
        monkeypatch.setattr(Container, "check_digest", swap_then_check)
        with pytest.raises(ModelError, match="has the SHA-256"):
            ResidentWeights(container, False, [hashlib.sha256(trusted).hexdigest()])


def test_external_weights_without_a_checksum_are_checked_by_their_sha256(split):
    model, weights = split
    with Container(model) as container:
        rest = {kind: container.read(kind) for kind in Kind if kind != Kind.WEIGHTS}
    replace_file(model, write_partitions([], lambda: rest, external_checksum=bytes(32)))
    assert_array_equal(load(model).run({"x": rows(2)})["y"], rows(2) + WEIGHTS)
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    for read in (load, check_weights):
        with pytest.raises(ModelError, match="fail their checksum"):
            read(model)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 33, BLOCK_BYTES - 1, BLOCK_BYTES, 2 * BLOCK_BYTES + 1])))
def test_the_checksum_does_not_depend_on_how_the_bytes_are_cut(sizes):
    pieces = [np.random.default_rng(size).bytes(size) for size in sizes[:4]]
    checksum, whole = Checksum(), b"".join(pieces)
    for piece in pieces:
        checksum.update(piece)
    blocks = [whole[start : start + BLOCK_BYTES] for start in range(0, len(whole), BLOCK_BYTES)]
    assert checksum.hashes() == [xxhash.xxh64_intdigest(block) for block in blocks]
