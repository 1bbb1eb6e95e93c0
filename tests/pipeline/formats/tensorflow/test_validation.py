import copy

import pytest

from graphkiln.pipeline.formats.sources import capture, load_source
from graphkiln.pipeline.formats.tensorflow.importer import Importer
from graphkiln.pipeline.formats.tensorflow.interface import read_model
from graphkiln.pipeline.graph.bugs import CompilerBug
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.errors import ModelError
from graphkiln.store import open_store
from tests.tensorflow_harness import build, freeze, tf


def structured(x):
    first, second = tf.split(tf.debugging.check_numerics(x, "x"), 2)
    chosen = tf.cond(first[0] > 0, lambda: first, lambda: second)
    return {"y": tf.while_loop(lambda y: y[0] < 9, lambda y: [y * y + 2], [chosen])[0]}


def damaged(graph):
    """Yield copies with a node's inputs cut short, or with an attribute of another kind."""
    for position, node in enumerate(graph.node):
        for count in range(len(node.input)):
            broken = copy.deepcopy(graph)
            del broken.node[position].input[count:]
            yield broken
        for name in sorted(node.attr):
            broken = copy.deepcopy(graph)
            broken.node[position].attr[name].list.s.append(b"text")
            yield broken


@pytest.mark.parametrize("lower", [False, True], ids=["functional", "switch-merge"])
def test_a_malformed_node_is_not_taken_for_a_bug(lower, tmp_path):
    store, path, refusals = open_store(), tmp_path / "m.pb", []
    for graph in damaged(freeze(structured, tf.TensorSpec([4], name="x"), lower=lower)):
        path.write_bytes(graph.SerializeToString())
        try:
            read_model(load_source(capture(str(path), store).key, store), store, Options())
        except ModelError as refusal:
            refusals.append(refusal.message)
    assert any("lacks an input" in message for message in refusals)
    assert any("attribute 'num_split' in the wrong form" in message for message in refusals)


def test_a_mistake_in_the_importer_is_not_taken_for_a_malformed_node(monkeypatch):
    monkeypatch.setattr(Importer, "_operator", lambda *_: [][0])
    with pytest.raises(CompilerBug, match="has a bug, which Neg node 'Neg' shows: IndexError"):
        build(freeze(lambda x: {"y": -x}, tf.TensorSpec([4], name="x")))
