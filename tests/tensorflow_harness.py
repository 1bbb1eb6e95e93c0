"""Small TensorFlow models, compiled for real and compared with TensorFlow itself."""

import tempfile
import warnings
from pathlib import Path

import numpy as np

import graphkiln
from graphkiln.runtime.frameworks.tensorflow import as_array, tf
from tests.support import assert_same

v1 = tf.compat.v1


def spec(array, name, free=()):
    """Describe an array as an input, with the `free` axes left open."""
    array = np.asarray(array)
    shape = [None if axis in free else size for axis, size in enumerate(array.shape)]
    return tf.TensorSpec(shape, tf.string if array.dtype.kind in "OU" else array.dtype, name)


def freeze(function, *specs, lower=False):
    """Trace a function that returns a dict, and name each output after its key."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    graph = traced.graph.as_graph_def()
    if lower or traced.variables:
        traced = convert_variables_to_constants_v2(traced, lower_control_flow=lower)
        graph = traced.graph.as_graph_def()
    keys = sorted(
        tf.function(function, autograph=False).get_concrete_function(*specs).structured_outputs
    )
    for key, tensor in zip(keys, traced.outputs, strict=True):
        node = graph.node.add(name=f"out_{key}", op="Identity", input=[tensor.name])
        node.attr["T"].type = tensor.dtype.as_datatype_enum
    return graph


def graph_of(make):
    """Return the GraphDef of what a function builds in the manner of TensorFlow 1."""
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            make()
    finally:
        v1.enable_control_flow_v2()
    return graph.as_graph_def()


def build(model, **keywords):
    """Compile a GraphDef or a path, by default without fallback or verification, and load it."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore" if not keywords.get("verify") else "error", UserWarning)
        if not isinstance(model, Path):
            data, model = model.SerializeToString(), Path(folder, "model.pb")
            model.write_bytes(data)
        keywords = {"fallback": False, "verify": False, **keywords}
        return graphkiln.load(
            graphkiln.compile(model, Path(folder, "m.kiln"), **keywords), threads=2
        )


def check(function, *cases, free=(), lower=False, tolerance=2e-5, **keywords):
    """Freeze and compile a function, compare it with running eagerly, and describe the result.

    Each case is a dict of arrays by name.
    """
    specs = [spec(array, name, free) for name, array in cases[0].items()]
    graph = freeze(function, *specs, lower=lower)
    outputs = [node.name for node in graph.node if node.name.startswith("out_")]
    keywords["options"] = {"outputs": outputs, **keywords.get("options", {})}
    with build(graph, **keywords) as model:
        for feeds in cases:
            results = function(*map(tf.constant, feeds.values()))
            wanted = {f"out_{key}:0": as_array(results[key].numpy()) for key in sorted(results)}
            assert_same(model.run(feeds), wanted, tolerance)
        return model.description


def functions(description):
    """Return the operators of each framework function."""
    return [set(function.op_types) for function in description.functions]
