import pytest

from graphkiln.pipeline.engines.cpu.targets import TARGETS, find_target
from graphkiln.runtime import load, read_description
from graphkiln.runtime.errors import ModelError, RequestError
from tests.runtime.handmade import WEIGHTS, adder, rows, write


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_target_links_and_then_runs_or_is_refused(tmp_path, target):
    path = write(tmp_path / "m.kiln", adder(2), target=target)
    assert read_description(path).target == target.name
    assert path.read_bytes() == write(tmp_path / "again.kiln", adder(2), target=target).read_bytes()
    if target.runs_here:
        assert (load(path).run({"x": rows(2)})["y"] == rows(2) + WEIGHTS).all()
    else:
        why = "(but this machine lacks|which is another (architecture|system))"
        with pytest.raises(ModelError, match=f"compiled for {target.name}, {why}"):
            load(path)


def test_host_is_the_widest_target_that_runs():
    host = find_target("host")
    assert host.runs_here
    assert all(target.lanes <= host.lanes for target in TARGETS.values() if target.runs_here)


def test_an_unknown_target_is_refused_with_the_list():
    with pytest.raises(RequestError, match="aarch64"):
        find_target("arm")
